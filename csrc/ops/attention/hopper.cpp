#include "ops/attention/hopper.h"

#include "hopkern/error.h"

namespace hopkern::attn {

void run_hopper(const Context&, const AttentionArgs&) { throw Unsupported("no kernel yet"); }
void merge_hopper(const Context&, const PartialAttention&, const PartialAttention&,
                  const PartialAttention&) {
  throw Unsupported("no kernel yet");
}

}  // namespace hopkern::attn
