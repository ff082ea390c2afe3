#include "blocks/vision/block.h"

#include <algorithm>
#include <string>
#include <type_traits>
#include <utility>

#include "arch/cpu/call.h"
#include "blocks/vision/parameters.h"
#include "blocks/vision/workspace.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "gpu/call.h"
#include "hopkern/attention.h"
#include "hopkern/dyt.h"
#include "ops/rope/entries.h"

namespace hopkern::vision {
namespace {

using enum DType;

int64_t channels_of(const Layer& layer) { return layer.projection.weight.size(0); }

// One of the equal parts of the last dimension, as [B, N, H, D]. Packed rows have a B of 1.
Tensor heads_of(Tensor rows, int64_t heads, int64_t part, int64_t parts) {
  if (rows.rank == 2) rows = unsqueeze(rows, 0);
  const int64_t width = rows.size(2) / parts;
  rows = unsqueeze(narrowed(rows, 2, part * width, width), 2);
  rows.shape[2] = heads;
  rows.shape[3] = rows.strides[2] = width / heads;
  return rows;
}

Tensor without_batch(Tensor heads) {
  std::shift_left(heads.shape.begin(), heads.shape.end(), 1);
  std::shift_left(heads.strides.begin(), heads.strides.end(), 1);
  --heads.rank;
  return heads;
}

// From a table that broadcasts to [B, H, N, D], to [B, N, H, D].
Tensor by_token(Tensor table) {
  HOPKERN_REQUIRE(table.rank <= 4, "rope must have at most 4 dimensions, got ", shape_of(table));
  while (table.rank < 4) table = unsqueeze(table, 0);
  std::swap(table.shape[1], table.shape[2]);
  std::swap(table.strides[1], table.strides[2]);
  return table;
}

// The residual stream, which is x + pending.
struct Stream {
  Tensor x;
  std::optional<Tensor> pending;
};

// A linear layer's input, with its scale if that is FP8.
struct Input {
  Tensor values;
  std::optional<Tensor> scale;
};

// The block's launches. With no context, it only lays out their tensors.
class Sequence {
 public:
  Sequence(const BlockArgs& args, Workspace& workspace, const Context* context)
      : args_(args), workspace_(workspace), context_(context), stream_{args.x} {}

  void run() {
    const Tensor& x = args_.x;
    const Tensor middle = workspace_.rows(x, x.size(-1), x.dtype);
    if (is_added_later(args_.attention.branch) || is_added_later(args_.mlp.branch)) {
      later_ = workspace_.rows(x, x.size(-1), kBFloat16);
    }
    const int64_t mark = workspace_.mark();
    run_attention(middle);
    workspace_.free_since(mark);
    run_mlp(middle);
    if (stream_.pending) {
      launch(linear_input,
             LinearInputArgs{.x = stream_.x, .branch = stream_.pending, .sum = args_.out});
    }
  }

 private:
  template <class Operator, class... Args>
  void launch(Operator function, const Args&... args) const {
    if (context_ != nullptr) function(*context_, args...);
  }

  // FP8 products are much faster into bf16 than into any finer dtype (docs/linear.md), and their
  // own error is far above its rounding. So they write bf16, and the next launch adds that to a
  // stream of another dtype.
  [[nodiscard]] bool is_added_later(const Branch& branch) const {
    return is_fp8(branch.output) && args_.x.dtype != kBFloat16;
  }

  [[nodiscard]] DType inner_dtype(const Branch& branch) const {
    return is_fp8(branch.inputs.each[0]) && is_fp8(branch.output) ? kBFloat16 : args_.dtype;
  }

  // Norms the stream for a branch's first layers, and makes the copies that `parameters` needs. A
  // pending branch is added into `sum`.
  Input begin(const Branch& branch, const Parameters& parameters, const Tensor& sum, float gain) {
    const Tensor x = stream_.x;
    const bool quantizes = is_fp8(branch.inputs.each[0]);
    Input h{workspace_.rows(x, x.size(-1), quantizes ? kFloat8E4M3 : args_.dtype)};
    if (quantizes) h.scale = workspace_.column(x, kFloat32);
    std::array<Tensor, LinearInputArgs::kMaxStaticScales> static_scales;
    size_t count = 0;
    for (const Layer& layer : branch.inputs.all()) {
      if (layer.input_scale) static_scales[count++] = *layer.input_scale;
    }
    launch(linear_input,
           LinearInputArgs{
               .x = x,
               .branch = stream_.pending,
               .sum = stream_.pending ? std::optional(sum) : std::nullopt,
               .norm = &branch.norm,
               .h = h.values,
               .gain = gain,
               .scales = h.scale,
               .static_scales = {static_scales.data(), count == branch.inputs.count ? count : 0},
               .conversions = parameters.conversions()});
    if (stream_.pending) stream_ = {sum};
    return h;
  }

