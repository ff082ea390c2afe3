#include "gpu/call.h"

#include "core/arithmetic.h"
#include "core/layout.h"

namespace hopkern::gpu {

void* Call::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  blocks_.push_back(context_.allocator ? context_.allocator(device_, bytes)
                                       : allocate_on_stream(bytes, stream()));
  return blocks_.back().get();
}

Tensor Call::scratch_in_form(Form form, const Tensor& like) {
  const int64_t columns = like.rank > 0 ? like.size(-1) : 1;
  const int64_t row_stride =
      form == kPacked ? columns : round_up(columns, 16 / size_of(like.dtype));
  const int64_t rows = like.numel() == 0 ? 0 : like.numel() / columns;
  return packed_like(like, allocate(rows * row_stride * size_of(like.dtype)), row_stride);
}

Tensor Call::in_form(Form form, const Tensor& given, bool is_read, bool is_written) {
  const bool fits = form == kPacked
                        ? given.is_contiguous() && reinterpret_cast<uintptr_t>(given.data) % 16 == 0
                        : has_aligned_rows(given) && (form == kRows || is_matrix(given));
  if (fits) return form == kMatrix ? as_matrix(given) : given;
  const Tensor stand_in = scratch_in_form(form, given);
  if (is_read) copy(*this, stand_in, given);
  if (is_written) write_backs_.emplace_back(given, stand_in);
  return form == kMatrix ? as_matrix(stand_in) : stand_in;
}

void Call::finish() {
  for (const auto& [output, stand_in] : write_backs_) copy(*this, output, stand_in);
  write_backs_.clear();
}

}  // namespace hopkern::gpu
