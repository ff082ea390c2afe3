#include "blocks/vision/block.h"

#include <algorithm>
#include <string>
#include <type_traits>
#include <utility>

#include "arch/cpu/call.h"
#include "blocks/vision/declining.h"
#include "blocks/vision/parameters.h"
#include "blocks/vision/replay.h"
#include "blocks/vision/workspace.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "hopkern/attention.h"
#include "hopkern/dyt.h"
#include "ops/attention/entries.h"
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

// A linear layer's input, with its scale if that is FP8.
struct Input {
  Tensor values;
  std::optional<Tensor> scale;
};

// Whether the branch's last layer gets its input's scale from a bound, which is known before that
// input is made. DyT's results can be any number of times below theirs.
bool has_bound(const Branch& branch) {
  return is_fp8(branch.inputs.each[0]) && is_fp8(branch.output) && !branch.output.input_scale &&
         !branch.inner_norm && branch.norm.kind != RowNorm::kDyt;
}

// The block's launches. With no context, it only lays out their tensors.
class Sequence {
 public:
  Sequence(const BlockArgs& args, bool is_on_gpu, Workspace& workspace, const Context* context)
      : args_(args), is_on_gpu_(is_on_gpu), workspace_(workspace), context_(context) {}

  void run() {
    const Tensor& x = args_.x;
    const Tensor middle = workspace_.rows(x, x.size(-1), x.dtype);
    // SwiGLU's would be the product of two, under which too many values underflow.
    if (has_bound(args_.mlp.branch) && args_.mlp.activation != Activation::kSwiglu) {
      hidden_scale_ = workspace_.vector(1, kFloat32);
    }
    const int64_t mark = workspace_.mark();
    run_attention(middle);
    workspace_.free_since(mark);
    run_mlp(middle);
  }

 private:
  template <class Operator, class... Args>
  void launch(Operator function, const Args&... args) const {
    if (context_ != nullptr) function(*context_, args...);
  }

  [[nodiscard]] DType inner_dtype() const {
    return args_.dtype == kFloat32 ? kBFloat16 : args_.dtype;
  }

