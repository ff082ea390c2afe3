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

  // Scratch of `like`'s shape and dtype, with aligned rows.
  Tensor scratch_like(const Tensor& like);

  // `input` if it has aligned rows (core/layout.h), else a copy that has.
  Tensor aligned(const Tensor& input);

  // The same as [rows, last dimension].
  Tensor aligned_matrix(const Tensor& input);

  // `input` if it is contiguous and 16-byte aligned, else a copy that is.
  Tensor contiguous(const Tensor& input);

  // The same for outputs: finish() copies a stand-in back. Pass `keep` if the kernel leaves some
  // elements untouched, so that the stand-in starts as a copy.
  Tensor aligned_output(const Tensor& output, bool keep = false);
  Tensor aligned_matrix_output(const Tensor& output, bool keep = false);
  Tensor contiguous_output(const Tensor& output, bool keep = false);

  // Comes after the last launch.
  void finish();

 private:
  void* allocate(size_t bytes);
  Tensor packed_scratch(const Tensor& like, int64_t row_stride);
  Tensor filled_from(const Tensor& input, const Tensor& stand_in);
  Tensor standing_in_for(const Tensor& output, const Tensor& stand_in, bool keep);

  const Context& context_;
  Device device_;
  DeviceGuard guard_;
  std::vector<std::shared_ptr<void>> blocks_;
  std::vector<std::pair<Tensor, Tensor>> write_backs_;  // output, stand-in
};

// Copies between two views of the same shape and dtype, whatever their strides.
void copy(const Call& call, const Tensor& to, const Tensor& from);

}  // namespace hopkern::gpu
