#include "ops/layers/checks.h"
#include "ops/layers/cpu.h"
#include "ops/layers/qk_norm_rope.h"
#include "sm90/device.h"

namespace hopkern {
namespace {

using layers::check_floating;

void check_heads(const char* name, const NormedHeads& heads, const Tensor& q) {
  for (const Tensor* tensor : {&heads.in, &heads.out}) {
    check_dtype(name, *tensor, {q.dtype});
    check_device(name, *tensor, q.device);
    check_same_shape(name, *tensor, q);
  }
  check_writable(name, heads.out);
  for (const auto& parameter : {heads.weight, heads.bias}) {
    if (!parameter) continue;
    check_floating("a norm's parameter", *parameter, q.device);
    check_shape("a norm's parameter", *parameter, {q.size(3)});
  }
}

void check_positions(const Tensor& positions, double base, const Tensor& q) {
  check_dtype("pos", positions, {DType::kInt32, DType::kInt64});
  check_device("pos", positions, q.device);
  const bool is_shared = positions.rank == 3 && positions.size(0) == 1;
  check_shape("pos", positions, {is_shared ? 1 : q.size(0), q.size(1), 2});
  HOPKERN_REQUIRE(q.size(3) % 4 == 0, "rope must have a head size that is a multiple of 4, got ",
                  q.size(3));
  HOPKERN_REQUIRE(base > 0, "rope must have a positive base frequency, got ", base);
}

}  // namespace

void qk_norm_rope(const Context& context, const QkNormRopeArgs& args) {
  const Tensor& q = args.q.in;
  check_floating("q", q, q.device);
  check_rank("q", q, 4);
  check_heads("q", args.q, q);
  check_heads("k", args.k, q);
  if (args.positions) check_positions(*args.positions, args.base, q);
  if (cpu::run(context, q, [&](auto isa) { layers::qk_norm_rope_cpu(isa, context, args); })) return;
  sm90::require(context, q.device);
  if constexpr (sm90::kBuilt) layers::qk_norm_rope_hopper(context, args);
}

}  // namespace hopkern
