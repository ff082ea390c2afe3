#include <algorithm>

#include "core/check.h"
#include "core/dispatch.h"
#include "ops/cache_append/entries.h"

namespace hopkern {
namespace {

// `heads` and `size` may be kAnySize.
void check_rows(const char* name, const Tensor& rows, const std::optional<Tensor>& starts,
                const Tensor& cached, int64_t heads, int64_t size) {
  check_device(name, rows, cached.device);
  check_tensor("the offsets", starts, kIndices, {cached.size(0) + 1}, cached.device);
  starts ? check_shape(name, rows, {kAnySize, heads, size})
         : check_shape(name, rows, {cached.size(0), kAnySize, heads, size});
}

}  // namespace

void cache_append(const Context& context, const CacheAppendArgs& args) {
  const Tensor& keys = args.k_cache;
  const Device device = keys.device;
  check_rank("k_cache", keys, 4);
  check_tensor("v_cache", args.v_cache, {keys.dtype},
               {keys.size(0), keys.size(1), keys.size(2), kAnySize}, device);
  check_tensor("cached", args.cached, kIndices, {kAnySize}, device);
  const int64_t batch = args.cached.size(0);
  check_rows("q", args.q, args.q_starts, args.cached, kAnySize, kAnySize);
  check_rows("k", args.k, args.k_starts, args.cached, keys.size(2), keys.size(3));
  check_rows("v", args.v, args.k_starts, args.cached, keys.size(2), args.v_cache.size(3));
  HOPKERN_REQUIRE(args.v.size(-3) == args.k.size(-3), "v must have k's ", args.k.size(-3),
                  " tokens, got ", args.v.size(-3));
  check_dtype("k", args.k, {keys.dtype});
  check_dtype("v", args.v, {keys.dtype});
  check_tensor("table", args.table, kIndices, {batch, kAnySize}, device);
  check_tensor("origins", args.origins, kIndices, {batch}, device);
  check_tensor("lengths", args.lengths, {DType::kInt32}, {batch}, device);
  HOPKERN_REQUIRE(
      args.cos.has_value() == args.sin.has_value() && args.cos.has_value() == args.out.has_value(),
      "cos, sin and out must come together");
  if (args.cos && args.sin && args.out) {
    check_tensor("cos", args.cos, kFloating, {kAnySize, kAnySize}, device);
    check_like("sin", *args.sin, *args.cos);
    const int64_t most = std::min(args.q.size(-1), keys.size(3)) / 2;
    HOPKERN_REQUIRE(args.cos->size(0) > 0 && args.cos->size(1) <= most,
                    "cos must have a row, and at most ", most, " columns, got shape ",
                    shape_of(*args.cos));
    check_like("out", *args.out, args.q);
  }
  // The two caches often interleave in one tensor.
  for (const Tensor* cache : {&args.k_cache, &args.v_cache}) {
    check_writable({{"out", args.out}, {"lengths", args.lengths}, {"a cache", *cache}},
                   {args.q, args.k, args.v, args.cos, args.sin});
  }
  dispatch(context, keys, args);
}

}  // namespace hopkern
