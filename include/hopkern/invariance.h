// Batch invariance: a sequence's bits do not depend on what else is in the batch.
#pragma once

#include "hopkern/export.h"

namespace hopkern {

// For the whole process. It is off at first, and a CUDA graph keeps the setting of its capture.
// It holds for attention, the delta rule and the linear layers, in their forward passes.
HOPKERN_API void set_batch_invariant(bool enabled);
HOPKERN_API bool is_batch_invariant();

}  // namespace hopkern
