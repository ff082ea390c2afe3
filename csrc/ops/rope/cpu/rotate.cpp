// A job is one token.
#include "arch/cpu/simd/convert.h"
#include "arch/cpu/simd/matrix.h"
#include "ops/rope/entries.h"

namespace hopkern {

template <>
void run(cpu::ThisTarget /*target*/, const Context& context, const RotateArgs& args) {
  using namespace cpu;
  const Tensor& q = args.q;
  if (q.numel() == 0) return;
  const int64_t size = q.size(3), step = args.interleaved ? 2 : 1;
  const int64_t gap = args.interleaved ? 1 : size / 2;
  Call call(context);
  const auto new_scratch = [&] { return new_matrix(call, 3, size); };
  call.for_each(q.size(0) * q.size(1), new_scratch, [&](const Matrix& scratch, int64_t job) {
    float *x = scratch[0], *cos = scratch[1], *sin = scratch[2];
    const int64_t batch = job / q.size(1), token = job % q.size(1);
    for (int64_t head = 0; head < q.size(2); ++head) {
      const auto table_row = [&](const Tensor& table) {
        return row_at(table, {batch % table.size(0), token % table.size(1), head});
      };
      if (head < args.cos.size(2)) {
        read(cos, table_row(args.cos));
        read(sin, table_row(args.sin));
      }
      for (const Tensor* side : {&q, &args.k}) {
        const Row row = row_at(*side, {batch, token, head});
        read(x, row);
        for (int64_t low = 0; low < step * size / 2; low += step) {
          const int64_t high = low + gap;
          const float turned = x[low] * cos[low] - x[high] * sin[low];
          x[high] = x[high] * cos[high] + x[low] * sin[high];
          x[low] = turned;
        }
        write(row, x);
      }
    }
  });
}

}  // namespace hopkern
