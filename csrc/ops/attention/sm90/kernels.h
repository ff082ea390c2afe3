// The compiled attention kernels, as the host sees them.
#pragma once

#include <span>

#include "gpu/call.h"
#include "ops/attention/sm90/params.h"

namespace hopkern::attn {

struct Variant {
  int key_size;  // smaller heads run padded with zeros
  int value_size;
  KernelTraits traits;
  void (*launch)(const gpu::Call& call, DType dtype, const Params& params);
};

// The variants for each head size, a file each.
std::span<const Variant> variants_64();
std::span<const Variant> variants_128();
std::span<const Variant> variants_192();
std::span<const Variant> variants_256();
std::span<const Variant> variants_576();

struct DecodeVariant {
  int key_size;
  int value_size;
  int keys;  // in a step
  void (*launch)(const gpu::Call& call, DType dtype, const Params& params, int cluster);
  int (*max_clusters)(const gpu::Call& call, DType dtype, int cluster);
};

// By rising head size.
std::span<const DecodeVariant> decode_variants();

// A launch that copies what the call can see of its FP8 cache to scratch, in `dtype`. The cache
// `copies_whole`.
Cache widen_cache(gpu::Call& call, DType dtype, const Params& params);

// Follows a launch that may have split tiles.
void launch_combine(const gpu::Call& call, DType dtype, const Params& params, int tile_rows);

}  // namespace hopkern::attn
