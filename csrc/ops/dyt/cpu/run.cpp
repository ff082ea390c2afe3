// x is a matrix in which each channel has `run` neighbouring columns: one if the channels are last,
// else a whole image's. A job is a strip of columns, down a group of rows.
#include "ops/dyt/entries.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "arch/cpu/call.h"
#include "arch/cpu/simd/convert.h"
#include "arch/cpu/simd/functions.h"
#include "core/layout.h"

namespace hopkern::dynamic_tanh {
namespace {

using namespace cpu;

constexpr int64_t kStrip = 1024;      // a job's six buffers fit the first cache
constexpr int64_t kLeastJob = 16384;  // elements
constexpr int64_t kEnoughJobs = 256;
constexpr int64_t kRowsPerSum = 64;  // are added in fp32, and those sums in float64

using Buffer = float[kStrip];

// [N, C, ...] as [N, C * ...], if one stride describes that.
std::optional<Tensor> flatten_images(const Tensor& tensor) {
  if (tensor.rank == Tensor::kMaxRank) return std::nullopt;
  Tensor image = unsqueeze(tensor, tensor.rank);
  image.shape[0] = 1;
  if (!is_matrix(image)) return std::nullopt;
  Tensor flat = as_matrix(image);
  flat.shape = {tensor.size(0), flat.size(0)};
  flat.strides = {tensor.stride(0), flat.stride(0)};
  return flat;
}

Tensor with_channels_last(Tensor tensor) {
  for (auto* values : {&tensor.shape, &tensor.strides}) {
    std::rotate(values->begin() + 1, values->begin() + 2, values->begin() + tensor.rank);
  }
  return tensor;
}

struct Job {
  int64_t first_row;
  int64_t end_row;
  int64_t first_column;
  int64_t columns;
};

class Grid {
 public:
  // x, and the tensors of its shape.
  Grid(const Inputs& inputs, std::vector<Tensor> operands) : operands_(std::move(operands)) {
    if (!inputs.options.channels_last) {
      const bool is_flat = std::ranges::all_of(
          operands_, [](const Tensor& operand) { return flatten_images(operand).has_value(); });
      for (Tensor& operand : operands_) {
        operand = is_flat ? flatten_images(operand).value_or(operand) : with_channels_last(operand);
      }
    }
    if (inputs.x.numel() == 0) return;
    rows_ = count_rows(operands_[0]);
    columns_ = operands_[0].size(-1);
    run_ = columns_ / inputs.weight.size(0);
    strips_ = ceil_div(columns_, kStrip);
    group_rows_ = std::max({ceil_div(kLeastJob, std::min(columns_, kStrip)), kRowsPerSum,
                            ceil_div(rows_ * strips_, kEnoughJobs)});
  }

  [[nodiscard]] int64_t jobs() const { return ceil_div(rows_, group_rows_) * strips_; }

  [[nodiscard]] Job job(int64_t index) const {
    const int64_t row = index / strips_ * group_rows_;
    const int64_t column = index % strips_ * kStrip;
    return {row, std::min(row + group_rows_, rows_), column, std::min(kStrip, columns_ - column)};
  }

  [[nodiscard]] Row row(int operand, const Job& job, int64_t row) const {
    return nth_row(operands_[operand], row).slice(job.first_column, job.columns);
  }

  [[nodiscard]] int64_t channels_per_job() const {
    return std::min({kStrip, columns_, kStrip / run_ + 2});
  }
  [[nodiscard]] int64_t first_channel(const Job& job) const { return job.first_column / run_; }
  [[nodiscard]] int64_t channels(const Job& job) const {
    return ceil_div(job.first_column + job.columns, run_) - first_channel(job);
  }

  // Gives each of the job's columns its channel's value.
  void spread(Buffer& to, const Tensor& parameter, const Job& job) const {
    const Row values = row_at(parameter).slice(first_channel(job), channels(job));
    if (run_ == 1) return read(to, values);
    std::fill(to + job.columns, to + padded(job.columns), 0.0F);
    for_each_run(job, [&](int64_t channel, int64_t begin, int64_t end) {
      std::fill(to + begin, to + end, read_one(values, channel));
    });
  }

  // Adds each of the job's columns to its channel's sum.
  void collect(double* sums, const Buffer& from, const Job& job) const {
    for_each_run(job, [&](int64_t channel, int64_t begin, int64_t end) {
      sums[channel] += std::reduce(from + begin, from + end, 0.0);
    });
  }

 private:
  template <class Visit>
  void for_each_run(const Job& job, Visit visit) const {
    int64_t end = run_ - job.first_column % run_;
    for (int64_t channel = 0, begin = 0; begin < job.columns; begin = end, end += run_) {
      visit(channel++, begin, std::min(end, job.columns));
    }
  }

  std::vector<Tensor> operands_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t run_ = 1;
  int64_t strips_ = 0;
  int64_t group_rows_ = 1;
};

template <bool is_erf>
struct Function {
  float alpha;
  float shift;

