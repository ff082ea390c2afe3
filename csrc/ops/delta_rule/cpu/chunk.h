// One value head of the delta rule on the CPU, a chunk of tokens at a time.
//
// In a chunk that starts from the state S, let D[i, j] be the decay from token j to token i >= j,
// a[i] that from the start, and e[j] that to the end. With rows for tokens,
//
//   A = D * (K K^T), below the diagonal      W = V - a (K S) - A U,  where U = beta W
//   M = D * (Q K^T)                          O = a (Q S) + M U,      S' = a[last] S + (e K)^T U
//
// Row i of W needs only earlier rows of U, so substitution finds them, and is stable for any keys.
#pragma once

#include <algorithm>
#include <cmath>

#include "arch/cpu/simd/convert.h"
#include "arch/cpu/simd/functions.h"
#include "arch/cpu/simd/matrix.h"
#include "core/indices.h"
#include "ops/delta_rule/entries.h"

namespace hopkern::delta {
inline namespace HOPKERN_ISA {

using namespace cpu;

// Longer chunks spend more on A and M, and shorter ones on passes over the state.
inline constexpr int kChunk = 32;

// Neighbouring tokens of one value head.
struct Tokens {
  int64_t batch;
  int64_t first;
  int64_t count;
  int64_t head;

  [[nodiscard]] int64_t chunks() const { return ceil_div(count, kChunk); }
  [[nodiscard]] Tokens chunk(int64_t index) const {
    return {batch, first + index * kChunk, lesser<int64_t>(kChunk, count - index * kChunk), head};
  }

  // Token i's row of a [B, T, heads, size] tensor, and all the tokens' entries of a [B, T, heads].
  [[nodiscard]] Row row(const Tensor& tensor, int64_t i) const {
    return row_at(tensor, {batch, first + i, head});
  }
  [[nodiscard]] Row gates(const Tensor& tensor) const {
    return row_along(tensor, 1, {batch, first, head}).slice(0, count);
  }
};

struct Problem {
  const DeltaRuleInputs& inputs;
  const DeltaRuleOptions& options;
  int64_t sequences = count_sequences(inputs, options);
  int64_t heads = inputs.v.size(2);
  int64_t group = heads == 0 ? 1 : heads / inputs.q.size(2);
  int64_t key_size = inputs.q.size(3);
  int64_t value_size = inputs.v.size(3);
  float scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(key_size)));

  [[nodiscard]] Tokens tokens(int64_t sequence, int64_t head) const {
    const Indices offsets(options.cu_seqlens);
    if (!offsets) return {sequence, 0, inputs.q.size(1), head};
    return {0, offsets[sequence], offsets[sequence + 1] - offsets[sequence], head};
  }

  // The same tokens in q and k.
  [[nodiscard]] Tokens of_keys(Tokens tokens) const {
    tokens.head /= group;
    return tokens;
  }

  // Row `key` of a state.
  [[nodiscard]] Row state_row(const Tensor& states, int64_t row, int64_t head, int64_t key) const {
    return options.state_v_first ? row_along(states, 2, {row, head, 0, key})
                                 : row_at(states, {row, head, key});
  }

  void read_state(const Matrix& to, const std::optional<Tensor>& states, int64_t row,
                  int64_t head) const {
    if (!states) return clear(to);
    for (int64_t key = 0; key < key_size; ++key) read(to[key], state_row(*states, row, head, key));
  }

  void write_state(const std::optional<Tensor>& states, int64_t row, int64_t head,
                   const Matrix& from) const {
    if (!states) return;
    for (int64_t key = 0; key < key_size; ++key)
      write(state_row(*states, row, head, key), from[key]);
  }

  // Fills the tokens that are in no sequence with zeros. `tensor` is [1, T, ...].
  void clear_padding(const Tensor& tensor) const {
    const Indices offsets(options.cu_seqlens);
    if (!offsets || tensor.numel() == 0) return;
    const int64_t rows = count_rows(tensor);
    const int64_t each = rows / tensor.size(1);
    for (int64_t row = 0; row < offsets[0] * each; ++row) write_zeros(nth_row(tensor, row));
    for (int64_t row = offsets[sequences] * each; row < rows; ++row) {
      write_zeros(nth_row(tensor, row));
    }
  }
};

// A number for each of a chunk's tokens.
using PerToken = float[kChunk];

// Reads the rows that lie far apart in a caller's tensor, and returns the part of `to` it filled.
Matrix read_tokens(const Matrix& to, const Tensor& from, const Tokens& tokens);

// A thread's scratch for the formulas above. The matrices have as many rows as the chunk.
struct Chunk {
  Chunk(Call& call, const Problem& problem);

  // Finds the gates, D and K.
  void load_keys(const Tokens& tokens);
  // After that, finds A, W and U.
  void solve(const Tokens& tokens, const Matrix& state);
  // Finds Q and M.
  void load_queries(const Tokens& tokens);
  // S' from S, which may be the same matrix.
  void advance(const Matrix& next, const Matrix& state) const;

  const Problem& problem;
  int64_t count = 0;
  Matrix q;  // normalised and scaled
  Matrix k;  // normalised
  Matrix keys_transposed;
  Matrix scaled_keys;  // for any use
  Matrix decays;       // D
  Matrix overlaps;     // A
  Matrix scores;       // M
  Matrix errors;       // W
  Matrix updates;      // U
  PerToken q_norms{};  // the factors that normalised them
  PerToken k_norms{};
  PerToken log_decays{};
  PerToken gate_slopes{};  // of the log of the decay, by g
  PerToken betas{};
  PerToken beta_slopes{};
  PerToken from_start{};  // a
  PerToken to_end{};      // e
  float whole_decay = 1;  // a[last]

 private:
  void load_gates(const Tokens& tokens);
  void find_decays();
};

// Multiplies each entry of a [tokens, tokens] matrix by D's, and zeros those above the diagonal,
// and with `strictly` those on it.
void apply_decays(const Matrix& matrix, const Matrix& decays, bool strictly);

}  // namespace HOPKERN_ISA
}  // namespace hopkern::delta
