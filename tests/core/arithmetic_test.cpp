#include "core/arithmetic.h"

#include <gtest/gtest.h>

#include <climits>
#include <random>

namespace hopkern {
namespace {

TEST(Divisor, IsExactForEveryNonNegativeInt) {
  std::mt19937 random(0);
  const auto any_size = [&] { return static_cast<int>(random() >> (1 + random() % 31)); };
  for (int trial = 0; trial < 20000; ++trial) {
    const int by = trial == 0 ? INT_MAX : greater(trial < 300 ? trial : any_size(), 1);
    const Divisor divisor(by);
    const int multiple = INT_MAX / by * by;
    for (const int n : {0, by - 1, by, any_size(), multiple - 1, multiple, INT_MAX}) {
      ASSERT_EQ(divisor.quotient(n), n / by) << n << " / " << by;
      ASSERT_EQ(divisor.remainder(n), n % by) << n << " % " << by;
    }
  }
}

}  // namespace
}  // namespace hopkern
