#include <bit>

#include "core/arithmetic.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "ops/pack/entries.h"

namespace hopkern {
namespace {

using enum DType;

void check_four_bits(const StoredWeight& weight, const FourBits& format, const Tensor& out) {
  const auto blocks = [](const char* name, int64_t count, int64_t block) {
    HOPKERN_REQUIRE(block >= 8 && std::has_single_bit(static_cast<uint64_t>(block)), name,
                    " must be a power of two from 8 on, got ", block);
    return ceil_div(count, block);
  };
  check_tensor("levels", format.levels, {kFloat32}, {16}, out.device);
  const int64_t scales = blocks("block", 2 * weight.values.numel(), format.block);
  check_tensor("scale", weight.scale, {format.scale_levels ? kUInt8 : kFloat32}, {scales},
               out.device);
  check_writable({{"out", out}},
                 {format.levels, format.scale_levels, format.scale_scale, format.scale_offset});
  if (!format.scale_levels) return;
  HOPKERN_REQUIRE(format.scale_scale && format.scale_offset,
                  "scale_scale and scale_offset must come with scale_levels");
  check_tensor("scale_levels", format.scale_levels, {kFloat32}, {256}, out.device);
  check_tensor("scale_scale", format.scale_scale, {kFloat32},
               {blocks("scale_block", scales, format.scale_block)}, out.device);
  check_tensor("scale_offset", format.scale_offset, {kFloat32}, {}, out.device);
}

void check_fp8_scale(const Tensor& scale, const Tensor& values) {
  check_dtype("scale", scale, {kFloat32});
  check_device("scale", scale, values.device);
  const int64_t rows = values.size(0);
  if (scale.numel() == 1 || (scale.numel() == rows && scale.size(0) == rows)) return;
  check_shape("scale", scale, {ceil_div(rows, kFp8Block), ceil_div(values.size(1), kFp8Block)});
}

}  // namespace

void check_stored(const StoredWeight& weight, int64_t width, const Tensor& out) {
  const auto& [values, scale, four_bits] = weight;
  if (four_bits) {
    HOPKERN_REQUIRE(scale && width % 2 == 0, "4-bit codes must have a scale and an even width");
    check_tensor("weight", values, {kUInt8}, {kAnySize, width / 2}, out.device);
    check_four_bits(weight, *four_bits, out);
  } else if (scale) {
    check_tensor("weight", values, {kFloat8E4M3}, {kAnySize, width}, out.device);
    check_fp8_scale(*scale, values);
  } else {
    check_tensor("weight", values, {out.dtype, kFloat32}, {kAnySize, width}, out.device);
  }
  check_writable({{"out", out}}, {values, scale});
}

void pack(const Context& context, const StoredWeight& weight, const Tensor& out) {
  check_floating("out", out, out.device);
  check_rank("weight", weight.values, 2);
  check_shape("out", out, {weight.values.size(0), weight.width()});
  check_stored(weight, weight.width(), out);
  dispatch(context, out, PackArgs{{{.from = weight, .to = out}}});
}

}  // namespace hopkern
