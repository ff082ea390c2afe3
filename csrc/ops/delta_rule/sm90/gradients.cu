// The gradients of q, k and the gates. Chunks are independent here, so blocks interleave them.
//
// For each value head of a key head, the pipeline brings each value tile, then q and k.
#include "arch/sm90/pipeline.cuh"
#include "gpu/launch.cuh"
#include "ops/delta_rule/sm90/gradients.cuh"

namespace hopkern::delta {
namespace {

constexpr int kStages = 4;
constexpr int kConsumers = 2 * kWarpgroup;
constexpr int kProducerRegisters = 48;
constexpr int kQuerySideRegisters = 248;
constexpr int kKeySideRegisters = 208;

template <class T>
struct Shared {
  union {
    ValueTile<T> v_tile;
    Keys<T> keys;
  } stages[kStages];
  Pipeline<kStages> pipeline;
  Barrier gated[kStages];  // a pipeline of its own, with a stage for each item
  Units units[kStages];
};

struct Item {
  Chunk chunk;
  int index;
  int key_head;
  int member;  // which of the key head's value heads
  int head;
};

template <class Visit>
HOPKERN_DEVICE void for_items(const GradientParams& params, Visit visit) {
  const int count = params.chunk_list.count() * params.key_heads.value;
  const int group = params.problem.group.value;
#pragma unroll 1
  for (int at = static_cast<int>(blockIdx.x); at < count; at += static_cast<int>(gridDim.x)) {
    const int index = params.key_heads.quotient(at);
    const int key_head = params.key_heads.remainder(at);
    const Chunk chunk = params.chunk_list[index];
#pragma unroll 1
    for (int member = 0; member < group; ++member) {
      visit(Item{chunk, index, key_head, member, key_head * group + member});
    }
  }
}

template <class T>
HOPKERN_DEVICE void produce(const GradientParams& params, Shared<T>& shared) {
  constexpr int kCheckpointBytes = (kForwardTiles + kReverseTiles) * SquareTile<T>::kBytes;
  Cursor<kStages> cursor;
  for_items(params, [&](const Item& item) {
    const bool live = item.chunk.live_rows() > 0;
#pragma unroll 1
    for (int i = 0; i < params.problem.v_tiles; ++i, cursor.advance()) {
      Barrier& landed = shared.pipeline.acquire(cursor);
      ValueTile<T>& v_tile = shared.stages[cursor.stage].v_tile;
      landed.arrive_expecting((live ? sizeof(v_tile) : kCheckpointBytes) +
                              (kScaled<T> ? sizeof(Units) : 0));
      if constexpr (kScaled<T>) {
        Units& units = shared.units[cursor.stage];
        bulk_load(&units.forward, landed, &params.states.unit_at(item.head, item.index, i),
                  sizeof(Unit));
        bulk_load(&units.reverse, landed, &params.grad_states.unit_at(item.head, item.index, i),
                  sizeof(Unit));
      }
      bulk_load(&v_tile.state, landed, params.states.at(item.head, item.index, i),
                params.states.kBytes);
      bulk_load(&v_tile.grad_state, landed, params.grad_states.at(item.head, item.index, i),
                params.grad_states.kBytes);
      if (!live) continue;
      load_rows(v_tile.grad_out, landed, params.grad_out, item.chunk, item.head, i * kValueTile);
      load_rows(v_tile.grad_v, landed, params.grad_v, item.chunk, item.head, i * kValueTile);
    }
    Barrier& landed = shared.pipeline.acquire(cursor);
    Keys<T>& keys = shared.stages[cursor.stage].keys;
    landed.arrive_expecting(live ? 2 * KeyTile<T>::kBytes : 0);
    if (live) {
      load_rows(keys.q, landed, params.q, item.chunk, item.key_head);
      load_rows(keys.k, landed, params.k, item.chunk, item.key_head);
    }
    cursor.advance();
  });
}

// One warp prepares each stage of keys, which lands long before it is needed.
template <class T>
HOPKERN_DEVICE void prepare_keys(const GradientParams& params, Shared<T>& shared) {
  const Problem& problem = params.problem;
  Cursor<kStages> cursor;
  Cursor<kStages> gate_cursor;
  for_items(params, [&](const Item& item) {
    const int live_rows = item.chunk.live_rows();
    const ChunkGates raw = load_gates(problem, item.chunk, item.head);
#pragma unroll 1
    for (int i = 0; i < problem.v_tiles; ++i, cursor.advance()) {
      shared.pipeline.wait(cursor);
      shared.pipeline.release(cursor);
    }
    shared.pipeline.wait(cursor);
    Keys<T>& keys = shared.stages[cursor.stage].keys;
    activate_gates(keys.gates, problem, raw, live_rows);
    weigh_keys(keys.gates, problem, keys.k, live_rows, keys.key_gains);
    weigh_queries(keys.gates, problem, keys.q, live_rows, keys.query_gains);
    fence_async_shared();
    shared.gated[gate_cursor.stage].arrive();
    shared.pipeline.release(cursor);
    cursor.advance();
    gate_cursor.advance();
  });
}

HOPKERN_DEVICE void sync_consumers() {
  fence_async_shared();
  named_sync(kConsumerBarrier, kConsumers);
}

// Adds up the value heads of one key head, in memory that only this thread touches. True once
// `grad` is the whole sum.
HOPKERN_DEVICE bool sum_over_group(Wide& grad, const GradientParams& params, int member) {
  const bool last = member == params.problem.group.value - 1;
  auto* sums = reinterpret_cast<float4*>(params.group_sums) +
               blockIdx.x * (kConsumers * Wide::kSize / 4) + threadIdx.x;
  if (member > 0) {
#pragma unroll
    for (int i = 0; i < Wide::kSize; i += 4) {
      const float4 sum = sums[i / 4 * kConsumers];
      grad[i] += sum.x, grad[i + 1] += sum.y, grad[i + 2] += sum.z, grad[i + 3] += sum.w;
    }
  }
  if (!last) {
#pragma unroll
    for (int i = 0; i < Wide::kSize; i += 4) {
      sums[i / 4 * kConsumers] = {grad[i], grad[i + 1], grad[i + 2], grad[i + 3]};
    }
  }
  return last;
}

// Takes the gradient through the normalisation of `tile`, and writes it out by way of that tile.
template <class T>
HOPKERN_DEVICE void store_gradient(const Rows& to, Wide& grad, KeyTile<T>& tile, const float* norms,
                                   const Problem& problem, const Item& item) {
  if (problem.normalize) {
    const RowPair norm(norms);
    RowPair along;
    for_elements(tile, [&](int i, float x) { along[i] += grad[i] * x; });
    along = sum_rows(along);
    for_elements(tile, [&](int i, float x) { grad[i] -= along[i] * norm[i] * norm[i] * x; });
  }
  named_sync(kConsumerBarrier, kConsumers);  // the other side's products have read the tile
  store(tile, narrow<T>(grad));
  __syncwarp();

  const int first_row = static_cast<int>(threadIdx.x % kWarpgroup / kWarp * 16) + lane_index() / 16;
  const int column = lane_index() % 16 * 8;
  const int rows = column < problem.key_dim ? item.chunk.rows : 0;
  uint16_t* place = to.row(item.chunk.batch, item.chunk.token + first_row, item.key_head) + column;
#pragma unroll
  for (int step = 0; step < 16; step += 2) {
    const uint4 vector = *reinterpret_cast<const uint4*>(tile.at(first_row + step, column));
    if (first_row + step < rows) *reinterpret_cast<uint4*>(place + step * to.token_stride) = vector;
  }
}

// The reverse scan left dV in its unit, in which it cannot overflow. One warpgroup writes its true
// values over that. Another block's tile may take in these rows, but clears them before use.
HOPKERN_DEVICE void restore_grad_v(const GradientParams& params, SquareTile<Half>& tile,
                                   const Item& item, int v_tile, float unit) {
  const int column = static_cast<int>(threadIdx.x % 8 * 8);
  if (v_tile * kValueTile + column >= params.problem.value_dim) return;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x % kWarpgroup / 8); row < item.chunk.live_rows();
       row += kWarpgroup / 8) {
    uint16_t* to = params.grad_v_rows.row(item.chunk.batch, item.chunk.token + row, item.head);
    *reinterpret_cast<uint4*>(to + v_tile * kValueTile + column) =
        scaled(*reinterpret_cast<const uint4*>(tile.at(row, column)), unit);
  }
}

