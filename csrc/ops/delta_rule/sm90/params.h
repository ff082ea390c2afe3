// What the delta rule's kernels are given, and their launches.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/indices.h"
#include "gpu/call.h"
#include "hopkern/tensor.h"
#include "ops/delta_rule/sm90/plan.h"

namespace hopkern::delta {

// [B, T, heads, width] of 16-bit values, with aligned rows.
struct Rows {
  uint16_t* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  [[nodiscard]] HOPKERN_HOST_DEVICE uint16_t* at(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// [B, T, HV] or [HV], of fp32, bf16 or fp16.
struct Scalars {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

// [N, HV, K, V] with any strides. Null reads as zeros and is not written.
struct States {
  float* data = nullptr;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  int64_t key_stride = 0;
  int64_t value_stride = 0;

  [[nodiscard]] HOPKERN_HOST_DEVICE float* at(int64_t sequence, int head) const {
    return data + sequence * sequence_stride + head * head_stride;
  }
};

// The gates as the caller has them, or their gradients.
struct GateTensors {
  Scalars g;
  Scalars beta;
  Scalars a_log;
  Scalars dt_bias;
};

struct Problem {
  GateTensors gates;
  int heads = 0;  // value heads
  Divisor group;  // value heads for each key head
  int key_dim = 0;
  int value_dim = 0;
  int slabs = 0;
  Divisor lanes_per_head;
  float scale = 1;
  float beta_limit = 0;  // beta = beta_limit * sigmoid(beta), unless this is 0
  bool normalize = false;
};

// A lane's state, or a range's transition matrix: [128, 128] fp32, as row-major 8 x 8 squares.
inline constexpr int kCarrySize = kKeyDim * kKeyDim;

// What the two scans leave for the gradient kernel, for each chunk, value head and slab: five
// [64, 64] tiles, swizzled as in shared memory.
struct Trace {
  static constexpr int kState = 0;          // two tiles: S^T before the chunk
  static constexpr int kStateGradient = 2;  // two tiles: the gradient of S^T after it
  static constexpr int kErrors = 4;         // v - S^T k, token by token
  static constexpr int kTiles = 5;
  static constexpr int kTileSize = kChunk * kSlab;

  uint16_t* data = nullptr;
  int chunks = 0;
  int slabs = 0;

  [[nodiscard]] HOPKERN_HOST_DEVICE uint16_t* at(int head, int chunk, int slab, int tile) const {
    return data + (int64_t{(head * chunks + chunk) * slabs + slab} * kTiles + tile) * kTileSize;
  }
};

// What a scan carries along time, and what it writes for each chunk.
enum class Scan : uint8_t {
  kOutput,   // the state, and the output
  kReplay,   // the state, and its trace
  kReverse,  // the state's gradient, its trace, and v's gradient
  kSummary,  // over the handovers alone: the state and the transition, written only at the end
};

HOPKERN_HOST_DEVICE constexpr bool reads_queries(Scan scan) {
  return scan == Scan::kOutput || scan == Scan::kReverse;
}

struct ScanParams {
  sm90::TensorMap q;
  sm90::TensorMap k;
  sm90::TensorMap values;  // v, or in reverse the output's gradient
  Problem problem;
  Schedule schedule;
  States start;  // the initial state, or in reverse the final state's gradient
  States end;
  Rows out;  // the output, or in reverse v's gradient
  Trace trace;
  float* carries = nullptr;      // [blocks, kCarrySize]: what each range hands over
  float* transitions = nullptr;  // [blocks, kCarrySize]: what a range does to a state it relays
  bool summarize = false;        // walk only the handovers, and write only the carries
};

struct RelayParams {
  Schedule schedule;
  float* carries = nullptr;
  const float* transitions = nullptr;
};

struct GradientParams {
  sm90::TensorMap q;
  sm90::TensorMap k;
  sm90::TensorMap grad_out;
  sm90::TensorMap grad_v;
  Problem problem;
  Timeline timeline;
  Divisor key_heads;
  Trace trace;
  Rows grad_q;
  Rows grad_k;
  GateTensors grad_gates;
  float* gate_sums = nullptr;   // [HV, chunks, 2]: each chunk's share of a_log's and dt_bias's
  float* group_sums = nullptr;  // [blocks, 2, 64, 128]: q's and k's, over a key head's value heads
};

// Value columns that a block takes token by token.
inline constexpr int kBlockColumns = 16;

// After so many keys of this size with beta = 1, rounding nears the bound in what is left of a
// state's gradient.
HOPKERN_HOST_DEVICE constexpr int wearing_tokens(int key_dim) { return key_dim * key_dim / 16; }

struct RefineParams {
  Problem problem;
  Timeline timeline;
  Divisor blocks_per_head;
  Rows q;
  Rows k;
  Rows v;
  Rows grad_out;
  States start;
  States grad_start;
  States grad_end;
  GateTensors grad_gates;
  float* gate_sums = nullptr;
  // [HV, chunks, 2, V, 128], with V rounded up to whole blocks. If null, the gates are left alone.
  float* edges = nullptr;
};

struct DecodeParams {
  Problem problem;
  Rows q;
  Rows k;
  Rows v;
  Rows out;
  States start;  // K or V is contiguous and aligned, in both
  States end;
  Indices cu_seqlens;
  Indices state_indices;
  int64_t pool_size = 0;
  int sequences = 0;
  int tokens = 0;
};

struct TableParams {
  Indices cu_seqlens;
  int sequences = 0;
  int tokens = 0;
  Chunk* table = nullptr;
  int* table_size = nullptr;
  int* firsts = nullptr;
};

template <Scan kScan>
void launch_scan(const gpu::Call& call, DType dtype, int blocks, const ScanParams& params);
void launch_relay(const gpu::Call& call, const RelayParams& params, bool reverse);
void launch_gradients(const gpu::Call& call, DType dtype, int blocks, const GradientParams& params);
void launch_refinement(const gpu::Call& call, DType dtype, const RefineParams& params,
                       int64_t sequences);
void launch_gate_sums(const gpu::Call& call, const GradientParams& params);
void launch_decode(const gpu::Call& call, DType dtype, const DecodeParams& params);
void launch_table(const gpu::Call& call, const TableParams& params);

}  // namespace hopkern::delta
