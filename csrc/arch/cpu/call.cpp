#include "arch/cpu/call.h"

#include <atomic>
#include <new>

#include "core/arithmetic.h"
#include "core/check.h"

#ifdef _OPENMP
extern "C" int omp_get_max_threads();  // clang-tidy cannot read GCC's omp.h
#endif

namespace hopkern::cpu {
namespace {

constexpr size_t kAlignment = 64;
// Each thread takes a dozen small buffers, and PyTorch's allocator a microsecond for each request.
constexpr size_t kLeastBlockBytes = size_t{64} << 10;

int count_threads(const Context& context) {
  HOPKERN_REQUIRE(context.threads >= 0, "threads must not be negative, got ", context.threads);
#ifdef _OPENMP
  return context.threads > 0 ? context.threads : omp_get_max_threads();
#else
  return 1;
#endif
}

}  // namespace

Call::Call(const Context& context) : context_(context), threads_(count_threads(context)) {}

void Call::share(int64_t jobs, const std::function<void(int, int64_t)>& body) const {
  const int wanted = threads_for(jobs);
  std::atomic<int> next_thread = 0;
  std::atomic<int64_t> next_job = 0;
  // The team has every thread, as PyTorch's have: a smaller one would end the pool's other threads.
#ifdef _OPENMP
#pragma omp parallel num_threads(threads_) if (wanted > 1)
#endif
  if (const int thread = next_thread++; thread < wanted) {
    for (int64_t job = next_job++; job < jobs; job = next_job++) body(thread, job);
  }
}

void* Call::allocate(size_t bytes) {
  bytes = round_up(std::max<size_t>(bytes, 1), kAlignment);
  if (!context_.allocator) {
    constexpr std::align_val_t kAligned{kAlignment};
    const auto release = [](void* block) { ::operator delete(block, kAligned); };
    return blocks_.emplace_back(::operator new(bytes, kAligned), release).get();
  }
  if (bytes > spare_bytes_) {
    spare_bytes_ = std::max(bytes, kLeastBlockBytes);
    spare_ = static_cast<char*>(blocks_.emplace_back(context_.allocator({}, spare_bytes_)).get());
  }
  spare_ += bytes;
  spare_bytes_ -= bytes;
  return spare_ - bytes;
}

}  // namespace hopkern::cpu