template <bool kKeySide, class T>
HOPKERN_DEVICE void consume(const GradientParams& params, Shared<T>& shared) {
  const Problem& problem = params.problem;
  const bool sums_gates = kKeySide && warp_index() == kGroupWarps;
  Cursor<kStages> cursor;
  Cursor<kStages> gate_cursor;
  for_items(params, [&](const Item& item) {
    const int live_rows = item.chunk.live_rows();
    const ChunkGates raw = sums_gates ? load_gates(problem, item.chunk, item.head) : ChunkGates{};
    std::conditional_t<kKeySide, KeySide<T>, QuerySide<T>> side{};
    float carried = 0;
    ProductUnits units;  // the sums are in those of the latest value tile
#pragma unroll 1
    for (int i = 0; i < problem.v_tiles; ++i, cursor.advance()) {
      shared.pipeline.wait(cursor);
      ValueTile<T>& v_tile = shared.stages[cursor.stage].v_tile;
      if (live_rows < kChunk) {
        clear_rows<kWarpgroup>(kKeySide ? v_tile.grad_v : v_tile.grad_out, live_rows);
        sync_consumers();
      }
      if constexpr (kScaled<T>) {
        const ProductUnits next(shared.units[cursor.stage]);
        if (i > 0 && next != units) side.change_units(units, next);
        units = next;
      }
      side.start(v_tile);
      carried += units.both * state_dot(v_tile);
      side.finish();
      if constexpr (kScaled<T> && kKeySide) {
        const float unit = shared.units[cursor.stage].reverse.value;
        if (unit != 1) restore_grad_v(params, v_tile.grad_v, item, i, unit);
      }
      shared.pipeline.release(cursor);
    }

    shared.gated[gate_cursor.stage].wait(gate_cursor.parity);
    gate_cursor.advance();
    Keys<T>& keys = shared.stages[cursor.stage].keys;
    carried = lane_sum(carried);
    if (lane_index() == 0) keys.terms.carried[threadIdx.x / kWarp] = carried;
    side.weigh(keys, problem.scale, units);
    sync_consumers();
    side.add_chunk_terms(keys);

    if (sum_over_group(side.grad, params, item.member)) {
      store_gradient(kKeySide ? params.grad_k : params.grad_q, side.grad,
                     kKeySide ? keys.k : keys.q,
                     kKeySide ? keys.gates.key_norm : keys.gates.query_norm, problem, item);
    }
    if (sums_gates) {
      store_gate_gradients(params, keys.terms, keys.gates, raw, item.chunk, item.index, item.head);
    }
    fence_async_shared();  // the next load overwrites what was stored here
    shared.pipeline.release(cursor);
    cursor.advance();
  });
}

