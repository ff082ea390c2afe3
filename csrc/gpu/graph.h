// CUDA graphs, for sequences of launches that the host would be too slow to repeat.
// The tests' emulator has none.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

namespace hopkern::gpu {

using Graph = std::shared_ptr<void>;

// The launches that `body` makes on the stream that it is given, without running them. Empty if
// the driver cannot record them. It acts on the current device.
Graph record_graph(const std::function<void(void* stream)>& body);

void launch_graph(const Graph& graph, void* stream);

struct GraphNode {
  uint64_t capture = 0;  // no two captures of a process have the same number
  const void* node = nullptr;

  friend bool operator==(const GraphNode&, const GraphNode&) = default;
};

// The node that the stream's next launch will follow, if it is captured and follows just one.
std::optional<GraphNode> last_node(void* stream);

}  // namespace hopkern::gpu
