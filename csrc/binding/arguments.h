// Python calls the C++ API through tvm-ffi's C interface, which is the same in all its versions.
#pragma once

#include <tvm/ffi/c_api.h>

#include <optional>
#include <string>
#include <string_view>

#include "hopkern/context.h"
#include "hopkern/export.h"
#include "hopkern/tensor.h"

namespace hopkern::binding {

// What Python lets serve a call, in the order of its names for them.
enum class Backend : uint8_t { kAuto, kHopper, kCpu, kReference };

// Reads a call's arguments in order. A wrong Python type is a TypeError that gives `name`.
class Arguments {
 public:
  Arguments(const TVMFFIAny* values, int count) : next_(values), end_(values + count) {}

  Tensor tensor(const char* name);
  int64_t integer(const char* name);
  double real(const char* name);
  bool flag(const char* name);
  std::string_view text(const char* name);

  // None gives no value.
  std::optional<Tensor> optional_tensor(const char* name);
  std::optional<int64_t> optional_integer(const char* name);
  std::optional<double> optional_real(const char* name);
  std::optional<std::string_view> optional_text(const char* name);

  [[nodiscard]] bool next_is_tensor() const;

  // PyTorch's allocator, and its current stream or its number of threads, for the device of the
  // first tensor read.
  [[nodiscard]] Context context() const;

  void set_backend(Backend backend) { backend_ = backend; }

  // What Python gets in place of None, if the operator then runs.
  void set_answer(int64_t answer) { answer_ = answer; }
  [[nodiscard]] std::optional<int64_t> answer() const { return answer_; }

  // Why the chosen back end cannot serve that device. Empty if it can.
  [[nodiscard]] std::string obstacle() const;

 private:
  const TVMFFIAny& take(const char* name);
  bool skip_none();

  const TVMFFIAny* next_;
  const TVMFFIAny* end_;
  std::optional<Device> device_;
  std::optional<int64_t> answer_;
  Backend backend_ = Backend::kAuto;
};

// Python's first argument is the Backend. It gets None or the answer if the operator ran, and the
// reason if it is Unsupported.
int call_operator(void (*body)(Arguments&), Arguments arguments, TVMFFIAny* result) noexcept;

// Python gets the text.
int call_query(std::string (*body)(Arguments&), Arguments arguments, TVMFFIAny* result) noexcept;

}  // namespace hopkern::binding

#define HOPKERN_EXPORT(name, Result, caller)                                                 \
  static Result name##_body(::hopkern::binding::Arguments& in);                              \
  extern "C" HOPKERN_API int __tvm_ffi_##name(void*, const TVMFFIAny* values, int32_t count, \
                                              TVMFFIAny* result) {                           \
    return ::hopkern::binding::caller(name##_body, {values, count}, result);                 \
  }                                                                                          \
  static Result name##_body([[maybe_unused]] ::hopkern::binding::Arguments& in)

// Each begins a function body that reads its arguments from `in`.
#define HOPKERN_OPERATOR(name) HOPKERN_EXPORT(name, void, call_operator)
#define HOPKERN_QUERY(name) HOPKERN_EXPORT(name, std::string, call_query)
