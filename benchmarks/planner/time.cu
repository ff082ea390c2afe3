// Times the linear kernels' plans on random shapes with cold weights, for fit.cpp.
//
//   time_linear_plans SECONDS > times
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <random>

#include "ops/linear/sm90/costs.h"
#include "ops/linear/sm90/kernels.h"
#include "sample.h"

namespace hopkern::gemm {
namespace {

constexpr int64_t kPoolBytes = int64_t{1} << 30;
constexpr int64_t kColdBytes = int64_t{200} << 20;  // over three times L2
constexpr int kPlans = 40;                          // for each shape
constexpr Device kDevice{DeviceType::kCuda, 0};

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Unlike an event, this keeps the launches on either side of it overlapping.
__global__ void read_clock(uint64_t* nanoseconds) {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(*nanoseconds));
}

// Normal values, since the tensor cores draw less power on simple ones.
template <class T>
char* random_pool(float mean, float deviation) {
  std::mt19937 random(0);
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<T> values((1 << 22) / sizeof(T));
  for (T& value : values) value = T(normal(random));
  char* pool = nullptr;
  check(cudaMalloc(&pool, kPoolBytes));
  check(cudaMemcpy(pool, values.data(), 1 << 22, cudaMemcpyDefault));
  for (int64_t filled = 1 << 22; filled < kPoolBytes; filled *= 2) {
    check(cudaMemcpy(pool + filled, pool, filled, cudaMemcpyDefault));
  }
  return pool;
}

// Half of the sides are multiples of 256, and half only of 16. Long launches are few.
Shape random_shape(std::mt19937& random) {
  const auto uniform = [&] { return std::uniform_real_distribution<double>()(random); };
  const int step = uniform() < 0.5 ? 256 : 16;
  const auto side = [&] {
    const double size = uniform() < 0.4 ? 512 + 13824 * uniform() : 512 * std::pow(12, uniform());
    return static_cast<int>(size) / step * step;
  };
  const int kind = std::discrete_distribution<int>({8, 9, 1, 3})(random);
  const double most_rows = std::array{8192, 2048, 4096, 512}.at(kind);
  const double least_rows = uniform() < 0.4 ? 1 : 16;
  const Shape shape{
      .rows = static_cast<int>(least_rows * std::pow(most_rows / least_rows, uniform())),
      .depth = side(),
      .channels = side(),
      .kind = kind,
      .ending = kind == k16Bit ? static_cast<int>(random() % 4) : kPlain};
  const double products = 1.0 * shape.rows * shape.depth * shape.channels;
  return products > 4e10 && uniform() < 0.85 ? random_shape(random) : shape;
}

class Timer {
 public:
  Timer() {
    check(cudaStreamCreate(&stream_));
    context_.stream = stream_;
    check(cudaMalloc(&clocks_, 2 * kPlans * sizeof(uint64_t)));
    check(cudaDeviceSynchronize());
  }

  [[nodiscard]] Capacity capacity() const { return capacity_of(gpu::Call(context_, kDevice)); }

