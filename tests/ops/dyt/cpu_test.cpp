#include "cpu/arrays.h"
#include "hopkern/dyt.h"

namespace hopkern::tests {
namespace {

// x is [rows, channels, run], or with a run of 0 [rows, 1, channels].
void check_both_passes(DType dtype, int64_t rows, int64_t channels, int64_t run, bool is_erf) {
  const std::initializer_list<int64_t> shape{rows, run > 0 ? channels : 1,
                                             run > 0 ? run : channels};
  Array x = Array::random(dtype, shape);
  Array grad_out = Array::random(dtype, shape);
  Array alpha = Array::random(DType::kFloat32, {1});
  Array weight = Array::random(dtype, {channels});
  DytOptions options{.bias = weight.view(), .channels_last = run == 0};
  if (is_erf) options.shift = alpha.view();

  const double a = alpha.numbers()[0];
  const Numbers weights = weight.numbers();
  Numbers exact_out = x.numbers();
  Numbers exact_x = grad_out.numbers();
  Numbers exact_weight(channels);
  for (size_t i = 0; i < exact_out.size(); ++i) {
    const size_t channel = i / std::max<int64_t>(run, 1) % channels;
    const double z = a * exact_out[i] + (is_erf ? a : 0);
    const double value = is_erf ? std::erf(z) : std::tanh(z);
    exact_weight[channel] += exact_x[i] * value;
    exact_x[i] *=
        a * weights[channel] * (is_erf ? M_2_SQRTPI * std::exp(-z * z) : 1 - value * value);
    exact_out[i] = weights[channel] * (value + 1);
  }

  on_each_isa([&] {
    Array out(dtype, shape);
    Array grad_x(dtype, shape);
    Array grad_weight(DType::kFloat32, {channels});
    dyt({}, x.view(), alpha.view(), weight.view(), out.view(), options);
    dyt_backward({}, x.view(), alpha.view(), weight.view(), grad_out.view(),
                 {.x = grad_x.view(), .weight = grad_weight.view()}, options);
    out.expect_near(exact_out);
    grad_x.expect_near(exact_x);
    grad_weight.expect_near(exact_weight);
  });
}

TEST(DytOnCpu, MatchesTheFormula) {
  for (const DType dtype : kFloatTypes) {
    for (const bool is_erf : {false, true}) {
      check_both_passes(dtype, 70, 1031, 0, is_erf);
      check_both_passes(dtype, 3, 5, 333, is_erf);
      check_both_passes(dtype, 0, 5, 0, is_erf);
    }
  }
}

}  // namespace
}  // namespace hopkern::tests
