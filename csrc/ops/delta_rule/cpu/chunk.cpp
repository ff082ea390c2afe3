#include "ops/delta_rule/cpu/chunk.h"

namespace hopkern::delta {
inline namespace HOPKERN_ISA {
namespace {

constexpr float kNormEpsilon = 1e-6F;

// Decays below e^-50 become zero: they would give subnormal products, which are slow on some CPUs.
Floats decay_of(Floats logarithm) { return cpu::exp(min(splat(88), logarithm), -50); }

// Multiplies each row by `factor`, and if asked first by the norm's reciprocal, which it records.
void normalize(const Matrix& rows, bool wanted, float factor, float* norms) {
  for (int64_t i = 0; i < rows.rows; ++i) {
    norms[i] = wanted ? 1 / std::sqrt(dot(rows[i], rows[i], rows.columns) + kNormEpsilon) : 1;
  }
  if (!wanted && factor == 1) return;
  for (int64_t i = 0; i < rows.rows; ++i) scale(rows[i], rows[i], norms[i] * factor, rows.columns);
}

}  // namespace

Matrix read_tokens(const Matrix& to, const Tensor& from, const Tokens& tokens) {
  constexpr int kAhead = 8;
  for (int64_t i = -kAhead; i < tokens.count; ++i) {
    if (i + kAhead < tokens.count) tokens.row(from, i + kAhead).prefetch();
    if (i >= 0) read(to[i], tokens.row(from, i));
  }
  return to.top(tokens.count);
}

void apply_decays(const Matrix& matrix, const Matrix& decays, bool strictly) {
  for (int i = 0; i < decays.rows; ++i) {
    for (int j = 0; j < decays.rows; j += kLanes) {
      const Ints is_kept = lane_numbers() + j < (strictly ? i : i + 1);
      store(matrix[i] + j, is_kept ? load(matrix[i] + j) * load(decays[i] + j) : Floats{});
    }
  }
}

Chunk::Chunk(Call& call, const Problem& problem)
    : problem(problem),
      q(new_matrix(call, kChunk, problem.key_size)),
      k(new_matrix(call, kChunk, problem.key_size)),
      keys_transposed(new_matrix(call, problem.key_size, kChunk)),
      scaled_keys(new_matrix(call, kChunk, problem.key_size)),
      decays(new_matrix(call, kChunk, kChunk)),
      overlaps(new_matrix(call, kChunk, kChunk)),
      scores(new_matrix(call, kChunk, kChunk)),
      errors(new_matrix(call, kChunk, problem.value_size)),
      updates(new_matrix(call, kChunk, problem.value_size)) {}

void Chunk::load_gates(const Tokens& tokens) {
  const DeltaRuleInputs& inputs = problem.inputs;
  read(log_decays, tokens.gates(inputs.g));
  read(betas, tokens.gates(inputs.beta));
  std::fill_n(gate_slopes, kChunk, 1.0F);
  std::fill_n(beta_slopes, kChunk, 1.0F);
  if (inputs.a_log) {
    const float rate = -std::exp(read_one(row_at(*inputs.a_log), tokens.head));
    const float bias = inputs.dt_bias ? read_one(row_at(*inputs.dt_bias), tokens.head) : 0;
    for (int64_t i = 0; i < count; ++i) {
      const float x = log_decays[i] + bias;
      const float small = std::exp(-std::abs(x));
      log_decays[i] = rate * (std::max(x, 0.0F) + std::log1p(small));
      gate_slopes[i] = rate * (x < 0 ? small : 1) / (1 + small);
    }
  }
  if (!problem.options.sigmoid_beta) return;
  const float gain = problem.options.allow_neg_eigval ? 2 : 1;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats logit = load(betas + i);
    store(betas + i, gain * sigmoid(logit));
    store(beta_slopes + i, load(betas + i) * sigmoid(-logit));
  }
}

// Each span of gates is summed on its own. Differences of running sums would lose the small gates
// after a large one, and give NaN after -inf.
void Chunk::find_decays() {
  for (int j = 0; j < count; j += kLanes) {
    Floats spans{};
    for (int i = 0; i < count; ++i) {
      spans = lane_numbers() + j < i ? spans + log_decays[i] : Floats{};
      store(decays[i] + j, i < j ? Floats{} : decay_of(spans));
    }
    store(to_end + j, load(decays[count - 1] + j));
  }
  float total = 0;
  for (int64_t i = 0; i < count; ++i) from_start[i] = total += log_decays[i];
  for (int64_t i = 0; i < count; i += kLanes) store(from_start + i, decay_of(load(from_start + i)));
  whole_decay = decay_of(splat(total))[0];
}

void Chunk::load_keys(const Tokens& tokens) {
  count = tokens.count;
  for (Matrix* matrix : {&q, &k, &decays, &overlaps, &scores, &errors, &updates}) {
    matrix->rows = count;
  }
  for (Matrix* matrix : {&keys_transposed, &decays, &overlaps, &scores}) matrix->columns = count;
  load_gates(tokens);
  find_decays();
  read_tokens(k, problem.inputs.k, problem.of_keys(tokens));
  normalize(k, problem.options.normalize_qk, 1, k_norms);
  transpose(keys_transposed, k);
}

void Chunk::solve(const Tokens& tokens, const Matrix& state) {
  multiply(overlaps, k, keys_transposed);
  apply_decays(overlaps, decays, /*strictly=*/true);

  read_tokens(errors, problem.inputs.v, tokens);
  multiply(updates, k, state);
  // Row i of `updates` holds K S until it takes U.
  for (int64_t i = 0; i < count; ++i) {
    add_scaled(errors[i], updates[i], -from_start[i], errors.columns);
    subtract_rows(errors[i], overlaps[i], 1, updates.top(i));
    scale(updates[i], errors[i], betas[i], errors.columns);
  }
}

void Chunk::load_queries(const Tokens& tokens) {
  read_tokens(q, problem.inputs.q, problem.of_keys(tokens));
  normalize(q, problem.options.normalize_qk, problem.scale, q_norms);
  multiply(scores, q, keys_transposed);
  apply_decays(scores, decays, /*strictly=*/false);
}

void Chunk::advance(const Matrix& next, const Matrix& state) const {
  multiply(next, transposed(scale_rows(scaled_keys, k, to_end)), updates,
           {&whole_decay, 0, state.data});
}

}  // namespace HOPKERN_ISA
}  // namespace hopkern::delta
