#include "arch/cpu/call.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "hopkern/error.h"

namespace hopkern::cpu {
namespace {

TEST(CpuCall, RunsEachJobOnceWithNoMoreWorkersThanJobsOrThreads) {
  for (const int threads : {1, 3}) {
    for (const int jobs : {0, 1, 2, 1000}) {
      const Context context{.threads = threads};
      std::vector<int> runs(jobs);
      int workers = 0;
      Call(context).for_each(
          jobs, [&] { return ++workers; }, [&](int /*worker*/, int64_t job) { ++runs.at(job); });
      EXPECT_LE(workers, std::min(threads, jobs));
      EXPECT_EQ(runs, std::vector<int>(jobs, 1));
    }
  }
}

TEST(CpuCall, CutsAlignedScratchFromTheCallersBlocksAndReturnsThem) {
  int held = 0;
  const Context context{.allocator = [&](Device /*device*/, size_t bytes) {
    ++held;
    return std::shared_ptr<void>(std::aligned_alloc(64, bytes), [&](void* block) {
      --held;
      std::free(block);
    });
  }};
  {
    Call call(context);
    std::vector<std::pair<char*, int>> pieces;
    for (const int bytes : {1, 65, 60000, 7000, 200000, 3}) {
      char* piece = pieces.emplace_back(call.scratch<char>(bytes), bytes).first;
      EXPECT_EQ(reinterpret_cast<uintptr_t>(piece) % 64, 0U);
      std::memset(piece, bytes % 100, bytes);
    }
    for (const auto& [piece, bytes] : pieces) {
      EXPECT_EQ(std::count(piece, piece + bytes, bytes % 100), bytes);
    }
    EXPECT_GT(held, 0);
  }
  EXPECT_EQ(held, 0);
}

TEST(CpuCall, RefusesANegativeNumberOfThreads) { EXPECT_THROW(Call({.threads = -1}), ValueError); }

}  // namespace
}  // namespace hopkern::cpu
