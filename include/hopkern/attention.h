// Attention: dense, packed, and over a KV cache. The first two have a backward pass.
//
// A sequence's keys are its P cached keys followed by its Tk new ones. Its Tq queries align with
// the last keys: query i stands at position p = P + Tk - Tq + i. For each visible key,
//   s = scale * q.k;  s = softcap * tanh(s / softcap);  s *= temperature(p)
// and the output is the softmax of s, times v. A row that sees no key gives zeros.
//
// Index tensors are int32 or int64 and live on the tensors' device. On the CPU a value out of range
// is a ValueError. On a GPU, a sequence whose keys' extent does not fit, or that reads a slot or
// page out of range, gets NaN in `out` and `lse`. Rows that cannot see the bad slot may be right
// instead. Queries' offsets are clamped.
#pragma once

#include <cstdint>
#include <optional>

#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// Which rows belong to each of B sequences.
//   dense [B, T, ...] tensors:    nothing (all T rows), or for keys `lengths` (the first rows)
//   packed [tokens, ...] tensors: `starts` [B + 1], or `starts` [B] or [B + 1] with `lengths`
struct Sequences {
  std::optional<Tensor> starts;
  std::optional<Tensor> lengths;  // [B]
};

// A number on the host, times a one-element fp32 tensor on the device if there is one.
struct CacheScale {
  double value = 1.0;
  std::optional<Tensor> tensor;
};

// Cached keys and values, in q's dtype or FP8. Slot s of a paged cache is row s % page_size of page
// s / page_size. `indices` says where cached key j of sequence b is:
//   [n] with rows.starts:         in slot indices[starts[b] + j]
//   [B, pages] with rows.lengths: in row j % page_size of page indices[b, j / page_size]
struct KvCache {
  Tensor k;  // [slots, Hkv, D] or [pages, page_size, Hkv, D]
  Tensor v;  // the same, with Dv. May be a view of k
  Tensor indices;
  Sequences rows;
  CacheScale k_scale;  // multiplies the cached keys
  CacheScale v_scale;  // multiplies the cached values
};

// A mask for each sequence, all in one flat tensor. Sequence b's is [Tq, offsets[b] + P + Tk] and
// begins at starts[b]. Its first offsets[b] columns are skipped.
struct PackedMask {
  Tensor values;                  // [n], bool or uint8, non-zero where visible
  Tensor starts;                  // [B] or [B + 1]
  std::optional<Tensor> offsets;  // [B]
  bool ignore_cached = false;     // the mask hides no cached key
};

struct AttentionArgs {
  Tensor q;                   // [B, Tq, H, D] or [tokens, H, D]
  std::optional<Tensor> k;    // [B, Tk, Hkv, D] or [tokens, Hkv, D]. Needed unless there is a cache
  std::optional<Tensor> v;    // the same, with Dv. May be a view of k
  Tensor out;                 // q's shape, with Dv
  std::optional<Tensor> lse;  // fp32, out's shape less its last dimension. Natural log
  Sequences q_rows;
  Sequences k_rows;
  std::optional<KvCache> cache;

  std::optional<double> scale;  // D^-1/2 if absent
  std::optional<double> softcap;
  // L > 1: scores are multiplied by log(p) / log(L) where p > L.
  std::optional<int64_t> temperature_length;
  std::optional<Tensor> sinks;  // [H], fp32 or q's dtype. Adds exp(sink) to the denominator

  // Key j is visible if all of these allow it.
  bool causal = false;                  // j <= p
  std::optional<int64_t> window_left;   // j >= p - window_left
  std::optional<int64_t> window_right;  // j <= p + window_right
  std::optional<Tensor> mask;           // dense, no cache. Bool, broadcasts to [B, H, Tq, Tk]
  std::optional<PackedMask> packed_mask;
  bool skip_cached = false;  // hides the cached keys. Positions stay as they are
  bool skip_new = false;     // hides the new keys

  // Packed rows outside every sequence get zeros in `out` and -inf in `lse`. Else they are left
  // alone.
  bool clear_unused_rows = false;
};

HOPKERN_API void attention(const Context& context, const AttentionArgs& args);

// Each has the shape and dtype of what it is the gradient of, but `sinks` is fp32.
struct AttentionGradients {
  // Given.
  Tensor out;
  std::optional<Tensor> lse;  // zeros if absent

  // Written in full: rows of no sequence get zeros.
  Tensor q;
  Tensor k;
  Tensor v;
  std::optional<Tensor> sinks;  // not computed if absent
};

// `args` is the forward call, whose results args.out and args.lse hold. It has no cache, and no two
// of its sequences share a key. The same inputs give the same bits.
HOPKERN_API void attention_backward(const Context& context, const AttentionArgs& args,
                                    const AttentionGradients& gradients);

// Attention over some of the keys.
struct PartialAttention {
  Tensor out;  // [..., Dv]
  Tensor lse;  // [...], fp32
};

// Joins the results for two disjoint sets of keys. `merged` may be `a` or `b`.
HOPKERN_API void merge_attention(const Context& context, const PartialAttention& a,
                                 const PartialAttention& b, const PartialAttention& merged);

struct MergeGradients {
  PartialAttention merged;  // given
  PartialAttention a;       // these two are written. A part whose LSE is -inf gets zeros
  PartialAttention b;
};

HOPKERN_API void merge_attention_backward(const Context& context, const PartialAttention& a,
                                          const PartialAttention& b,
                                          const MergeGradients& gradients);

}  // namespace hopkern
