#include "binding/entry.h"
#include "ops/rope_append/entries.h"

namespace hopkern::binding {
namespace {

RopeAppendArgs::Norm read_norm(const Record& in, const char* name) {
  if (!in.has(name)) return {};
  const Record norm = in.record(name);
  return {norm.tensor("weight"), norm.real("offset"), norm.real("eps")};
}

}  // namespace

HOPKERN_OPERATOR(rope_append) {
  const RopeAppendArgs args{.q = in.tensor("q"),
                            .k = in.tensor("k"),
                            .v = in.tensor("v"),
                            .q_norm = read_norm(in, "q_norm"),
                            .k_norm = read_norm(in, "k_norm"),
                            .cos = in.tensor("cos"),
                            .sin = in.tensor("sin"),
                            .cache = in.tensor("cache"),
                            .slots = in.optional_tensor("slots"),
                            .out = call.output("out")};
  call.run(args.q.device, rope_append, args);
}

}  // namespace hopkern::binding
