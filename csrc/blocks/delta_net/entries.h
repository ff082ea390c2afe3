// What lies between a Gated DeltaNet's projections, as one call each way.
// Only Python calls it, so it is not among the installed headers.
//
//   [qkv z a b] = y      mixed = conv(qkv)      out = rule(mixed, a, b)      gated = norm(out)
//   silu(z)
//
// Matrices have a row for each token, and may have more columns than they need.
#pragma once

#include <optional>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern::delta_net {

struct Layer {
  Tensor y;
  Tensor conv;         // [qkv's channels, 1, taps]
  Tensor a_log;        // [value heads]
  Tensor dt_bias;      // likewise
  Tensor norm_weight;  // [value size]
  double norm_offset = 0;
  double eps = 0;
  int64_t key_size = 0;
  int64_t length = 0;               // of the batch's rows
  std::optional<Tensor> offsets;    // of packed documents
  std::optional<Tensor> positions;  // of their tokens

  // The forward pass writes these, and the backward pass reads them.
  Tensor mixed;                       // and out, where y has z
  std::optional<Tensor> kept_states;  // as in hopkern/delta_rule.h
};

struct Forward {
  Layer layer;
  Tensor gated;
};

struct Backward {
  Layer layer;
  Tensor grad_gated;  // It may be overwritten
  Tensor grad_y;      // It may be `mixed`, unless grad_norm is wanted
  // Those that are wanted.
  std::optional<Tensor> grad_a_log, grad_dt_bias;  // in their dtypes
  std::optional<Tensor> grad_conv, grad_norm;      // fp32
};

// Both decline a call if one of their operators does.
HOPKERN_API void forward(const Context& context, const Forward& args);
void run(gpu::Target target, const Context& context, const Forward& args);

HOPKERN_API void backward(const Context& context, const Backward& args);
void run(gpu::Target target, const Context& context, const Backward& args);

}  // namespace hopkern::delta_net