  // Adds a branch's last layer to the stream, which then is in `sum` or has it pending.
  void end(const Branch& branch, const Projection& output, const std::optional<RowNorm>& norm,
           const Tensor& inner, const Tensor& sum) {
    LinearOptions options{.input_scale = branch.output.input_scale, .channel_scale = branch.scale};
    if (norm && norm->kind == RowNorm::kDyt) {
      squash(inner, *norm);
    } else if (norm) {
      options.norm = {.centered = norm->kind == RowNorm::kLayer,
                      .epsilon = norm->epsilon,
                      .weight = norm->weight,
                      .bias = norm->bias};
    }
    if (is_added_later(branch)) {
      launch(linear, inner, output, later_, options);
      stream_.pending = later_;
    } else {
      options.residual = stream_.x;
      launch(linear, inner, output, sum, options);
      stream_.x = sum;
    }
  }

  // DyT, in place.
  void squash(const Tensor& x, const RowNorm& norm) const {
    if (!norm.alpha || !norm.weight) fail<ValueError>("DyT must have an alpha and a weight");
    launch(dyt, x, *norm.alpha, *norm.weight, x, DytOptions{norm.bias, norm.shift});
  }

  // `heads` becomes the input of the kernel that norms and turns it, unless its norm is done here.
  [[nodiscard]] NormedHeads normed(const Tensor& heads, const std::optional<RowNorm>& norm) const {
    if (norm && norm->kind == RowNorm::kDyt) squash(heads, *norm);
    if (!norm || norm->kind == RowNorm::kDyt) return {.in = heads};
    return {.in = heads,
            .eps = norm->epsilon,
            .weight = norm->weight,
            .bias = norm->bias,
            .centered = norm->kind == RowNorm::kLayer};
  }

  void norm_and_turn(Tensor& q, Tensor& k, const std::optional<RowNorm>& q_norm,
                     const std::optional<RowNorm>& k_norm) {
    QkNormRopeArgs both{.q = normed(q, q_norm), .k = normed(k, k_norm)};
    if (const std::optional<Grid>& grid = args_.grid) {
      both.positions = grid->positions;
      both.base = grid->base;
    }
    if (both.q.eps || both.k.eps || both.positions) {
      q = both.q.out = workspace_.rows(q, q.size(3), q.dtype);
      k = both.k.out = workspace_.rows(k, k.size(3), k.dtype);
      launch(qk_norm_rope, both);
    }
    if (const std::optional<Tables>& tables = args_.tables) {
      const int64_t skipped = tables->skipped, tokens = q.size(1) - skipped;
      HOPKERN_REQUIRE(skipped >= 0 && tokens >= 0, "rope must skip from 0 to ", q.size(1),
                      " tokens, got ", skipped);
      launch(rotate, RotateArgs{narrowed(q, 1, skipped, tokens), narrowed(k, 1, skipped, tokens),
                                by_token(tables->cos), by_token(tables->sin), tables->interleaved});
    }
  }

  void attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out) const {
    const auto rows = [&](const Tensor& heads) {
      return args_.starts ? without_batch(heads) : heads;
    };
    launch(attention, AttentionArgs{.q = rows(q),
                                    .k = rows(k),
                                    .v = rows(v),
                                    .out = rows(out),
                                    .q_rows = {args_.starts},
                                    .k_rows = {args_.starts},
                                    .scale = args_.attention.scale,
                                    .causal = args_.causal,
                                    .mask = args_.mask,
                                    .clear_unused_rows = args_.starts.has_value()});
  }

  void run_attention(const Tensor& middle) {
    const Attention& layer = args_.attention;
    const Branch& branch = layer.branch;
    const DType dtype = inner_dtype(branch);
    Parameters parameters(workspace_, args_.dtype);
    const auto usable = [&](const std::optional<RowNorm>& norm) {
      return norm ? std::optional(parameters.for_input(*norm, dtype)) : std::nullopt;
    };
    Projection inputs = parameters.joined(branch.inputs.all());
    if (layer.biases) inputs.bias = parameters.joined(*layer.biases);
    const Projection output = parameters.rounded(branch.output);
    const auto q_norm = usable(layer.q_norm), k_norm = usable(layer.k_norm);
    const auto inner_norm = usable(branch.inner_norm);

    const Input h = begin(branch, parameters, middle, 1);
    const Tensor qkv = workspace_.rows(args_.x, inputs.weight.size(0), dtype);
    launch(linear, h.values, inputs, qkv, LinearOptions{.input_scale = h.scale});
    Tensor q = heads_of(qkv, layer.heads, 0, 3), k = heads_of(qkv, layer.heads, 1, 3);
    norm_and_turn(q, k, q_norm, k_norm);
    const Tensor mixed = workspace_.rows(args_.x, qkv.size(-1) / 3, dtype);
    attend(q, k, heads_of(qkv, layer.heads, 2, 3), heads_of(mixed, layer.heads, 0, 1));
    end(branch, output, inner_norm, mixed, middle);
  }

