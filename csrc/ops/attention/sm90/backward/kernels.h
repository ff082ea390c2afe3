// The compiled backward kernels, as the host sees them.
#pragma once

#include "gpu/call.h"
#include "ops/attention/sm90/backward/params.h"

namespace hopkern::attn::backward {

struct Kernel {
  TileShape shape{};
  void (*launch)(const gpu::Call& call, DType dtype, const Params& params, int blocks) = nullptr;
};

struct Variant {
  int key_size;  // smaller heads run padded with zeros
  int value_size;
  Kernel keys;     // gives dK and dV, and dQ too unless there is the next
  Kernel queries;  // gives dQ
};

extern const Variant kVariant64;
extern const Variant kVariant96;
extern const Variant kVariant128;
extern const Variant kVariant192;
extern const Variant kVariant256;

// The forward pass's results and their gradients.
struct Results {
  Rows out;
  Rows out_grad;
  Rows lse;
  Rows lse_grad;  // may have no data
};

// Fills the scratch memory, and the gradients' rows that no job writes.
void prepare(const gpu::Call& call, DType dtype, const Problem& problem, const Results& results);

// Adds the splits in problem.k_grad and problem.v_grad. `heads` counts KV heads through the batch.
void sum_splits(const gpu::Call& call, DType dtype, const Problem& problem, Range heads,
                const Rows& k_grad, const Rows& v_grad);

void sum_sink_gradients(const gpu::Call& call, const Problem& problem, const Tensor& sinks,
                        const Tensor& gradients);

}  // namespace hopkern::attn::backward
