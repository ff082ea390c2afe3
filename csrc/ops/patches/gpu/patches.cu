// A thread gathers eight neighbouring values of one row.
#include <limits>

#include "gpu/channels.cuh"
#include "ops/patches/entries.h"

namespace hopkern {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

struct Job {
  const void* images;
  void* rows;
  int64_t strides[4];
  Divisor across, down;  // patches of an image
  int packets;           // of all the rows
  DType from, to;
};

struct Params {
  Job jobs[2];
  int first_blocks;  // those of the first job
  Divisor row_packets, height, width;
  int depth;
};

HOPKERN_DEVICE float pixel(const Job& job, int64_t index) {
  if (job.from == DType::kFloat32) return static_cast<const float*>(job.images)[index];
  const uint32_t bits = static_cast<const uint16_t*>(job.images)[index];
  return (job.from == DType::kFloat16 ? unpack<Half>(bits) : unpack<BFloat16>(bits)).x;
}

__global__ void __launch_bounds__(kThreads) patches_kernel(const __grid_constant__ Params p) {
  release_next_grid();
  const bool is_second = static_cast<int>(blockIdx.x) >= p.first_blocks;
  const Job& job = p.jobs[is_second];
  const int block = static_cast<int>(blockIdx.x) - (is_second ? p.first_blocks : 0);
  const int packet = block * kThreads + static_cast<int>(threadIdx.x);
  const int patch = p.row_packets.quotient(packet), line = job.across.quotient(patch);
  const int64_t* strides = job.strides;
  const int64_t corner = job.down.quotient(line) * strides[0] +
                         int64_t{job.down.remainder(line)} * p.height.value * strides[2] +
                         int64_t{job.across.remainder(patch)} * p.width.value * strides[3];
  wait_for_previous_grid();
  if (packet >= job.packets) return;
  Channels values;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    const int column = p.row_packets.remainder(packet) * kChannels + i;
    const int own = lesser(column, p.depth - 1), run = p.width.quotient(own);
    const float value =
        pixel(job, corner + p.height.quotient(run) * strides[1] +
                       p.height.remainder(run) * strides[2] + p.width.remainder(own) * strides[3]);
    values.at[i] = column == own ? value : 0;
  }
  if (job.to == DType::kFloat16) {
    store(static_cast<Half*>(job.rows) + int64_t{packet} * kChannels, values);
  } else {
    store(static_cast<BFloat16*>(job.rows) + int64_t{packet} * kChannels, values);
  }
}

Job job_of(Call& call, const Patches& patches, const PatchesArgs& args) {
  const auto& [images, rows] = patches;
  const auto count = [](int64_t pixels, int64_t size) {
    return Divisor(static_cast<int>(greater<int64_t>(pixels / size, 1)));
  };
  return {.images = images.data,
          .rows = call.contiguous_output(rows).data,
          .strides = {images.stride(0), images.stride(1), images.stride(2), images.stride(3)},
          .across = count(images.size(3), args.width),
          .down = count(images.size(2), args.height),
          .packets = static_cast<int>(rows.numel() / kChannels),
          .from = images.dtype,
          .to = rows.dtype};
}

}  // namespace

std::string obstacle(gpu::Target /*target*/, const PatchesArgs& args) {
  constexpr int64_t kLimit = std::numeric_limits<int>::max() / 2;
  for (const auto& [images, rows] : args.each) {
    if (rows.numel() / kChannels > kLimit || rows.size(1) > kLimit) {
      return "the kernel takes fewer than 2^33 pixels, and 2^30 in a patch";
    }
  }
  return {};
}

void run(gpu::Target /*target*/, const Context& context, const PatchesArgs& args) {
  const auto& [first, second] = args.each;
  if (first.rows.numel() + second.rows.numel() == 0) return;
  Call call(context, first.images.device);
  Params p{.jobs = {job_of(call, first, args), job_of(call, second, args)},
           .row_packets = Divisor(static_cast<int>(first.rows.size(1) / kChannels)),
           .height = Divisor(static_cast<int>(args.height)),
           .width = Divisor(static_cast<int>(args.width)),
           .depth = static_cast<int>(first.images.size(1) * args.height * args.width)};
  p.first_blocks = ceil_div(p.jobs[0].packets, kThreads);
  const LaunchShape shape{.grid = {p.first_blocks + ceil_div(p.jobs[1].packets, kThreads)},
                          .threads = kThreads,
                          .dependent_launch = true};
  launch<patches_kernel>(call, shape, p);
  call.finish();
}

}  // namespace hopkern