template <class T>
__global__ void __launch_bounds__(kConsumers + kWarpgroup, 1)
    gradients(const __grid_constant__ GradientParams params) {
  auto& shared = dynamic_shared<Shared<T>>();
  if (threadIdx.x == 0) {
    shared.pipeline.init(1, kConsumers + kWarp);
    for (Barrier& barrier : shared.gated) barrier.init(kWarp);
    fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_grid();
  release_next_grid();

  const int role = warpgroup_index();
  if (role == 0) {
    grow_registers<kQuerySideRegisters>();
    consume<false>(params, shared);
  } else if (role == 1) {
    grow_registers<kKeySideRegisters>();
    consume<true>(params, shared);
  } else {
    shrink_registers<kProducerRegisters>();
    if (warp_index() == kConsumers / kWarp + 1) {
      prepare_keys(params, shared);
    } else if (threadIdx.x == kConsumers) {
      produce(params, shared);
    }
  }
}

// A warp for each head adds up the chunks' shares of a_log's and dt_bias's gradients.
__global__ void sum_gate_gradients(const __grid_constant__ GradientParams params) {
  wait_for_previous_grid();
  release_next_grid();
  const int head = static_cast<int>(blockIdx.x);
  const int count = params.chunk_list.count();
  const auto* shares = reinterpret_cast<const float2*>(params.gate_sums);
  float2 sum{};
#pragma unroll 8
  for (int i = lane_index(); i < count; i += kWarp) {
    const float2 share = shares[head * params.chunk_list.capacity + i];
    sum = {sum.x + share.x, sum.y + share.y};
  }
  sum = {lane_sum(sum.x), lane_sum(sum.y)};
  if (lane_index() > 0) return;
  const GateTensors& to = params.grad_gates;
  store_scalar(to.a_log, 0, 0, head, sum.x);
  if (to.dt_bias.data != nullptr) store_scalar(to.dt_bias, 0, 0, head, sum.y);
}

}  // namespace

void launch_gradients(const Call& call, DType dtype, int blocks, const GradientParams& params) {
  const LaunchShape shape{
      .grid = {blocks}, .threads = kConsumers + kWarpgroup, .dependent_launch = true};
  with_half(dtype,
            [&]<class T>(T) { launch<gradients<T>, sizeof(Shared<T>)>(call, shape, params); });
}

void launch_gate_sums(const Call& call, const GradientParams& params) {
  launch<sum_gate_gradients>(
      call, {.grid = {params.problem.heads}, .threads = kWarp, .dependent_launch = true}, params);
}

}  // namespace hopkern::delta