  void run_mlp(const Tensor& middle) {
    const auto& [branch, activation, sharpness] = args_.mlp;
    const bool is_pair = branch.inputs.count == 2;
    const bool is_halved = activation == Activation::kSwiglu && !is_pair;
    const int64_t width = channels_of(branch.inputs.each[0]) / (is_halved ? 2 : 1);
    Parameters parameters(workspace_, args_.dtype);
    const Projection up = parameters.rounded(branch.inputs.each[0], sharpness);
    const Projection down = parameters.rounded(branch.output);
    LinearOptions options{.activation = activation};
    if (is_pair) options.value = parameters.rounded(branch.inputs.each[1]);
    if (sharpness != 1) options.channel_scale = parameters.constant(1 / sharpness, width);
    std::optional<RowNorm> inner_norm;
    if (branch.inner_norm) {
      inner_norm = parameters.for_input(*branch.inner_norm, inner_dtype(branch));
    } else {
      options.output_scale = branch.output.input_scale;  // A static one lets the epilogue quantize.
    }

    const Input h = begin(branch, parameters, middle, sharpness);
    options.input_scale = h.scale;
    const Tensor inner =
        workspace_.rows(args_.x, width, options.output_scale ? kFloat8E4M3 : inner_dtype(branch));
    launch(linear, h.values, up, inner, options);
    end(branch, down, inner_norm, inner, args_.out);
  }

  const BlockArgs& args_;
  Workspace& workspace_;
  const Context* context_;
  Stream stream_;
  Tensor later_;  // holds a pending branch
};

// What the layout depends on. The operators check the rest.
void check_branch(const Branch& branch, const BlockArgs& args) {
  const auto check = [&](const Layer& layer) {
    const Tensor& weight = layer.projection.weight;
    check_rank("a weight", weight, 2);
    if (is_fp8(layer)) return;
    if (args.dtype != kBFloat16 && args.dtype != kFloat16) {
      throw Unsupported("the model is not bf16 or fp16");
    }
    if (!args.casts) check_dtype("a weight", weight, {args.dtype});
  };
  check(branch.output);
  for (const Layer& layer : branch.inputs.all()) {
    check(layer);
    const Layer& first = branch.inputs.each[0];
    if (is_fp8(layer) != is_fp8(first) || channels_of(layer) != channels_of(first)) {
      throw Unsupported("layers that read the same input differ in size, or only some are FP8");
    }
  }
}

void check_block(const BlockArgs& args) {
  const Tensor& x = args.x;
  check_rank("x", x, args.starts ? 2 : 3);
  check_branch(args.attention.branch, args);
  check_branch(args.mlp.branch, args);
  check_dtype("x", x, {args.dtype, kFloat32});
  check_like("out", args.out, x);
  const Layers& qkv = args.attention.branch.inputs;
  const size_t ups = args.mlp.branch.inputs.count;
  HOPKERN_REQUIRE((qkv.count == 1 || qkv.count == 3) && (ups == 1 || ups == 2),
                  "attention must have 1 or 3 inputs and the MLP 1 or 2, got ", qkv.count, " and ",
                  ups);
  const int64_t heads = args.attention.heads;
  const int64_t channels = channels_of(qkv.each[0]) * static_cast<int64_t>(qkv.count);
  HOPKERN_REQUIRE(heads > 0 && heads <= channels && channels % (3 * heads) == 0,
                  "num_heads must divide a third of ", channels, " channels, got ", heads);
  HOPKERN_REQUIRE(args.mlp.sharpness == 1 || args.mlp.activation != Activation::kSwiglu,
                  "sharpness must be 1 for swiglu, got ", args.mlp.sharpness);
}

struct Block {
  const BlockArgs& args;
};

template <class Machine>
void run(Machine /*machine*/, const Context& context, const Block& block) {
  const BlockArgs& args = block.args;
  Workspace sizes(args.x.device, nullptr);
  Sequence(args, sizes, nullptr).run();
  const auto run_in = [&](auto&& call) {
    Workspace workspace(args.x.device, call.template scratch<char>(sizes.peak()));
    Sequence(args, workspace, &context).run();
  };
  if constexpr (std::is_base_of_v<gpu::Target, Machine>) {
    run_in(gpu::Call(context, args.x.device));
  } else {
    run_in(cpu::Call(context));
  }
}

}  // namespace

void block(const Context& context, const BlockArgs& args) {
  Context throwing = context;  // so that the first operator to decline ends the sequence
  throwing.declined = nullptr;
  try {
    check_block(args);
    dispatch(throwing, args.x, Block{args});
  } catch (const Unsupported& error) {
    decline(context, error.what());
  }
}

}  // namespace hopkern::vision
