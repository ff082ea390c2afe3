// What flash-attn's decoding step does before it attends: rotates the queries and the new keys,
// appends the keys and values to their caches, and finds the new lengths.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <optional>
#include <string>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// A row that has no place in the caches is left out. Attention then finds the fault.
struct CacheAppendArgs {
  Tensor q;                        // [B, Tq, H, D], or [tokens, H, D] with q_starts
  Tensor k;                        // [B, Tk, Hkv, D], or [tokens, Hkv, D] with k_starts
  Tensor v;                        // the same, with Dv
  std::optional<Tensor> q_starts;  // [B + 1]
  std::optional<Tensor> k_starts;
  Tensor k_cache;               // [pages, page size, Hkv, D]
  Tensor v_cache;               // the same, with Dv
  std::optional<Tensor> table;  // [B, pages]. Without it, sequence b has page b
  Tensor cached;                // [B], the lengths so far

  std::optional<Tensor> cos;  // [positions, pairs]. Without it, nothing turns
  std::optional<Tensor> sin;
  std::optional<Tensor> origins;  // [B], the first new token's position. `cached` if absent
  bool interleaved = false;       // neighbouring channels turn together, not i and i + pairs
  bool queries_advance = false;   // else all have the first one's position

  std::optional<Tensor> out;  // the queries, with `cos`
  Tensor lengths;             // [B], int32. A negative one stays negative
};

HOPKERN_API void cache_append(const Context& context, const CacheAppendArgs& args);
void run(gpu::Target target, const Context& context, const CacheAppendArgs& args);
std::string obstacle(gpu::Target target, const CacheAppendArgs& args);

}  // namespace hopkern
