#include "core/check.h"
#include "core/dispatch.h"
#include "ops/rope/entries.h"

namespace hopkern {
namespace {

void check_heads(const char* name, const NormedHeads& heads, const Tensor& q) {
  check_like(name, heads.in, q);
  check_tensor("a norm's parameter", heads.weight, kFloating, {q.size(3)}, q.device);
  check_tensor("a norm's parameter", heads.bias, kFloating, {q.size(3)}, q.device);
}

void check_positions(const Tensor& positions, double base, const Tensor& q) {
  const bool is_shared = positions.rank == 3 && positions.size(0) == 1;
  check_tensor("pos", positions, kIndices, {is_shared ? 1 : q.size(0), q.size(1), 2}, q.device);
  HOPKERN_REQUIRE(q.size(3) % 4 == 0, "rope must have a head size that is a multiple of 4, got ",
                  q.size(3));
  HOPKERN_REQUIRE(base > 0, "rope must have a positive base frequency, got ", base);
}

}  // namespace

void check_qk_norm_rope_inputs(const QkNormRopeArgs& args) {
  const Tensor& q = args.q.in;
  check_floating("q", q, q.device);
  check_rank("q", q, 4);
  check_heads("q", args.q, q);
  check_heads("k", args.k, q);
  if (args.positions) check_positions(*args.positions, args.base, q);
}

void qk_norm_rope(const Context& context, const QkNormRopeArgs& args) {
  const auto& [q, k, positions, base] = args;
  check_qk_norm_rope_inputs(args);
  check_like("q.out", q.out, q.in);
  check_like("k.out", k.out, k.in);
  check_writable({{"q.out", q.out}, {"k.out", k.out}},
                 {q.in, q.weight, q.bias, k.in, k.weight, k.bias});
  dispatch(context, q.in, args);
}

void rotate(const Context& context, const RotateArgs& args) {
  const auto& [q, k, cos, sin, interleaved] = args;
  check_floating("q", q, q.device);
  check_rank("q", q, 4);
  HOPKERN_REQUIRE(q.size(3) % 2 == 0, "rope must have an even head size, got ", q.size(3));
  check_like("k", k, q);
  const auto size = [&](int dim) { return args.cos.size(dim) == 1 ? 1 : args.q.size(dim); };
  check_tensor("cos", cos, {DType::kBFloat16, DType::kFloat16, DType::kFloat32},
               {size(0), size(1), size(2), q.size(3)}, q.device);
  check_like("sin", sin, cos);
  check_writable({{"q", q}, {"k", k}}, {cos, sin});
  dispatch(context, q, args);
}

}  // namespace hopkern