  // Norms x for a branch's first layers, and makes the copies that `parameters` needs.
  Input begin(const Tensor& x, const Branch& branch, const Parameters& parameters, float gain,
              const std::optional<ResultBound>& bound) {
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
               .norm = branch.norm,
               .h = h.values,
               .gain = gain,
               .scales = h.scale,
               .static_scales = {static_scales.data(), count == branch.inputs.count ? count : 0},
               .conversions = parameters.conversions(),
               .bound = bound ? &*bound : nullptr});
    return h;
  }

  // sum = x + the branch's last layer.
  void end(const Tensor& x, const Branch& branch, const Projection& output,
           const std::optional<RowNorm>& norm, const Input& inner, const Tensor& sum) {
    LinearOptions options{
        .input_scale = inner.scale, .channel_scale = branch.scale, .residual = x, .coarse = true};
    if (norm && norm->kind == RowNorm::kDyt) {
      squash(inner.values, *norm);
    } else if (norm) {
      options.norm = {.centered = norm->kind == RowNorm::kLayer,
                      .epsilon = norm->epsilon,
                      .weight = norm->weight,
                      .bias = norm->bias};
    }
    launch(linear, inner.values, output, sum, options);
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

  Input attend(const Tensor& q, const Tensor& k, const Tensor& v,
               const std::optional<Tensor>& scale) {
    // On a CPU, the projection quantizes its input as it packs it.
    const bool quantizes = scale && is_on_gpu_ && !args_.attention.branch.inner_norm;
    const Tensor mixed =
        workspace_.rows(args_.x, q.size(2) * q.size(3), quantizes ? kFloat8E4M3 : q.dtype);
    const auto rows = [&](const Tensor& heads) {
      return args_.starts ? without_batch(heads) : heads;
    };
    const AttentionArgs call{.q = rows(q),
                             .k = rows(k),
                             .v = rows(v),
                             .out = rows(heads_of(mixed, q.size(2), 0, 1)),
                             .q_rows = {args_.starts},
                             .k_rows = {args_.starts},
                             .scale = args_.attention.scale,
                             .causal = args_.causal,
                             .mask = args_.mask,
                             .clear_unused_rows = args_.starts.has_value()};
    quantizes ? launch(attn::attention_to_fp8, call, *scale) : launch(attention, call);
    return {mixed, scale};
  }

  // Attention's result is a mean of values.
  ResultBound bound_on_values() {
    const Attention& layer = args_.attention;
    const Layer& last = layer.branch.inputs.all().back();
    const int64_t width = channels_of(last) / (layer.branch.inputs.count == 1 ? 3 : 1);
    ResultBound bound{.channels = channels_in(last, channels_of(last) - width, width),
                      .scale = workspace_.vector(1, kFloat32)};
    if (layer.biases) bound.channels.bias = layer.biases->back();
    return bound;
  }

  void run_attention(const Tensor& middle) {
    const Attention& layer = args_.attention;
    const Branch& branch = layer.branch;
    Parameters parameters(workspace_, args_.dtype);
    const auto usable = [&](const std::optional<RowNorm>& norm) {
      return norm ? std::optional(parameters.for_input(*norm, inner_dtype())) : std::nullopt;
    };
    Projection inputs = parameters.joined(branch.inputs.all());
    if (layer.biases) inputs.bias = parameters.joined(*layer.biases);
    const Projection output = parameters.rounded(branch.output);
    const auto q_norm = usable(layer.q_norm), k_norm = usable(layer.k_norm);
    const auto inner_norm = usable(branch.inner_norm);
    const auto bound = has_bound(branch) ? std::optional(bound_on_values()) : std::nullopt;
    if (hidden_scale_) parameters.clear(*hidden_scale_);

    const Input h = begin(args_.x, branch, parameters, 1, bound);
    const Tensor qkv = workspace_.rows(args_.x, inputs.weight.size(0), inner_dtype());
    launch(linear, h.values, inputs, qkv, LinearOptions{.input_scale = h.scale, .coarse = true});
    Tensor q = heads_of(qkv, layer.heads, 0, 3), k = heads_of(qkv, layer.heads, 1, 3);
    norm_and_turn(q, k, q_norm, k_norm);
    const Input mixed = attend(q, k, heads_of(qkv, layer.heads, 2, 3),
                               bound ? bound->scale : branch.output.input_scale);
    end(args_.x, branch, output, inner_norm, mixed, middle);
  }

  void run_mlp(const Tensor& middle) {
    const auto& [branch, activation, sharpness] = args_.mlp;
    const bool is_pair = branch.inputs.count == 2;
    const bool is_halved = activation == Activation::kSwiglu && !is_pair;
    const int64_t width = channels_of(branch.inputs.each[0]) / (is_halved ? 2 : 1);
    Parameters parameters(workspace_, args_.dtype);
    const Projection up = parameters.rounded(branch.inputs.each[0], sharpness);
    const Projection down = parameters.rounded(branch.output);
    LinearOptions options{.activation = activation, .coarse = true};
    if (is_pair) options.value = parameters.rounded(branch.inputs.each[1]);
    if (sharpness != 1) options.channel_scale = parameters.constant(1 / sharpness, width);
    const std::optional<Tensor>& scale = hidden_scale_ ? hidden_scale_ : branch.output.input_scale;
    std::optional<RowNorm> inner_norm;
    if (branch.inner_norm) {
      inner_norm = parameters.for_input(*branch.inner_norm, inner_dtype());
    } else {
      options.output_scale = scale;
    }
    std::optional<ResultBound> bound;  // No activation is further from 0 than its argument.
    if (hidden_scale_) bound = {channels_in(branch.inputs.each[0], 0, width), true, *hidden_scale_};

    const Input h = begin(middle, branch, parameters, sharpness, bound);
    options.input_scale = h.scale;
    const Tensor inner =
        workspace_.rows(args_.x, width, options.output_scale ? kFloat8E4M3 : inner_dtype());
    launch(linear, h.values, up, inner, options);
    end(middle, branch, down, inner_norm, {inner, scale}, args_.out);
  }

  const BlockArgs& args_;
  bool is_on_gpu_;
  Workspace& workspace_;
  const Context* context_;
  std::optional<Tensor>
      hidden_scale_;  // The first norm's launch clears it, and the second's raises it.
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
  constexpr bool kIsOnGpu = std::is_base_of_v<gpu::Target, Machine>;
  const auto scratch_bytes = [&args] {
    Workspace sizes(args.x.device, nullptr);
    Sequence(args, kIsOnGpu, sizes, nullptr).run();
    return sizes.peak();
  };
  const auto run_in = [&args](const Context& own, char* scratch) {
    Workspace workspace(args.x.device, scratch);
    Sequence(args, kIsOnGpu, workspace, &own).run();
  };
  if constexpr (kIsOnGpu) {
    run_or_replay(context, args, {scratch_bytes, run_in});
  } else {
    cpu::Call call(context);
    run_in(context, call.scratch<char>(scratch_bytes()));
  }
}

}  // namespace

void block(const Context& context, const BlockArgs& args) {
  run_or_decline(context, [&](const Context& own) {
    check_block(args);
    dispatch(own, args.x, Block{args});
  });
}

}  // namespace hopkern::vision
