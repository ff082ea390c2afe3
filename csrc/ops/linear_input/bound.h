// Bounds on a layer's result that hold for any input of its norm. With u = f(x) / sqrt(K), which is
// no longer than 1, and the norm's weight g and bias b, a channel with the weights w is
//   y = a . u + c,   a = sqrt(K) g w,   c = b . w + bias
// e4m3 has 15 binades of full precision, and pretrained models' values lie 6 to 9 below the tight
// bound. The rounding of norm(x) may pass a bound by a sixteenth, and then saturates by that much.
#pragma once

#include <cmath>

#include "core/arithmetic.h"

namespace hopkern {

inline constexpr float kLargestFp8 = 448;
inline constexpr int kScaleBlock = 128;  // values along K that share a block scale

struct Affine {
  float squares = 0;  // |a|^2
  float offset = 0;   // c
};

HOPKERN_HOST_DEVICE float bound_of(Affine y) { return sqrtf(y.squares) + fabsf(y.offset); }

// On |y|, from the largest scale of any weight and the largest |bias|. The sum of |norm(x)| is at
// most sqrt(K) |g| + the sum of |b|.
HOPKERN_HOST_DEVICE float loose_bound(float depth, float gain_squares, float shift_sum,
                                      float weight_scale, float bias) {
  return (sqrtf(depth * gain_squares) + shift_sum) * kLargestFp8 * weight_scale + bias;
}

}  // namespace hopkern