  HOPKERN_INLINE Curve operator()(Floats x) const {
    return is_erf ? cpu::erf(alpha * x + shift) : cpu::tanh(alpha * x);
  }
};

template <class Body>
void with_function(const Inputs& inputs, Body body) {
  const float alpha = read_one(row_at(inputs.alpha));
  if (const auto& shift = inputs.options.shift) {
    body(Function<true>{alpha, read_one(row_at(*shift))});
  } else {
    body(Function<false>{alpha, 0});
  }
}

// The operands are x and the output.
template <class Function>
void forward(const Grid& grid, const Inputs& inputs, Function function, Job job) {
  alignas(64) Buffer weight;
  alignas(64) Buffer bias{};
  alignas(64) Buffer x;
  grid.spread(weight, inputs.weight, job);
  if (inputs.options.bias) grid.spread(bias, *inputs.options.bias, job);
  for (int64_t row = job.first_row; row < job.end_row; ++row) {
    read(x, grid.row(0, job, row));
    const Row next_x = grid.row(0, job, std::min(row + 1, job.end_row - 1));
    const Row out = grid.row(1, job, row);
    for (int64_t i = 0; i < job.columns; i += kLanes) {
      next_x.prefetch(i);  // here, memory's latency hides behind the arithmetic
      out.prefetch(i);
      store(x + i, load(weight + i) * function(load(x + i)).value + load(bias + i));
    }
    write(out, x);
  }
}

// One job's share of the parameters' gradients.
struct Sums {
  double alpha = 0;
  double shift = 0;
  double* weight = nullptr;  // for the job's channels
  double* bias = nullptr;
};

// The operands are x, the output's gradient and x's gradient.
template <class Function>
void backward(const Grid& grid, const Inputs& inputs, Function function, Job job, Sums& sums) {
  alignas(64) Buffer weight;
  alignas(64) Buffer x;
  alignas(64) Buffer gradient;
  grid.spread(weight, inputs.weight, job);
  for (int64_t first = job.first_row; first < job.end_row; first += kRowsPerSum) {
    alignas(64) Buffer weight_sums{};
    alignas(64) Buffer bias_sums{};
    for (int64_t row = first; row < std::min(first + kRowsPerSum, job.end_row); ++row) {
      read(x, grid.row(0, job, row));
      read(gradient, grid.row(1, job, row));
      const int64_t next = std::min(row + 1, job.end_row - 1);
      const Row next_x = grid.row(0, job, next);
      const Row next_gradient = grid.row(1, job, next);
      const Row grad_x = grid.row(2, job, row);
      Floats alpha_sum{};
      Floats shift_sum{};
      for (int64_t i = 0; i < job.columns; i += kLanes) {
        next_x.prefetch(i);
        next_gradient.prefetch(i);
        grad_x.prefetch(i);
        const Floats grad_out = load(gradient + i);
        const auto [value, slope] = function(load(x + i));
        const Floats grad_argument = grad_out * load(weight + i) * slope;
        store(weight_sums + i, load(weight_sums + i) + grad_out * value);
        store(bias_sums + i, load(bias_sums + i) + grad_out);
        alpha_sum += grad_argument * load(x + i);
        shift_sum += grad_argument;
        store(gradient + i, grad_argument);
      }
      write(grad_x, gradient, function.alpha);
      sums.alpha += sum(alpha_sum);
      sums.shift += sum(shift_sum);
    }
    grid.collect(sums.weight, weight_sums, job);
    grid.collect(sums.bias, bias_sums, job);
  }
}

double* new_zeros(Call& call, int64_t count) {
  auto* sums = call.scratch<double>(count);
  std::fill_n(sums, count, 0.0);
  return sums;
}

void write_sums(const std::optional<Tensor>& gradient, const double* sums) {
  if (!gradient) return;
  const Row to = row_at(*gradient);
  Buffer rounded{};
  for (int64_t first = 0; first < to.size; first += kStrip) {
    const int64_t count = std::min(kStrip, to.size - first);
    std::copy_n(sums + first, count, rounded);
    write(to.slice(first, count), rounded);
  }
}

}  // namespace

template <>
void run(ThisTarget /*target*/, const Context& context, const Forward& args) {
  const auto& [inputs, out] = args;
  const Grid grid(inputs, {inputs.x, out});
  with_function(inputs, [&](auto function) {
    Call(context).for_each(grid.jobs(),
                           [&](int64_t job) { forward(grid, inputs, function, grid.job(job)); });
  });
}

template <>
void run(ThisTarget /*target*/, const Context& context, const Backward& args) {
  const auto& [inputs, grad_out, gradients] = args;
  const Grid grid(inputs, {inputs.x, grad_out, gradients.x});
  Call call(context);
  const int64_t width = grid.channels_per_job();
  auto* parts = call.scratch<Sums>(grid.jobs());
  auto* channel_parts = call.scratch<double>(grid.jobs() * 2 * width);
  const int64_t channels = inputs.weight.size(0);
  Sums total{.weight = new_zeros(call, channels), .bias = new_zeros(call, channels)};

  with_function(inputs, [&](auto function) {
    call.for_each(grid.jobs(), [&](int64_t job) {
      double* own = channel_parts + job * 2 * width;
      std::fill_n(own, 2 * width, 0.0);
      Sums sums{.weight = own, .bias = own + width};
      backward(grid, inputs, function, grid.job(job), sums);
      parts[job] = sums;
    });
  });

  for (int64_t index = 0; index < grid.jobs(); ++index) {
    const Job job = grid.job(index);
    const int64_t first = grid.first_channel(job);
    total.alpha += parts[index].alpha;
    total.shift += parts[index].shift;
    for (int64_t i = 0, count = grid.channels(job); i < count; ++i) {
      total.weight[first + i] += parts[index].weight[i];
      total.bias[first + i] += parts[index].bias[i];
    }
  }
  write_sums(gradients.alpha, &total.alpha);
  write_sums(gradients.shift, &total.shift);
  write_sums(gradients.weight, total.weight);
  write_sums(gradients.bias, total.bias);
}

}  // namespace hopkern::dynamic_tanh
