// The errors that hopkern throws. All but DeviceError come before any output is written.
#pragma once

#include <stdexcept>

#include "hopkern/export.h"

namespace hopkern {

// An argument has a wrong shape, device or value.
struct HOPKERN_API ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// An output shares memory with an input, in a way that the kernels cannot serve.
struct HOPKERN_API OverlapError : ValueError {
  using ValueError::ValueError;
};

// An argument has a wrong dtype.
struct HOPKERN_API TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The arguments are valid, but no native kernel covers them. The message says why.
struct HOPKERN_API Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// CUDA reported a failure.
struct HOPKERN_API DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace hopkern
