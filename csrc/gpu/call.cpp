#include "gpu/call.h"

#include "core/arithmetic.h"
#include "core/layout.h"

namespace hopkern::gpu {
namespace {

int64_t row_length(const Tensor& tensor) { return tensor.rank > 0 ? tensor.size(-1) : 1; }

bool is_packed(const Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
}

bool is_aligned_matrix(const Tensor& tensor) {
  return has_aligned_rows(tensor) && is_matrix(tensor);
}

}  // namespace

void* Call::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  blocks_.push_back(context_.allocator ? context_.allocator(device_, bytes)
                                       : allocate_on_stream(bytes, stream()));
  return blocks_.back().get();
}

Tensor Call::packed_scratch(const Tensor& like, int64_t row_stride) {
  const int64_t rows = like.numel() == 0 ? 0 : like.numel() / row_length(like);
  return packed_like(like, allocate(rows * row_stride * size_of(like.dtype)), row_stride);
}

Tensor Call::scratch_like(const Tensor& like) {
  return packed_scratch(like, round_up(row_length(like), 16 / size_of(like.dtype)));
}

Tensor Call::filled_from(const Tensor& input, const Tensor& stand_in) {
  copy(*this, stand_in, input);
  return stand_in;
}

Tensor Call::standing_in_for(const Tensor& output, const Tensor& stand_in, bool keep) {
  write_backs_.emplace_back(output, stand_in);
  return keep ? filled_from(output, stand_in) : stand_in;
}

Tensor Call::aligned(const Tensor& input) {
  return has_aligned_rows(input) ? input : filled_from(input, scratch_like(input));
}

Tensor Call::aligned_matrix(const Tensor& input) {
  if (is_aligned_matrix(input)) return as_matrix(input);
  return as_matrix(filled_from(input, scratch_like(input)));
}

Tensor Call::contiguous(const Tensor& input) {
  return is_packed(input) ? input : filled_from(input, packed_scratch(input, row_length(input)));
}

Tensor Call::aligned_output(const Tensor& output, bool keep) {
  return has_aligned_rows(output) ? output : standing_in_for(output, scratch_like(output), keep);
}

Tensor Call::aligned_matrix_output(const Tensor& output, bool keep) {
  if (is_aligned_matrix(output)) return as_matrix(output);
  return as_matrix(standing_in_for(output, scratch_like(output), keep));
}

Tensor Call::contiguous_output(const Tensor& output, bool keep) {
  if (is_packed(output)) return output;
  return standing_in_for(output, packed_scratch(output, row_length(output)), keep);
}

void Call::finish() {
  for (const auto& [output, stand_in] : write_backs_) copy(*this, output, stand_in);
  write_backs_.clear();
}

}  // namespace hopkern::gpu
