#include "hopkern/invariance.h"

#include <atomic>

namespace hopkern {
namespace {

std::atomic<bool> is_enabled = false;

}  // namespace

void set_batch_invariant(bool enabled) { is_enabled = enabled; }
bool is_batch_invariant() { return is_enabled; }

}  // namespace hopkern
