#include "binding/entry.h"
#include "ops/cache_append/entries.h"

namespace hopkern::binding {

HOPKERN_OPERATOR(cache_append) {
  const CacheAppendArgs args{.q = in.tensor("q"),
                             .k = in.tensor("k"),
                             .v = in.tensor("v"),
                             .q_starts = in.optional_tensor("q_starts"),
                             .k_starts = in.optional_tensor("k_starts"),
                             .k_cache = call.output("k_cache"),
                             .v_cache = call.output("v_cache"),
                             .table = in.optional_tensor("table"),
                             .cached = in.tensor("cached"),
                             .cos = in.optional_tensor("cos"),
                             .sin = in.optional_tensor("sin"),
                             .origins = in.optional_tensor("origins"),
                             .interleaved = in.flag("interleaved"),
                             .queries_advance = in.flag("queries_advance"),
                             .out = call.out.optional_tensor("out"),
                             .lengths = call.output("lengths")};
  call.run(args.q.device, cache_append, args);
}

}  // namespace hopkern::binding
