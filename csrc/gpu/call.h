// One call of an operator on a GPU: its device, its stream and its scratch memory.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "gpu/runtime.h"
#include "hopkern/context.h"
#include "hopkern/tensor.h"

namespace hopkern::gpu {

class Call {
 public:
  Call(const Context& context, Device device)
      : context_(context), device_(device), guard_(device) {}

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] void* stream() const { return context_.stream; }
  [[nodiscard]] int multiprocessors() const { return gpu::multiprocessors(device_); }

  // Scratch that lasts as long as this call. Each allocation costs the host about a microsecond.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  // Whether any has been taken, as for a copy of an operand.
  [[nodiscard]] bool has_scratch() const { return !blocks_.empty(); }

  // Scratch of `like`'s shape and dtype, with aligned rows.
  Tensor scratch_like(const Tensor& like) { return scratch_in_form(kRows, like); }

  // `input` if it has aligned rows (core/layout.h), else a copy that has.
  Tensor aligned(const Tensor& input) { return in_form(kRows, input, true, false); }

  // The same as [rows, last dimension].
  Tensor aligned_matrix(const Tensor& input) { return in_form(kMatrix, input, true, false); }

  // `input` if it is contiguous and 16-byte aligned, else a copy that is.
  Tensor contiguous(const Tensor& input) { return in_form(kPacked, input, true, false); }

  // The same for outputs: finish() copies a stand-in back. Pass `keep` if the kernel leaves some
  // elements untouched, so that the stand-in starts as a copy.
  Tensor aligned_output(const Tensor& output, bool keep = false) {
    return in_form(kRows, output, keep, true);
  }
  Tensor aligned_matrix_output(const Tensor& output, bool keep = false) {
    return in_form(kMatrix, output, keep, true);
  }
  Tensor contiguous_output(const Tensor& output, bool keep = false) {
    return in_form(kPacked, output, keep, true);
  }

  // Comes after the last launch.
  void finish();

 private:
  enum Form : uint8_t { kRows, kMatrix, kPacked };

  void* allocate(size_t bytes);
  Tensor scratch_in_form(Form form, const Tensor& like);
  Tensor in_form(Form form, const Tensor& given, bool is_read, bool is_written);

  const Context& context_;
  Device device_;
  DeviceGuard guard_;
  std::vector<std::shared_ptr<void>> blocks_;
  std::vector<std::pair<Tensor, Tensor>> write_backs_;  // output, stand-in
};

// Copies between two views of the same shape and dtype, whatever their strides.
void copy(const Call& call, const Tensor& to, const Tensor& from);

}  // namespace hopkern::gpu
