#include "cpu/arrays.h"
#include "hopkern/fp8_linear.h"

namespace hopkern::tests {
namespace {

// Quantizes x in blocks, and multiplies it by a weight in blocks.
void check_layer(DType dtype, int64_t m, int64_t k, int64_t n) {
  const int64_t blocks = (k + 127) / 128;
  Array x = Array::random(dtype, {m, k});
  Array weight = Array::random(DType::kFloat8E4M3, {n, k});
  Array weight_scale = Array::random(DType::kFloat32, {(n + 127) / 128, blocks});
  Array bias = Array::random(dtype, {n});
  const Numbers weights = weight.numbers();
  const Numbers weight_scales = weight_scale.numbers();
  const Numbers biases = bias.numbers();

  on_each_isa([&] {
    Array values(DType::kFloat8E4M3, {m, k});
    Array scale(DType::kFloat32, {m, blocks});
    quantize_fp8({}, x.view(), values.view(), scale.view(), {.granularity = Granularity::kBlock});
    const Numbers scales = scale.numbers();
    Numbers inputs = values.numbers();
    Numbers unrounded = x.numbers();
    for (int64_t i = 0; i < m * k; ++i) {
      inputs[i] *= scales[i / k * blocks + i % k / 128];
      unrounded[i] /= scales[i / k * blocks + i % k / 128];
    }
    values.expect_near(unrounded);

    Numbers exact(m * n);
    for (int64_t i = 0; i < m * n; ++i) {
      const int64_t channel = i % n;
      exact[i] = biases[channel];
      for (int64_t j = 0; j < k; ++j) {
        exact[i] += inputs[i / n * k + j] * weights[channel * k + j] *
                    weight_scales[channel / 128 * blocks + j / 128];
      }
    }
    Array out(dtype, {m, n});
    fp8_linear({}, x.view(), weight.view(), weight_scale.view(), out.view(), {.bias = bias.view()});
    out.expect_near(exact);
  });
}

TEST(Fp8LinearOnCpu, MatchesTheFormula) {
  for (const DType dtype : kFloatTypes) {
    check_layer(dtype, 1, 272, 131);
    check_layer(dtype, 7, 133, 50);
    check_layer(dtype, 21, 261, 131);
    check_layer(dtype, 259, 5, 3);
    check_layer(dtype, 2, 0, 3);
  }
}

}  // namespace
}  // namespace hopkern::tests
