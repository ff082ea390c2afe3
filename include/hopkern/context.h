// Where a call runs, and where its scratch memory comes from.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "hopkern/tensor.h"

namespace hopkern {

// Returns `bytes` of memory on `device`, aligned to 256 bytes on a GPU and to 64 on the CPU.
// hopkern drops the pointer when the call returns, while its kernels may still be running, so GPU
// memory must be released in stream order, as cudaFreeAsync and PyTorch's allocator do.
using Allocator = std::function<std::shared_ptr<void>(Device device, size_t bytes)>;

struct Context {
  void* stream = nullptr;   // a cudaStream_t of the tensors' device
  Allocator allocator;      // empty: cudaMallocAsync on `stream`
  bool check_only = false;  // check the arguments, then throw Unsupported
};

}  // namespace hopkern
