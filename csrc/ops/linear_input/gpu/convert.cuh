// The blocks that copy and round weights.
#pragma once

#include "ops/linear_input/gpu/params.cuh"

namespace hopkern::input {

inline constexpr int kUnits = 8;  // that a thread has in flight

HOPKERN_DEVICE void convert_element(const Job& job, int index) {
  const int64_t byte = job.columns.quotient(index) * job.from.stride +
                       job.columns.remainder(index) * job.column_stride;
  if (job.to.dtype == DType::kFloat8E4M3) {
    job.to.data[index] = job.from.data[byte];
    return;
  }
  const float value = job.factor * (job.from.data == nullptr ? 1 : job.from.scalar(byte));
  if (job.to.dtype == DType::kFloat32) {
    reinterpret_cast<float*>(job.to.data)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(job.to.data)[index] = static_cast<uint16_t>(
        job.to.dtype == DType::kFloat16 ? pack<Half>(value, 0) : pack<BFloat16>(value, 0));
  }
}

HOPKERN_DEVICE void convert(const Params& p, int in_grid) {
  int index = 0;
#pragma unroll 1
  while (in_grid >= p.jobs[index].end_block) ++index;
  const Job& job = p.jobs[index];
  const int block = in_grid - (index == 0 ? p.first_job_block : p.jobs[index - 1].end_block);
  if (job.unit == Job::kElement) {
    const int element = block * kThreads + static_cast<int>(threadIdx.x);
    wait_for_parameters(p);
    if (element < job.units) convert_element(job, element);
    return;
  }
  const int first = block * kThreads * kUnits + static_cast<int>(threadIdx.x);
  const int unit_bytes = job.from.dtype == DType::kFloat32 ? 32 : 16;
  const int per_line = kLineBytes / unit_bytes;
#pragma unroll 1
  for (int i = 0; !p.is_settled && i < kUnits; i += per_line) {
    const int ahead = (block * kUnits + i) * kThreads + static_cast<int>(threadIdx.x) * per_line;
    if (ahead < job.units) prefetch_line(job.from.data + int64_t{ahead} * unit_bytes);
  }
  wait_for_parameters(p);
  Bits bits[kUnits]{};
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    if (first + i * kThreads < job.units) bits[i] = job.from.fetch_once(first + i * kThreads);
  }
  if (job.unit == Job::kBytes16) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int unit = first + i * kThreads;
      if (unit < job.units) reinterpret_cast<uint4*>(job.to.data)[unit] = bits[i].low;
    }
    return;
  }
  Channels values[kUnits];
  job.from.widen_all(values, bits);
  job.to.put_all(0, first, kThreads, job.units, values, job.factor);
}

}  // namespace hopkern::input
