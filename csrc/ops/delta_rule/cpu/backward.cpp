// A job is one key head of one sequence, because its value heads add to the same gradients of q and
// k. For each of them it recomputes the state before each chunk, and then takes the chunks from
// last to first. In the terms of chunk.h, with d for a gradient:
//
//   dU = M^T dO + e (K dS') - A^T dW,  where dW = beta dU = dV       dM = dO U^T,  dA = -dW U^T
//   dQ = a (dO S^T) + (D * dM) K
//   dK = e (U dS'^T) - a (dW S^T) + (D * dM)^T Q + (D * dA + (D * dA)^T) K
//   dS = a[last] dS' + (a Q)^T dO - (a K)^T dW
#include "ops/delta_rule/cpu/chunk.h"
#include "ops/delta_rule/entries.h"

namespace hopkern::delta {
namespace {

// One value head's share of the gradients of the gate's parameters.
struct GateSums {
  double a_log = 0;
  double dt_bias = 0;
};

class Worker {
 public:
  Worker(Call& call, const Problem& problem, const Tensor& grad_out, const DeltaRuleInputs& grads,
         int64_t longest)
      : problem_(problem),
        grad_out_(grad_out),
        grads_(grads),
        chunk_(call, problem),
        states_(new_matrix(call, ceil_div(longest, kChunk) * problem.key_size, problem.value_size)),
        overlaps_(new_matrix(call, longest, kChunk)),
        errors_(new_matrix(call, longest, problem.value_size)),
        q_sums_(new_matrix(call, problem.group > 1 ? longest : 0, problem.key_size)),
        k_sums_(new_matrix(call, q_sums_.rows, problem.key_size)),
        d_state_(new_matrix(call, problem.key_size, problem.value_size)),
        state_transposed_(new_matrix(call, problem.value_size, problem.key_size)),
        updates_transposed_(new_matrix(call, problem.value_size, kChunk)),
        d_out_(new_matrix(call, kChunk, problem.value_size)),
        d_errors_(new_matrix(call, kChunk, problem.value_size)),
        d_q_(new_matrix(call, kChunk, problem.key_size)),
        d_k_(new_matrix(call, kChunk, problem.key_size)),
        d_scores_(new_matrix(call, kChunk, kChunk)),
        d_overlaps_(new_matrix(call, kChunk, kChunk)),
        square_(new_matrix(call, kChunk, kChunk)) {}

  GateSums run(int64_t sequence, int64_t head, const std::optional<Tensor>& grad_final_state) {
    const Tokens all = problem_.tokens(sequence, head);
    if (all.count > 0) problem_.read_state(state(0), problem_.inputs.initial_state, sequence, head);
    for (int64_t index = 0; index < all.chunks(); ++index) {
      select(all, index);
      chunk_.solve(all.chunk(index), state(index));
      if (index + 1 < all.chunks()) chunk_.advance(state(index + 1), state(index));
    }
    GateSums sums;
    problem_.read_state(d_state_, grad_final_state, sequence, head);
    for (int64_t index = all.chunks() - 1; index >= 0; --index) {
      const Tokens tokens = all.chunk(index);
      select(all, index);
      scale_rows(chunk_.updates, chunk_.errors, chunk_.betas);
      chunk_.load_queries(tokens);
      for (Matrix* matrix : {&d_out_, &d_errors_, &d_q_, &d_k_, &d_scores_, &d_overlaps_}) {
        matrix->rows = tokens.count;
      }
      d_scores_.columns = d_overlaps_.columns = tokens.count;
      read_tokens(d_out_, grad_out_, tokens);
      through_updates(tokens);
      through_states(state(index));
      through_scores();
      write_gates(tokens, sums);
      write_keys(tokens, index * kChunk);
      step_back();
    }
    problem_.write_state(grads_.initial_state, sequence, head, d_state_);
    return sums;
  }

 private:
  [[nodiscard]] Matrix state(int64_t chunk) const {
    return states_.some_rows(chunk * problem_.key_size, problem_.key_size);
  }

  // Each chunk has its own A and W, which are kept from the first pass to the second.
  void select(const Tokens& all, int64_t index) {
    chunk_.overlaps = overlaps_.some_rows(index * kChunk, kChunk);
    chunk_.errors = errors_.some_rows(index * kChunk, kChunk);
    chunk_.load_keys(all.chunk(index));
  }

