// A language model's loss.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <string>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// Gives each row's loss, and replaces its logits with that loss's gradient. Both are zero where
// the label is `ignored`. On a GPU, a label that is out of range gives NaN.
struct CrossEntropyArgs {
  Tensor logits;  // [rows, classes]
  Tensor labels;  // [rows]
  int64_t ignored = -100;
  double gradient_scale = 1;  // multiplies the gradient before it is rounded
  Tensor losses;              // [rows], float32
};

HOPKERN_API void cross_entropy(const Context& context, const CrossEntropyArgs& args);
void run(gpu::Target target, const Context& context, const CrossEntropyArgs& args);
std::string obstacle(gpu::Target target, const CrossEntropyArgs& args);

}  // namespace hopkern
