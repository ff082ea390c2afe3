#include "cpu/arrays.h"
#include "hopkern/error.h"
#include "hopkern/fp8_linear.h"
#include "hopkern/linear.h"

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

// Adds SwiGLU of the normalised fp32 stream x to a residual, in place. Each row of x holds only
// +s and -s, so its RMS norm is exact in any dtype.
void check_block(DType dtype, int64_t m, int64_t k, int64_t n) {
  Array x = Array::random(DType::kFloat32, {m, k});
  Array norm_weight = Array::random(dtype, {k});
  Array weight = Array::random(dtype, {2 * n, k});
  Array bias = Array::random(DType::kFloat32, {2 * n});
  Array gain = Array::random(dtype, {n});
  const Array residual = Array::random(dtype, {m, n});
  auto* const inputs = static_cast<float*>(x.view().data);
  for (int64_t i = 0; i < m * k; ++i) inputs[i] = std::copysign(1 << (i / k % 4), inputs[i]);

  const Numbers norms = norm_weight.numbers(), weights = weight.numbers();
  const Numbers biases = bias.numbers(), gains = gain.numbers();
  const auto project = [&](int64_t row, int64_t channel) {
    double sum = biases[channel];
    for (int64_t j = 0; j < k; ++j) {
      sum += std::copysign(1, inputs[row * k + j]) * norms[j] * weights[channel * k + j];
    }
    return sum;
  };
  Numbers exact = residual.numbers();
  for (int64_t i = 0; i < m * n; ++i) {
    const double gate = project(i / n, i % n);
    exact[i] += gate / (1 + std::exp(-gate)) * project(i / n, n + i % n) * gains[i % n];
  }
  on_each_isa([&] {
    Array out = residual;
    linear({}, x.view(), {.weight = weight.view(), .bias = bias.view()}, out.view(),
           {.norm = InputNorm{.epsilon = 0, .weight = norm_weight.view()},
            .activation = Activation::kSwiglu,
            .channel_scale = gain.view(),
            .residual = out.view()});
    out.expect_near(exact);
  });
}

TEST(LinearOnCpu, MatchesTheFormula) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    check_block(dtype, 1, 272, 131);
    check_block(dtype, 7, 133, 50);
    check_block(dtype, 21, 261, 131);
    check_block(dtype, 259, 5, 3);
    check_block(dtype, 2, 0, 3);
  }
}

TEST(Linear, RefusesWhatPythonCannotSend) {
  Array x(DType::kBFloat16, {8, 8}), out(DType::kBFloat16, {8, 8});
  Array weight(DType::kFloat8E4M3, {8, 8}), scale(DType::kFloat32, {1});
  EXPECT_THROW(linear({}, x.view(), {weight.view()}, out.view()), ValueError);
  EXPECT_THROW(linear({}, x.view(), {x.view(), scale.view()}, out.view()), ValueError);
  EXPECT_THROW(linear({}, x.view(), {x.view()}, out.view(), {.value = Projection{x.view()}}),
               ValueError);
  EXPECT_THROW(linear({}, x.view(), {out.view()}, out.view()), OverlapError);
}

}  // namespace
}  // namespace hopkern::tests
