// Chooses each sequence's next token, and notes which sequences have ended.
// Only Python calls it, so it is not among the installed headers.
#pragma once

#include <cstdint>
#include <optional>

#include "core/machines.h"
#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern {

// The settings apply in the order of these members.
struct SampleArgs {
  Tensor logits;  // [rows, classes], float32
  Tensor steps;   // [rows]: how many tokens each sequence has been given

  // A seen token's logit is divided by the penalty, or multiplied if it is negative.
  std::optional<Tensor> seen;  // [rows, classes], bool
  double penalty = 1;
  std::optional<Tensor> end_tokens;  // [n]
  int64_t min_steps = 0;             // before which no end token is chosen

  // [1]. With a row's number and its step, it decides the draw. Without it the first of the
  // highest scores wins, and the next four are not read.
  std::optional<Tensor> seed;
  double temperature = 1;
  int64_t top_k = 0;  // keeps ties with the kth. 0 keeps all
  double top_p = 1;   // keeps the fewest that have this probability. Of equals, later ones go first
  double min_p = 0;   // of the highest probability

  // [rows], int64. A row at 0 moves to 1 with an end token, and to 2 if its scores give no
  // distribution to draw from. A row that is elsewhere, or moves to 2, gets `pad_token`.
  Tensor status;
  int64_t pad_token = 0;
  Tensor tokens;  // [rows], int64
};

HOPKERN_API void sample(const Context& context, const SampleArgs& args);
template <cpu::Isa isa>
void run(cpu::Target<isa> target, const Context& context, const SampleArgs& args);
void run(gpu::Target target, const Context& context, const SampleArgs& args);

}  // namespace hopkern
