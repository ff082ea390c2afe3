// A job is one value head of one sequence.
#include "ops/delta_rule/cpu/chunk.h"
#include "ops/delta_rule/entries.h"

namespace hopkern::delta {
namespace {

struct Worker {
  Chunk chunk;
  Matrix state;
  Matrix outputs;

  void run(const Tokens& all, const Tensor& out) {
    for (int64_t index = 0; index < all.chunks(); ++index) {
      const Tokens tokens = all.chunk(index);
      chunk.load_keys(tokens);
      chunk.solve(tokens, state);
      chunk.load_queries(tokens);
      multiply(outputs, chunk.q, state);
      multiply(outputs, lower_triangle(chunk.scores), chunk.updates, {chunk.from_start});
      for (int64_t i = 0; i < tokens.count; ++i) write(tokens.row(out, i), outputs[i]);
      chunk.advance(state, state);
    }
  }
};

}  // namespace

template <>
void run(ThisTarget /*target*/, const Context& context, const Forward& args) {
  const auto& [inputs, options, out, final_state, pool_rows] = args;
  const Indices state_indices(pool_rows);
  const Problem problem{inputs, options};
  Call call(context);
  const auto new_worker = [&] {
    return Worker{Chunk(call, problem), new_matrix(call, problem.key_size, problem.value_size),
                  new_matrix(call, kChunk, problem.value_size)};
  };
  call.for_each(problem.sequences * problem.heads, new_worker, [&](Worker& worker, int64_t job) {
    const int64_t sequence = job / problem.heads;
    const Tokens tokens = problem.tokens(sequence, job % problem.heads);
    const int64_t row = state_indices ? state_indices[sequence] : sequence;
    if (row < 0) {
      for (int64_t i = 0; i < tokens.count; ++i) write_zeros(tokens.row(out, i));
      return;
    }
    problem.read_state(worker.state, inputs.initial_state, row, tokens.head);
    worker.run(tokens, out);
    problem.write_state(final_state, row, tokens.head, worker.state);
  });
  problem.clear_padding(out);
}

}  // namespace hopkern::delta
