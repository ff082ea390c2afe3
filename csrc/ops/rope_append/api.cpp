#include "core/check.h"
#include "core/dispatch.h"
#include "gpu/device.h"
#include "ops/rope_append/entries.h"

namespace hopkern {

void rope_append(const Context& context, const RopeAppendArgs& args) {
  const Tensor& q = args.q;
  check_floating("q", q, q.device);
  check_rank("q", q, 3);
  const int64_t rows = q.size(0);
  const int64_t size = q.size(2);
  check_tensor("k", args.k, {q.dtype}, {rows, kAnySize, size}, q.device);
  check_like("v", args.v, args.k);
  check_tensor("q_norm's weight", args.q_norm.weight, kFloating, {size}, q.device);
  check_tensor("k_norm's weight", args.k_norm.weight, kFloating, {size}, q.device);
  check_tensor("cos", args.cos, {q.dtype}, {rows, kAnySize}, q.device);
  HOPKERN_REQUIRE(2 * args.cos.size(1) <= size, "cos must have at most ", size / 2,
                  " columns, got ", args.cos.size(1));
  check_like("sin", args.sin, args.cos);
  check_tensor("cache", args.cache, {q.dtype}, {2, rows, kAnySize, args.k.size(1), size}, q.device);
  const int64_t capacity = args.cache.size(2);
  HOPKERN_REQUIRE(capacity > 0, "cache must have at least one slot, got none");
  check_tensor("slots", args.slots, kIndices, {rows}, q.device);
  check_like("out", args.out, q);
  check_writable(
      {{"out", args.out}, {"cache", args.cache}},
      {q, args.k, args.v, args.q_norm.weight, args.k_norm.weight, args.cos, args.sin, args.slots});
  if (const auto slots = args.slots ? gpu::indices_to_check(context, *args.slots) : std::nullopt) {
    for (const int64_t slot : *slots) {
      HOPKERN_REQUIRE(slot >= 0 && slot < capacity, "slots must be from 0 to ", capacity - 1,
                      ", got ", slot);
    }
  }
  dispatch(context, q, args);
}

}  // namespace hopkern