  // Writes the gradients of v and beta, and leaves dW in d_errors_.
  void through_updates(const Tokens& tokens) {
    const Chunk& c = chunk_;
    const int64_t width = problem_.value_size;
    multiply(d_errors_, c.k, d_state_);
    multiply(d_errors_, transposed(lower_triangle(c.scores)), d_out_, {c.to_end});
    PerToken d_beta{};
    for (int64_t i = c.count - 1; i >= 0; --i) {
      if (const int64_t later = c.count - 1 - i; later > 0) {
        subtract_rows(d_errors_[i], c.overlaps[i + 1] + i, c.overlaps.stride,
                      d_errors_.some_rows(i + 1, later));
      }
      d_beta[i] = dot(d_errors_[i], c.errors[i], width) * c.beta_slopes[i];
      scale(d_errors_[i], d_errors_[i], c.betas[i], width);
      write(tokens.row(grads_.v, i), d_errors_[i]);
    }
    write(tokens.gates(grads_.beta), d_beta);
  }

  // Starts dQ and dK with the terms that hold S or dS', and finds what the decays owe to those.
  void through_states(const Matrix& state) {
    const Chunk& c = chunk_;
    const int64_t width = problem_.key_size;
    multiply(d_k_, c.updates, transpose(state_transposed_, d_state_));
    multiply(d_q_, d_out_, transpose(state_transposed_, state));
    const Matrix& read_back = c.scaled_keys;
    multiply(read_back, d_errors_, state_transposed_);
    for (int64_t i = 0; i < c.count; ++i) {
      scale(d_q_[i], d_q_[i], c.from_start[i], width);
      scale(d_k_[i], d_k_[i], c.to_end[i], width);
      after_[i] = dot(d_k_[i], c.k[i], width);
      up_to_[i] = dot(d_q_[i], c.q[i], width) - c.from_start[i] * dot(read_back[i], c.k[i], width);
      add_scaled(d_k_[i], read_back[i], -c.from_start[i], width);
    }
    float carried = 0;
    for (int64_t key = 0; key < width; ++key) {
      carried += dot(state[key], d_state_[key], problem_.value_size);
    }
    every_gate_ = c.whole_decay * carried;
  }

  // Ends dQ, dK and the gradient of the decays' logarithms with the terms that hold dM or dA.
  void through_scores() {
    const Chunk& c = chunk_;
    const Matrix updates = transpose(updates_transposed_, c.updates);
    multiply(d_scores_, d_out_, updates);
    multiply(d_overlaps_, d_errors_, updates);  // is -dA, here and below

    // Gate i gets the terms of the spans that hold it and no others, so nothing has to cancel.
    float from_start = every_gate_;
    for (int64_t i = c.count - 1; i >= 0; --i) {
      from_start += up_to_[i];
      Floats spans{};
      for (int j = 0; j < i; j += kLanes) {
        const Floats terms = load(after_ + j) + load(d_scores_[i] + j) * load(c.scores[i] + j) -
                             load(d_overlaps_[i] + j) * load(c.overlaps[i] + j);
        store(after_ + j, terms);
        spans += lane_numbers() + j < static_cast<int>(i) ? terms : Floats{};
      }
      d_gates_[i] = from_start + sum(spans);
    }

    apply_decays(d_scores_, c.decays, /*strictly=*/false);
    apply_decays(d_overlaps_, c.decays, /*strictly=*/true);
    const Matrix symmetric = transpose(square_, d_overlaps_);
    for (int64_t i = 0; i < c.count; ++i) {
      add_scaled(symmetric[i], d_overlaps_[i], 1, c.count);
      scale(symmetric[i], symmetric[i], -1, c.count);
    }
    multiply(d_q_, lower_triangle(d_scores_), c.k, kAdd);
    multiply(d_k_, transposed(lower_triangle(d_scores_)), c.q, kAdd);
    multiply(d_k_, symmetric, c.k, kAdd);
  }

  void write_gates(const Tokens& tokens, GateSums& sums) {
    for (int64_t i = 0; i < tokens.count; ++i) {
      sums.a_log += d_gates_[i] * chunk_.log_decays[i];
      d_gates_[i] *= chunk_.gate_slopes[i];
      sums.dt_bias += d_gates_[i];
    }
    write(tokens.gates(grads_.g), d_gates_);
  }

