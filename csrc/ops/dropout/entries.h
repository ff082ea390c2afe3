// Dropout whose mask is a function of a seed, so that a backward pass needs none in memory.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <string>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// out = mask * x / (1 - probability). Philox4x32-10, with the seed for its key and
// (row, channel / 8, stream, 0) for its counter, gives each element 16 bits, low ones first.
// The element is kept unless they are below probability * 2^16.
struct DropoutArgs {
  Tensor x;     // [rows, D]
  Tensor seed;  // [1], int64
  int64_t stream = 0;
  double probability = 0;
  Tensor out;
};

HOPKERN_API void dropout(const Context& context, const DropoutArgs& args);
void run(gpu::Target target, const Context& context, const DropoutArgs& args);
std::string obstacle(gpu::Target target, const DropoutArgs& args);

}  // namespace hopkern
