// CUDA graphs, for sequences of launches that the host would be too slow to repeat.
// The tests' emulator has none.
#pragma once

#include <functional>
#include <memory>

namespace hopkern::gpu {

using Graph = std::shared_ptr<void>;

// The launches that `body` makes on the stream that it is given, without running them. Empty if
// the driver cannot record them. It acts on the current device.
Graph record_graph(const std::function<void(void* stream)>& body);

void launch_graph(const Graph& graph, void* stream);

}  // namespace hopkern::gpu