  // Adds up a key head's value heads. The last takes the sums back through the norm.
  void write_keys(const Tokens& tokens, int64_t first) const {
    const int64_t member = tokens.head % problem_.group;
    const int64_t width = problem_.key_size;
    const Tokens keys = problem_.of_keys(tokens);
    // Returns false until the sum is complete.
    const auto add_up = [&](float* gradient, const Matrix& sums, int64_t i) {
      if (member > 0) add_scaled(gradient, sums[first + i], 1, width);
      if (member + 1 < problem_.group) scale(sums[first + i], gradient, 1, width);
      return member + 1 == problem_.group;
    };
    const auto project = [&](float* gradient, const float* unit) {
      if (problem_.options.normalize_qk) {
        add_scaled(gradient, unit, -dot(gradient, unit, width), width);
      }
    };
    const Chunk& c = chunk_;
    for (int64_t i = 0; i < tokens.count; ++i) {
      if (add_up(d_k_[i], k_sums_, i)) {
        project(d_k_[i], c.k[i]);
        write(keys.row(grads_.k, i), d_k_[i], c.k_norms[i]);
      }
      if (add_up(d_q_[i], q_sums_, i)) {
        // The chunk's q is scaled, perhaps by zero.
        read(c.scaled_keys[0], keys.row(problem_.inputs.q, i), c.q_norms[i]);
        project(d_q_[i], c.scaled_keys[0]);
        write(keys.row(grads_.q, i), d_q_[i], c.q_norms[i] * problem_.scale);
      }
    }
  }

  // dS from dS'.
  void step_back() const {
    const Chunk& c = chunk_;
    PerToken negated{};
    scale(negated, c.from_start, -1, c.count);
    multiply(d_state_, transposed(scale_rows(c.scaled_keys, c.q, c.from_start)), d_out_,
             {&c.whole_decay, 0});
    multiply(d_state_, transposed(scale_rows(c.scaled_keys, c.k, negated)), d_errors_, kAdd);
  }

  const Problem& problem_;
  const Tensor& grad_out_;
  const DeltaRuleInputs& grads_;
  Chunk chunk_;
  Matrix states_;  // S for each chunk, one below another
  Matrix overlaps_;
  Matrix errors_;
  Matrix q_sums_;  // for each token, over the value heads so far
  Matrix k_sums_;
  Matrix d_state_;
  Matrix state_transposed_;
  Matrix updates_transposed_;
  Matrix d_out_;
  Matrix d_errors_;
  Matrix d_q_;
  Matrix d_k_;
  Matrix d_scores_;
  Matrix d_overlaps_;
  Matrix square_;
  PerToken up_to_{};      // a term of the gradient of every gate up to and with this token's
  PerToken after_{};      // and of every gate after it
  float every_gate_ = 0;  // and of all the chunk's
  PerToken d_gates_{};
};

}  // namespace

template <>
void run(ThisTarget /*target*/, const Context& context, const Backward& args) {
  const auto& [inputs, options, grad_out, grad_final_state, grads] = args;
  const Problem problem{inputs, options};
  int64_t longest = 0;
  for (int64_t sequence = 0; sequence < problem.sequences; ++sequence) {
    longest = std::max(longest, problem.tokens(sequence, 0).count);
  }
  Call call(context);
  const int64_t heads = problem.heads;
  auto* parts = call.scratch<GateSums>(problem.sequences * heads);
  const auto new_worker = [&] { return Worker(call, problem, grad_out, grads, longest); };
  const int64_t jobs = problem.sequences * heads / problem.group;
  call.for_each(jobs, new_worker, [&](Worker& worker, int64_t job) {
    for (int64_t i = job * problem.group; i < (job + 1) * problem.group; ++i) {
      parts[i] = worker.run(i / heads, i % heads, grad_final_state);
    }
  });

  for (const Tensor* grad : {&grads.q, &grads.k, &grads.v, &grads.g, &grads.beta}) {
    problem.clear_padding(*grad);
  }
  for (int64_t head = 0; head < heads; ++head) {
    GateSums total;
    for (int64_t sequence = 0; sequence < problem.sequences; ++sequence) {
      total.a_log += parts[sequence * heads + head].a_log;
      total.dt_bias += parts[sequence * heads + head].dt_bias;
    }
    if (grads.a_log) write_one(row_at(*grads.a_log), head, static_cast<float>(total.a_log));
    if (grads.dt_bias) write_one(row_at(*grads.dt_bias), head, static_cast<float>(total.dt_bias));
  }
}

}  // namespace hopkern::delta
