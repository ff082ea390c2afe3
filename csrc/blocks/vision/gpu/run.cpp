#include "blocks/vision/replay.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/check.h"
#include "gpu/call.h"
#include "gpu/graph.h"
#include "hopkern/invariance.h"

namespace hopkern::vision {
namespace {

// All that the launches depend on, as words. It takes each struct apart, so a new member breaks the
// build until it is added here.
class Key {
 public:
  Key(const Context& context, const BlockArgs& args) {
    const auto& [x, out, dtype, casts, blocks, embedding] = args;
    words_.reserve(256 * blocks.size());
    add(context.backend, is_batch_invariant());
    add(x, out, dtype, casts, embedding);
    for (const auto& [attention, mlp, grid, tables, starts, mask, causal] : blocks) {
      add(attention, mlp, grid, tables, starts, mask, causal);
    }
  }

  bool operator==(const Key&) const = default;

  struct Hash {
    size_t operator()(const Key& key) const {
      return std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(key.words_.data()), key.words_.size() * sizeof(int64_t)});
    }
  };

 private:
  template <class... Parts>
  void add(const Parts&... parts) {
    (put(parts), ...);
  }

  template <class Number>
    requires std::is_scalar_v<Number>
  void put(Number number) {
    if constexpr (std::is_floating_point_v<Number>) {
      words_.push_back(std::bit_cast<int64_t>(double{number}));
    } else {
      words_.push_back(static_cast<int64_t>(number));
    }
  }

  template <class Part>
  void put(const std::optional<Part>& part) {
    put(part.has_value());
    if (part) put(*part);
  }

  void put(const Tensor& tensor) {
    const auto& [data, dtype, device, rank, shape, strides] = tensor;
    add(reinterpret_cast<intptr_t>(data), dtype, device.type, device.index, rank);
    for (int dim = 0; dim < rank; ++dim) add(shape[dim], strides[dim]);
  }

  void put(const std::array<Tensor, 3>& three) { add(three[0], three[1], three[2]); }

  void put(const RowNorm& norm) {
    const auto& [kind, epsilon, weight, bias, alpha, shift] = norm;
    add(kind, epsilon, weight, bias, alpha, shift);
  }

  void put(const Layer& layer) {
    const auto& [projection, input_scale] = layer;
    const auto& [weight, scale, bias] = projection;
    add(weight, scale, bias, input_scale);
  }

  void put(const Branch& branch) {
    const auto& [norm, inputs, inner_norm, output, scale] = branch;
    add(norm, inputs.count, inner_norm, output, scale);
    for (const Layer& layer : inputs.all()) put(layer);
  }

  void put(const Attention& attention) {
    const auto& [branch, heads, scale, q_norm, k_norm, biases] = attention;
    add(branch, heads, scale, q_norm, k_norm, biases);
  }

  void put(const Mlp& mlp) {
    const auto& [branch, activation, sharpness] = mlp;
    add(branch, activation, sharpness);
  }

  void put(const TokensArgs& embedding) {
    const auto& [images, weight, frame, dtype] = embedding;
    const auto& [first, registers, positions, bias, tokens] = frame;
    add(images, weight, first, registers, positions, bias, tokens, dtype);
  }

  void put(const Grid& grid) {
    const auto& [positions, base] = grid;
    add(positions, base);
  }

  void put(const Tables& tables) {
    const auto& [cos, sin, skipped, interleaved] = tables;
    add(cos, sin, skipped, interleaved);
  }

  std::vector<int64_t> words_;
};

struct Entry {
  int64_t scratch_bytes = -1;
  char* scratch = nullptr;  // of the last call
  int repeats = 0;          // of calls in a row with that scratch
  bool is_recordable = true;
  gpu::Graph graph;
  char* graph_scratch = nullptr;
};

// A thread's recent calls.
class Entries {
 public:
  Entry& operator[](Key key) {
    if (entries_.size() >= kCapacity) {
      entries_.clear();
      patience_ = std::min(2 * patience_, kMostPatience);
    }
    return entries_[std::move(key)];
  }

  // The calls before a recording, which costs as much as several. It grows where they vary much.
  [[nodiscard]] int patience() const { return patience_; }

 private:
  static constexpr size_t kCapacity = 1024;
  static constexpr int kMostPatience = 32;

  std::unordered_map<Key, Entry, Key::Hash> entries_;
  int patience_ = 2;
};

// A graph's launch overlaps no other, which costs the GPU a few microseconds. Beyond this, a
// block's products alone take longer than the host does.
bool is_short(const BlockArgs& args) {
  constexpr int64_t kMostElementsTimesWidth = int64_t{1} << 32;
  return args.x.numel() < kMostElementsTimesWidth / std::max<int64_t>(args.x.size(-1), 1);
}

// An operator that takes scratch of its own would have another address in the next call.
gpu::Graph record(Context context, const Launches& launches, char* scratch) {
  context.allocator = [](Device, size_t) -> std::shared_ptr<void> { throw std::bad_alloc(); };
  return gpu::record_graph([&](void* stream) {
    context.stream = stream;
    launches.run(context, scratch);
  });
}

}  // namespace

void run_or_replay(const Context& context, const BlockArgs& args, const Launches& launches) {
  gpu::Call call(context, args.x.device);
  if (!is_short(args) || index_checks_requested() || gpu::is_capturing(context.stream)) {
    return launches.run(context, call.scratch<char>(launches.scratch_bytes()));
  }
  thread_local Entries entries;
  Entry& entry = entries[Key(context, args)];
  if (entry.scratch_bytes < 0) entry.scratch_bytes = launches.scratch_bytes();
  char* scratch = call.scratch<char>(entry.scratch_bytes);
  entry.repeats = std::exchange(entry.scratch, scratch) == scratch ? entry.repeats : 0;
  if (entry.graph_scratch != scratch && entry.is_recordable &&
      entry.repeats >= entries.patience()) {
    entry.graph = record(context, launches, scratch);
    entry.graph_scratch = scratch;
    entry.is_recordable = entry.graph != nullptr;
  }
  if (entry.graph && entry.graph_scratch == scratch)
    return gpu::launch_graph(entry.graph, context.stream);
  launches.run(context, scratch);
  entry.repeats = std::min(entry.repeats + 1, entries.patience());
}

}  // namespace hopkern::vision
