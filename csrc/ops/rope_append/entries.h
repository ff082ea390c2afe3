// All that lies between attention's projections and its product, in a step of generation: an RMS
// norm of each query and key head, a rotary embedding, and the write of keys and values to a cache.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <optional>
#include <string>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

struct RopeAppendArgs {
  struct Norm {
    std::optional<Tensor> weight;  // [D]. Absent: no norm
    double offset = 0;             // is added to the weight
    double eps = 0;
  };

  Tensor q;  // [rows, H, D]
  Tensor k;  // [rows, Hkv, D]
  Tensor v;  // the same
  Norm q_norm;
  Norm k_norm;
  Tensor cos;    // [rows, pairs]. Channels i and i + pairs turn together, and those after them stay
  Tensor sin;    // the same
  Tensor cache;  // [2, rows, capacity, Hkv, D]: keys, then values
  // [rows], or absent for zeros. On a GPU, a row whose slot is out of range gets NaN in `out`.
  std::optional<Tensor> slots;
  Tensor out;  // the queries
};

HOPKERN_API void rope_append(const Context& context, const RopeAppendArgs& args);
template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const RopeAppendArgs& args);
void run(gpu::Target target, const Context& context, const RopeAppendArgs& args);
std::string obstacle(gpu::Target target, const RopeAppendArgs& args);

}  // namespace hopkern
