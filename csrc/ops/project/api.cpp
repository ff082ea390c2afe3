#include "core/arithmetic.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "ops/project/entries.h"

namespace hopkern {
namespace {

using enum DType;

void check_weight(const ProjectArgs::Part& part, const Tensor& weight, const ProjectArgs& args) {
  const Device device = args.x.device;
  check_tensor("weight", weight, {args.x.dtype, kFloat32, kFloat8E4M3},
               {part.channels, args.depth()}, device);
  HOPKERN_REQUIRE(part.scale.has_value() == (weight.dtype == kFloat8E4M3),
                  "scale must be given with an FP8 weight and only then, got a ", weight.dtype,
                  " one");
  if (!part.scale) return;
  check_tensor("scale", part.scale, {kFloat32}, {kAnySize, kAnySize}, device);
  const auto spreads = [&](int dim) {
    const int64_t size = part.scale->size(dim);
    return size == 1 || size == ceil_div(weight.size(dim), ProjectArgs::kScaleBlock);
  };
  HOPKERN_REQUIRE((spreads(0) || part.scale->size(0) == part.channels) && spreads(1),
                  "scale must be per tensor, channel or block, got shape ", shape_of(*part.scale));
}

// Returns the width of `out`.
int64_t check_parts(const ProjectArgs& args) {
  const Tensor& x = args.x;
  const auto& parts = args.parts;
  HOPKERN_REQUIRE(!parts.empty() && parts.size() <= ProjectArgs::kMostParts,
                  "parts must be from 1 to 4, got ", parts.size());
  const std::optional<Tensor>& first = parts.front().weight;
  int64_t channels = 0;
  int64_t ranks = 0;
  for (const ProjectArgs::Part& part : parts) {
    HOPKERN_REQUIRE(part.channels > 0, "channels must be positive, got ", part.channels);
    HOPKERN_REQUIRE(part.weight.has_value() == first.has_value(),
                    "weight must be given for every part or for none, got some");
    if (part.weight) check_weight(part, *part.weight, args);
    HOPKERN_REQUIRE(part.weight || !part.scale, "scale must come with a weight, got none");
    check_tensor("bias", part.bias, kFloating, {part.channels}, x.device);
    check_tensor("lora_b", part.lora_b, kFloating, {part.channels, kAnySize}, x.device);
    check_writable({{"out", args.out}}, {part.weight, part.scale, part.bias, part.lora_b});
    channels += part.channels;
    ranks += part.lora_b ? part.lora_b->size(1) : 0;
  }
  HOPKERN_REQUIRE(args.low || ranks == 0, "low must be given with an adapter, got none");
  check_tensor("low", args.low, {kFloat32}, {x.size(0), ranks}, x.device);
  if (!first) {
    check_shape("x", x, {x.size(0), channels});
    HOPKERN_REQUIRE(!args.norm_weight && !args.gate, "a norm or a gate needs weights, got none");
  }
  if (!args.is_swiglu) return channels;
  HOPKERN_REQUIRE(parts.size() == 2 && 2 * parts.front().channels == channels,
                  "parts must be two of one width for swiglu, got ", parts.size(), " with ",
                  channels, " channels");
  if (const std::optional<Tensor>& second = parts.back().weight; first && second) {
    check_dtype("the second weight", *second, {first->dtype});
  }
  return channels / 2;
}

}  // namespace

void project(const Context& context, const ProjectArgs& args) {
  const Tensor& x = args.x;
  check_floating("x", x, x.device);
  HOPKERN_REQUIRE(x.rank == 2 || x.rank == 3, "x must have 2 or 3 dimensions, got ", x.rank);
  HOPKERN_REQUIRE(args.depth() > 0, "x must have channels, got shape ", shape_of(x));
  check_tensor("the norm's weight", args.norm_weight, kFloating, {x.size(-1)}, x.device);
  if (args.gate) check_like("gate", *args.gate, x);
  const int64_t width = check_parts(args);
  check_tensor("residual", args.residual, {x.dtype}, {x.size(0), width}, x.device);
  check_tensor("out", args.out, {x.dtype, kFloat32}, {x.size(0), width}, x.device);
  check_writable({{"out", args.out}}, {x, args.norm_weight, args.gate, args.low, args.residual});
  dispatch(context, x, args);
}

}  // namespace hopkern
