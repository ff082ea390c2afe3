// The split-KV kernels, as the host sees them.
#pragma once

#include <span>

#include "gpu/call.h"
#include "ops/attention/sm90/split_kv/plan.h"

namespace hopkern::attn::split_kv {

struct Variant {
  int key_size;  // smaller heads run padded with zeros
  int value_size;
  bool needs_v_in_k;
  int key_bytes;        // of one head, with its value
  int resident_blocks;  // on an SM
  void (*launch)(const gpu::Call& call, const Params& params);
};

// For keys of this dtype, by rising head size.
std::span<const Variant> variants(DType keys);

// A warp takes a row of one of each sequence's first `tokens` tokens, and then every tokens-th.
void launch_combine(const gpu::Call& call, const Params& params, int tokens);

// Whether they are faster than the persistent kernel.
bool suits(const Workload& work, const Variant& variant, int value_size, bool reads_cache);

// Both launches, for the sequences of at most `most_queries` queries.
void run(gpu::Call& call, const attn::Params& operands, const Workload& work,
         const Variant& variant, DType dtype, bool reads_cache, int most_queries);

}  // namespace hopkern::attn::split_kv
