// One call of an operator on the CPU: its threads and its scratch memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "hopkern/context.h"

namespace hopkern::cpu {

// Jobs go to whichever thread is free. So that results do not depend on the number of threads, an
// operator cuts its sums by shape alone, and joins their parts in a fixed order. A job
// must neither throw nor take scratch.
class Call {
 public:
  explicit Call(const Context& context);

  [[nodiscard]] int threads() const { return threads_; }

  // Uninitialised scratch that lasts as long as this call, aligned to 64 bytes.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  // Calls body(job) for each job in [0, jobs).
  template <class Body>
  void for_each(int64_t jobs, Body body) const {
    share(jobs, [&](int /*thread*/, int64_t job) { body(job); });
  }

  // Calls body(worker, job), where each thread has its own worker from make().
  template <class Make, class Body>
  void for_each(int64_t jobs, Make make, Body body) const {
    struct alignas(64) Unshared {
      decltype(make()) worker;
    };
    std::vector<Unshared> workers;
    workers.reserve(threads_for(jobs));
    for (int thread = 0; thread < threads_for(jobs); ++thread) workers.push_back({make()});
    share(jobs, [&](int thread, int64_t job) { body(workers[thread].worker, job); });
  }

 private:
  [[nodiscard]] int threads_for(int64_t jobs) const {
    return static_cast<int>(std::min<int64_t>(threads_, jobs));
  }
  void share(int64_t jobs, const std::function<void(int, int64_t)>& body) const;
  void* allocate(size_t bytes);

  const Context& context_;
  int threads_;
  std::vector<std::shared_ptr<void>> blocks_;
  char* spare_ = nullptr;  // the unused end of the last block
  size_t spare_bytes_ = 0;
};

}  // namespace hopkern::cpu
