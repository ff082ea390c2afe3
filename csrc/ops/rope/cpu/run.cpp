// A job is some tokens, each of which finds its angles once for all its heads.
#include <cmath>

#include "arch/cpu/simd/convert.h"
#include "arch/cpu/simd/matrix.h"
#include "core/indices.h"
#include "ops/rope/entries.h"

namespace hopkern {
namespace {

using namespace cpu;

constexpr int64_t kJobTokens = 16;

struct Norm {
  const NormedHeads& heads;
  float* weight;
  float* bias;

  Norm(Call& call, const NormedHeads& heads, int64_t size)
      : heads(heads),
        weight(call.scratch<float>(padded(size))),
        bias(call.scratch<float>(padded(size))) {
    std::fill_n(weight, padded(size), 1.0F);
    std::fill_n(bias, padded(size), 0.0F);
    if (heads.weight) read(weight, row_at(*heads.weight));
    if (heads.bias) read(bias, row_at(*heads.bias));
  }

  void apply(float* x, int size) const {
    if (!heads.eps) return;
    Floats total{};
    for (int i = 0; i < size; i += kLanes) total += load(x + i);
    const float mean = heads.centered ? sum(total) / static_cast<float>(size) : 0;
    for (int i = 0; i < size; i += kLanes) {
      store(x + i, lane_numbers() + i < size ? load(x + i) - mean : Floats{});
    }
    const auto gain =
        static_cast<float>(1 / std::sqrt(*heads.eps + double{dot(x, x, size)} / size));
    for (int i = 0; i < size; i += kLanes) {
      store(x + i, load(x + i) * gain * load(weight + i) + load(bias + i));
    }
  }
};

// `turns` holds each pair's cosine in its lower channel, and its sine in the higher.
void turn(float* x, const float* turns, int quarter) {
  for (const int half : {0, 2 * quarter}) {
    for (int low = half, high = half + quarter; low < half + quarter; ++low, ++high) {
      const float turned = x[low] * turns[low] - x[high] * turns[high];
      x[high] = x[high] * turns[low] + x[low] * turns[high];
      x[low] = turned;
    }
  }
}

void find_turns(float* turns, const Tensor& positions, const double* frequencies, int quarter,
                int64_t batch, int64_t token) {
  Indices coordinates(positions);
  coordinates.data = row_at(positions, {positions.size(0) == 1 ? 0 : batch, token}).data;
  for (const int axis : {0, 1}) {
    for (int i = 0; i < quarter; ++i) {
      const double angle = static_cast<double>(coordinates[axis]) * frequencies[i];
      turns[2 * axis * quarter + i] = static_cast<float>(std::cos(angle));
      turns[(2 * axis + 1) * quarter + i] = static_cast<float>(std::sin(angle));
    }
  }
}

}  // namespace

template <>
void run(cpu::ThisTarget /*target*/, const Context& context, const QkNormRopeArgs& args) {
  const Tensor& q = args.q.in;
  if (q.numel() == 0) return;
  const auto size = static_cast<int>(q.size(3));
  const int quarter = size / 4;
  Call call(context);
  const Norm norms[]{{call, args.q, size}, {call, args.k, size}};
  auto* frequencies = call.scratch<double>(quarter);
  for (int i = 0; i < quarter; ++i) frequencies[i] = std::pow(args.base, -1.0 * i / quarter);

  const int64_t tokens = q.size(0) * q.size(1);
  const auto new_scratch = [&] { return new_matrix(call, 2, size); };
  call.for_each(ceil_div(tokens, kJobTokens), new_scratch, [&](const Matrix& scratch, int64_t job) {
    float* x = scratch[0];
    float* turns = scratch[1];
    for (int64_t i = job * kJobTokens; i < std::min((job + 1) * kJobTokens, tokens); ++i) {
      const int64_t batch = i / q.size(1);
      const int64_t token = i % q.size(1);
      if (args.positions) find_turns(turns, *args.positions, frequencies, quarter, batch, token);
      for (const Norm& norm : norms) {
        for (int64_t head = 0; head < q.size(2); ++head) {
          read(x, row_at(norm.heads.in, {batch, token, head}));
          norm.apply(x, size);
          if (args.positions) turn(x, turns, quarter);
          write(row_at(norm.heads.out, {batch, token, head}), x);
        }
      }
    }
  });
}

}  // namespace hopkern
