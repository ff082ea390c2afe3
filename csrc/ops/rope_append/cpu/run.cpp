// A job is a row.
#include <cmath>

#include "arch/cpu/simd/convert.h"
#include "arch/cpu/simd/matrix.h"
#include "core/indices.h"
#include "ops/rope_append/entries.h"

namespace hopkern {
namespace {

using namespace cpu;

enum ScratchRow : uint8_t { kHead, kWeight, kCos, kSin, kScratchRows };

void norm_and_turn(const Matrix& scratch, const RopeAppendArgs::Norm& norm, int size, int pairs) {
  float* x = scratch[kHead];
  if (norm.weight) {
    read(scratch[kWeight], row_at(*norm.weight));
    const auto gain = static_cast<float>(1 / std::sqrt(norm.eps + double{dot(x, x, size)} / size));
    for (int i = 0; i < size; i += kLanes) {
      const Floats weight = load(scratch[kWeight] + i) + static_cast<float>(norm.offset);
      store(x + i, load(x + i) * gain * weight);
    }
  }
  for (int low = 0, high = pairs; low < pairs; ++low, ++high) {
    const float turned = x[low] * scratch[kCos][low] - x[high] * scratch[kSin][low];
    x[high] = x[high] * scratch[kCos][low] + x[low] * scratch[kSin][low];
    x[low] = turned;
  }
}

}  // namespace

template <>
void run(cpu::ThisTarget /*target*/, const Context& context, const RopeAppendArgs& args) {
  const auto size = static_cast<int>(args.q.size(2));
  const auto pairs = static_cast<int>(args.cos.size(1));
  if (size == 0) return;
  const Indices slots(args.slots);
  Call call(context);
  const auto new_scratch = [&] { return new_matrix(call, kScratchRows, size); };
  call.for_each(args.q.size(0), new_scratch, [&](const Matrix& scratch, int64_t row) {
    float* x = scratch[kHead];
    read(scratch[kCos], row_at(args.cos, {row}));
    read(scratch[kSin], row_at(args.sin, {row}));
    for (int64_t head = 0; head < args.q.size(1); ++head) {
      read(x, row_at(args.q, {row, head}));
      norm_and_turn(scratch, args.q_norm, size, pairs);
      write(row_at(args.out, {row, head}), x);
    }
    const int64_t slot = slots ? slots[row] : 0;
    for (int64_t head = 0; head < args.k.size(1); ++head) {
      read(x, row_at(args.k, {row, head}));
      norm_and_turn(scratch, args.k_norm, size, pairs);
      write(row_at(args.cache, {0, row, slot, head}), x);
      read(x, row_at(args.v, {row, head}));
      write(row_at(args.cache, {1, row, slot, head}), x);
    }
  });
}

}  // namespace hopkern
