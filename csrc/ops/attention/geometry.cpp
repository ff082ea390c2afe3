#include "ops/attention/geometry.h"

#include <algorithm>

#include "core/check.h"

namespace hopkern::attn {

int bounded(const char* what, int64_t count, int64_t limit) {
  HOPKERN_REQUIRE(count <= limit, "the number of ", what, " must be at most ", limit, ", got ",
                  count);
  return static_cast<int>(count);
}

int64_t count_sequences(const AttentionArgs& args) {
  if (args.q_rows.lengths) return args.q_rows.lengths->size(0);
  return args.q_rows.starts ? args.q_rows.starts->size(0) - 1 : args.q.size(0);
}

Geometry geometry_of(const AttentionArgs& args) {
  const int64_t heads = bounded("heads", args.q.size(-2), kMaxLength);
  const int64_t kv_heads = args.k ? args.k->size(-2) : args.cache ? args.cache->k.size(-2) : heads;
  const auto bound = [](std::optional<int64_t> value) {
    return static_cast<int>(std::min<int64_t>(value.value_or(kUnbounded), kUnbounded));
  };
  bounded("query tokens times heads", args.q.numel() / args.q.size(-1), kUnbounded);
  return {.batch = bounded("sequences", count_sequences(args), kUnbounded),
          .kv_heads = Divisor(static_cast<int>(kv_heads)),
          .group = Divisor(std::max(static_cast<int>(heads / kv_heads), 1)),
          .left = bound(args.window_left),
          .right = args.causal ? 0 : bound(args.window_right),
          .skip_cached = args.skip_cached,
          .skip_new = args.skip_new};
}

}  // namespace hopkern::attn