  // Nanoseconds for a launch of each plan, in a graph of several. `guess` is the best one's.
  std::vector<int> time(const Shape& shape, const std::vector<Plan>& plans, double guess) {
    const int launches = std::clamp(static_cast<int>(130'000 / guess), 3, 16);
    Product product = product_of(shape);
    quantizer_ = plans_for(product.problem, capacity()).quantizer;
    std::vector<cudaGraphExec_t> graphs(plans.size());
    for (size_t i = 0; i < plans.size(); ++i) {
      check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
      launch_cold(product, plans[i], guess < 20'000 ? 3 : 1);
      mark(2 * i);
      launch_cold(product, plans[i], launches);
      mark(2 * i + 1);
      launch_cold(product, plans[i], 1);  // so that the last timed one shares DRAM as the others do
      cudaGraph_t graph = nullptr;
      check(cudaStreamEndCapture(stream_, &graph));
      check(cudaGraphInstantiate(&graphs[i], graph));
      check(cudaGraphDestroy(graph));
      check(cudaGraphLaunch(graphs[i], stream_));
    }
    // In a graph's first run, short launches may wait for the host.
    if (guess < 40'000) {
      for (cudaGraphExec_t graph : graphs) check(cudaGraphLaunch(graph, stream_));
    }
    std::array<uint64_t, 2 * kPlans> clocks{};
    check(cudaMemcpy(clocks.data(), clocks_, sizeof(clocks), cudaMemcpyDeviceToHost));
    std::vector<int> times;
    for (size_t i = 0; i < plans.size(); ++i) {
      times.push_back(static_cast<int>((clocks.at(2 * i + 1) - clocks.at(2 * i)) / launches));
      check(cudaGraphExecDestroy(graphs[i]));
    }
    return times;
  }

 private:
  [[nodiscard]] Product product_of(const Shape& shape) const {
    const Problem problem = shape.problem();
    const int width = problem.channels / (problem.gated ? 2 : 1);
    const auto matrix = [](char* data, bool fp8, int rows, int columns) {
      return Tensor::contiguous(data, fp8 ? DType::kFloat8E4M3 : DType::kBFloat16, kDevice,
                                {rows, columns});
    };
    const bool x_is_fp8 = problem.fp8 && shape.kind != kFp8From16Bit;
    Product product{.problem = problem,
                    .x = matrix(x_is_fp8 ? fp8_x_ : x_, x_is_fp8, problem.rows, problem.depth),
                    .weight = matrix(nullptr, problem.fp8, width, problem.depth),
                    .gap = problem.gated ? width * problem.row_bytes() : 0,
                    .out = matrix(out_, false, problem.rows, width),
                    .residual = matrix(x_ + kPoolBytes / 2, false, problem.rows, width)};
    product.output = {.data = out_,
                      .stride = width,
                      .residual = shape.ending == kResidual ? product.residual.data : nullptr,
                      .residual_stride = width,
                      .activation = problem.gated       ? Activation::kSwiglu
                                    : problem.activated ? Activation::kGelu
                                                        : Activation::kNone};
    const Scales scales{reinterpret_cast<float*>(scales_)};
    const Scales blocks{scales.data, problem.blocks(), 1};
    const Vector bias{x_, 2, DType::kBFloat16};
    product.factors = {.biases = {bias, bias}, .width = width};
    if (shape.kind == kBlockScaled) {
      product.block_scales = {blocks, {blocks, blocks}};
    } else if (problem.fp8) {
      product.factors.input = product.factors.weights[0] = scales;
    }
    product.quantization = {.x = x_,
                            .x_stride = problem.depth,
                            .values_stride = problem.depth,
                            .rows = problem.rows,
                            .padded_rows = problem.rows,
                            .depth = problem.depth,
                            .segments = Divisor(ceil_div(problem.depth, Quantization::kSegment)),
                            .scales = scales};
    product.settled = true;  // nothing here writes a weight
    return product;
  }

  // Each launch reads the next weight in the pool.
  void launch_cold(Product& product, const Plan& plan, int count) {
    const int64_t bytes = round_up(product.problem.channels * product.problem.row_bytes(), 1024);
    for (int i = 0; i < count; ++i, next_weight_ += bytes) {
      if (next_weight_ + bytes > std::max(kColdBytes, 2 * bytes)) next_weight_ = 0;
      product.weight.data = (product.problem.fp8 ? fp8_weights_ : weights_) + next_weight_;
      gpu::Call call(context_, kDevice);
      plan.prepared ? launch_quantized(call, product, plan, quantizer_)
                    : launch_product(call, product, plan);
    }
  }

  void launch_quantized(gpu::Call& call, Product product, Plan plan,
                        const Prefetching& prefetching) {
    product.x.data = product.quantization.values =
        reinterpret_cast<uint8_t*>(out_ + kPoolBytes / 2);
    product.x.dtype = DType::kFloat8E4M3;
    launch_quantize(call, product.quantization, DType::kBFloat16, Granularity::kTensor, false,
                    prefetch_of(product, prefetching));
    if (prefetching.blocks > 0) plan.prefetching = {};
    launch_product(call, product, plan);
  }

  void mark(size_t index) {
    cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        .gridDim = 1, .blockDim = 1, .stream = stream_, .attrs = &overlap, .numAttrs = 1};
    check(cudaLaunchKernelEx(&config, read_clock, clocks_ + index));
  }

  char* x_ = random_pool<__nv_bfloat16>(0, 1);
  char* out_ = random_pool<__nv_bfloat16>(0, 1);
  char* weights_ = random_pool<__nv_bfloat16>(0, 0.02F);
  char* fp8_x_ = random_pool<__nv_fp8_e4m3>(0, 16);
  char* fp8_weights_ = random_pool<__nv_fp8_e4m3>(0, 64);
  char* scales_ = random_pool<float>(0.02F, 0.001F);
  Prefetching quantizer_;
  int64_t next_weight_ = 0;
  uint64_t* clocks_ = nullptr;
  cudaStream_t stream_ = nullptr;
  Context context_;
};

// Half are the planner's favourites. The others are drawn from those that it expects to take less
// than twice as long, and show where it is wrong.
std::vector<Plan> plans_to_time(const Shape& shape, const Capacity& capacity,
                                std::mt19937& random) {
  std::vector<Plan> plans = shape.plans(capacity);
  if (plans.empty()) return plans;
  const auto guess = [&](const Plan& plan) { return estimate(shape.problem(), plan, capacity); };
  std::sort(plans.begin(), plans.end(),
            [&](const Plan& a, const Plan& b) { return guess(a) < guess(b); });
  while (guess(plans.back()) > 2 * guess(plans.front())) plans.pop_back();
  if (plans.size() <= kPlans) return plans;
  std::shuffle(plans.begin() + kPlans / 2, plans.end(), random);
  plans.resize(kPlans);
  return plans;
}

}  // namespace
}  // namespace hopkern::gemm

int main(int count, char** arguments) {
  using namespace hopkern::gemm;
  if (count != 2) {
    std::cerr << "usage: time_linear_plans SECONDS > times\n";
    return 2;
  }
  Timer timer;
  const Capacity capacity = timer.capacity();
  std::mt19937 random(std::random_device{}());
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(std::stoi(arguments[1]));
  while (std::chrono::steady_clock::now() < end) {
    const Shape shape = random_shape(random);
    const std::vector<Plan> plans = plans_to_time(shape, capacity, random);
    if (plans.empty()) continue;
    const std::vector<int> times =
        timer.time(shape, plans, estimate(shape.problem(), plans[0], capacity));
    for (size_t i = 0; i < plans.size(); ++i) {
      std::cout << Sample{capacity, shape, key_of(plans[i]), times[i]};
    }
  }
}
