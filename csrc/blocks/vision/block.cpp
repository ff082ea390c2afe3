#include "blocks/vision/block.h"

#include <algorithm>
#include <string>
#include <type_traits>
#include <utility>

#include "arch/cpu/call.h"
#include "blocks/vision/declining.h"
#include "blocks/vision/parameters.h"
#include "blocks/vision/replay.h"
#include "blocks/vision/scratch.h"
#include "core/check.h"
#include "core/dispatch.h"
#include "hopkern/attention.h"
#include "hopkern/dyt.h"
#include "hopkern/invariance.h"
#include "ops/attention/entries.h"
#include "ops/linear/entries.h"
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

// Whether the kernel before the branch's last layer should write FP8, and has no static scale.
bool needs_scale(const Branch& branch) {
  return is_fp8(branch.inputs.each[0]) && is_fp8(branch.output) && !branch.output.input_scale &&
         !branch.inner_norm;
}

// A bound's scale, without its other terms.
std::optional<Tensor> scale_of(const std::optional<ResultBound>& bound, const Layer& layer) {
  return bound ? narrowed(bound->scale, 0, 0, 1) : layer.input_scale;
}

// Null for a bound of another kind.
const ResultBound* if_by_rows(const std::optional<ResultBound>& bound) {
  return bound && bound->kind == ResultBound::kByRows ? &*bound : nullptr;
}

// One block's launches. With no context, it only lays out their tensors.
class Sequence {
 public:
  Sequence(const BlockArgs& args, const Parts& block, Backend backend, Scratch& scratch,
           const Context* context)
      : args_(args),
        block_(block),
        backend_(backend),
        scratch_(scratch),
        workspace_(scratch.rows),
        context_(context) {}

  // x may be `out`. `terms` is this block's alone, and has room for a bound's.
  void run(const Tensor& x, const Tensor& terms, bool follows_product) {
    const Tensor middle = workspace_.rows(x, x.size(-1), x.dtype);
    const Layer& up = block_.mlp.branch.inputs.each[0];
    // No activation is further from 0 than its argument. SwiGLU's bound would be the product of
    // two, under which too many values underflow.
    if (block_.mlp.activation != Activation::kSwiglu) {
      hidden_bound_ =
          bound_on(block_.mlp.branch, up, 0, channels_of(up), ResultBound::kTight, terms);
    }
    const int64_t mark = workspace_.mark();
    follows_product_ = follows_product;
    run_attention(x, middle);
    workspace_.free_since(mark);
    follows_product_ = true;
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

  // On `count` of a first layer's channels, if the branch takes a scale from one.
  std::optional<ResultBound> bound_on(const Branch& branch, const Layer& layer, int64_t first,
                                      int64_t count, ResultBound::Kind kind,
                                      const Tensor& terms) const {
    if (!needs_scale(branch)) return std::nullopt;
    if (branch.norm.kind != RowNorm::kDyt) {
      return ResultBound{channels_in(layer, first, count), kind, narrowed(terms, 0, 0, 1)};
    }
    // This one follows the largest row, and so depends on the whole batch.
    if (backend_ == Backend::kCpu || is_batch_invariant()) return std::nullopt;
    return ResultBound{channels_in(layer, first, count), ResultBound::kByRows, terms};
  }

  // With no rows, this takes one thread block.
  void find_terms(const Tensor& x, const RowNorm& norm, const ResultBound& bound) {
    const Tensor none = narrowed(x, 0, 0, 0);
    launch(linear_input, LinearInputArgs{.x = none,
                                         .norm = norm,
                                         .h = workspace_.rows(none, x.size(-1), inner_dtype()),
                                         .bound = &bound});
  }

  // Norms x for a branch's first layers, and makes the copies that `parameters` needs. `bound` is
  // on their result, and `later` on the next branch's.
  Input begin(const Tensor& x, const Branch& branch, const Parameters& parameters, float gain,
              const std::optional<ResultBound>& bound, const ResultBound* later = nullptr) {
    const bool quantizes = is_fp8(branch.inputs.each[0]);
    Input h{workspace_.rows(x, x.size(-1), quantizes ? kFloat8E4M3 : args_.dtype)};
    if (quantizes) h.scale = workspace_.column(x, kFloat32);
    std::array<Tensor, LinearInputArgs::kMaxStaticScales> static_scales;
    const ResultBound* raised = if_by_rows(bound);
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
               .bound = bound && raised == nullptr ? &*bound : later,
               .raised = raised != nullptr ? std::optional(raised->scale) : std::nullopt,
               // Hopper's products let the next launch start only once all before them have ended.
               .is_settled = follows_product_ && backend_ == Backend::kHopper});
    return h;
  }

  // A branch's first product. The launch before it may have made its weight.
  void project(const Branch& branch, const Input& h, const Projection& layer, const Tensor& out,
               LinearOptions options) const {
    const auto is_own = [&](const Projection& used, size_t i) {
      return used.weight.data == branch.inputs.each[i].projection.weight.data;
    };
    const bool is_settled =
        follows_product_ && is_own(layer, 0) && (!options.value || is_own(*options.value, 1));
    options.input_scale = h.scale;
    launch(gemm::linear_in_chain, h.values, layer, out, options,
           is_settled ? gemm::Chain::kSettled : gemm::Chain::kChained);
  }

  // x's scale is the static one, if any.
  Input normed_to_fp8(const Input& x, const RowNorm& norm) {
    const Input h{workspace_.rows(x.values, x.values.size(-1), kFloat8E4M3),
                  workspace_.column(x.values, kFloat32)};
    LinearInputArgs call{.x = x.values, .norm = norm, .h = h.values, .scales = h.scale};
    if (x.scale) call.static_scales = {&*x.scale, 1};
    launch(linear_input, call);
    return h;
  }

  // sum = x + the branch's last layer.
  void end(const Tensor& x, const Branch& branch, const Projection& output,
           std::optional<RowNorm> norm, Input inner, const Tensor& sum) {
    const int64_t width = inner.values.size(-1);
    if (norm && is_fp8(branch.output) && backend_ != Backend::kCpu && width % 8 == 0 &&
        width <= LinearInputArgs::kMaxGpuDepth) {
      inner = normed_to_fp8(inner, *norm);
      norm.reset();
    }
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
    launch(gemm::linear_in_chain, inner.values, output, sum, options, gemm::Chain::kSettled);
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
    if (const std::optional<Grid>& grid = block_.grid) {
      both.positions = grid->positions;
      both.base = grid->base;
    }
    if (both.q.eps || both.k.eps || both.positions) {
      q = both.q.out = workspace_.rows(q, q.size(3), q.dtype);
      k = both.k.out = workspace_.rows(k, k.size(3), k.dtype);
      launch(qk_norm_rope, both);
    }
    if (const std::optional<Tables>& tables = block_.tables) {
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
    const bool quantizes =
        scale && backend_ != Backend::kCpu && !block_.attention.branch.inner_norm;
    const Tensor mixed =
        workspace_.rows(args_.x, q.size(2) * q.size(3), quantizes ? kFloat8E4M3 : q.dtype);
    const auto rows = [&](const Tensor& heads) {
      return block_.starts ? without_batch(heads) : heads;
    };
    const AttentionArgs call{.q = rows(q),
                             .k = rows(k),
                             .v = rows(v),
                             .out = rows(heads_of(mixed, q.size(2), 0, 1)),
                             .q_rows = {block_.starts},
                             .k_rows = {block_.starts},
                             .scale = block_.attention.scale,
                             .causal = block_.causal,
                             .mask = block_.mask,
                             .clear_unused_rows = block_.starts.has_value()};
    quantizes ? launch(attn::attention_to_fp8, call, *scale) : launch(attention, call);
    return {mixed, scale};
  }

  // Attention's result is a mean of values.
  std::optional<ResultBound> bound_on_values() {
    const Attention& layer = block_.attention;
    const Layer& last = layer.branch.inputs.all().back();
    const int64_t width = channels_of(last) / (layer.branch.inputs.count == 1 ? 3 : 1);
    auto bound = bound_on(layer.branch, last, channels_of(last) - width, width, ResultBound::kLoose,
                          scratch_.attention.vector(ResultBound::kTerms, kFloat32));
    if (bound && layer.biases) bound->channels.bias = layer.biases->back();
    return bound;
  }

  void run_attention(const Tensor& x, const Tensor& middle) {
    const Attention& layer = block_.attention;
    const Branch& branch = layer.branch;
    Parameters parameters(scratch_.attention, args_.dtype);
    const auto usable = [&](const std::optional<RowNorm>& norm) {
      return norm ? std::optional(parameters.for_input(*norm, inner_dtype())) : std::nullopt;
    };
    Projection inputs = parameters.joined(branch.inputs.all());
    if (layer.biases) inputs.bias = parameters.joined(*layer.biases);
    const Projection output = parameters.rounded(branch.output);
    const auto q_norm = usable(layer.q_norm), k_norm = usable(layer.k_norm);
    const auto inner_norm = usable(branch.inner_norm);
    const std::optional<ResultBound> bound = bound_on_values();
    const ResultBound* later = if_by_rows(hidden_bound_);
    if (hidden_bound_ && later == nullptr) parameters.clear(hidden_bound_->scale);

    // A launch finds one bound.
    if (const ResultBound* first = if_by_rows(bound); first != nullptr) {
      find_terms(x, branch.norm, *first);
    } else if (bound && later != nullptr) {
      find_terms(x, branch.norm, *std::exchange(later, nullptr));
    }
    const Input h = begin(x, branch, parameters, 1, bound, later);
    const Tensor qkv = workspace_.rows(args_.x, inputs.weight.size(0), inner_dtype());
    project(branch, h, inputs, qkv, {.coarse = true});
    Tensor q = heads_of(qkv, layer.heads, 0, 3), k = heads_of(qkv, layer.heads, 1, 3);
    norm_and_turn(q, k, q_norm, k_norm);
    const Input mixed =
        attend(q, k, heads_of(qkv, layer.heads, 2, 3), scale_of(bound, branch.output));
    end(x, branch, output, inner_norm, mixed, middle);
  }

  void run_mlp(const Tensor& middle) {
    const auto& [branch, activation, sharpness] = block_.mlp;
    const bool is_pair = branch.inputs.count == 2;
    const bool is_halved = activation == Activation::kSwiglu && !is_pair;
    const int64_t width = channels_of(branch.inputs.each[0]) / (is_halved ? 2 : 1);
    Parameters parameters(scratch_.mlp, args_.dtype);
    const Projection up = parameters.rounded(branch.inputs.each[0], sharpness);
    const Projection down = parameters.rounded(branch.output);
    LinearOptions options{.activation = activation, .coarse = true};
    if (is_pair) options.value = parameters.rounded(branch.inputs.each[1]);
    if (sharpness != 1) options.channel_scale = parameters.constant(1 / sharpness, width);
    const std::optional<Tensor> scale = scale_of(hidden_bound_, branch.output);
    std::optional<RowNorm> inner_norm;
    if (branch.inner_norm) {
      inner_norm = parameters.for_input(*branch.inner_norm, inner_dtype());
    } else {
      options.output_scale = scale;
    }

    const Input h = begin(middle, branch, parameters, sharpness, hidden_bound_);
    options.input_scale = h.scale;
    // Half a tile of that kernel must lie in one block of the weight's scales.
    if (activation == Activation::kSwiglu && needs_scale(branch) && backend_ == Backend::kHopper &&
        width > 0 && !(is_halved && width % 64 != 0 && has_block_scales(branch.inputs.each[0]))) {
      const auto [inner, scales] = workspace_.rows_with_scales(args_.x, width);
      launch(gemm::swiglu_to_fp8, h.values, up, inner, options);
      return end(middle, branch, down, inner_norm, {inner, scales}, args_.out);
    }
    const Tensor inner =
        workspace_.rows(args_.x, width, options.output_scale ? kFloat8E4M3 : inner_dtype());
    project(branch, h, up, inner, options);
    end(middle, branch, down, inner_norm, {inner, scale}, args_.out);
  }

  const BlockArgs& args_;
  const Parts& block_;
  Backend backend_;
  Scratch& scratch_;
  Workspace& workspace_;  // its rows
  const Context* context_;
  bool follows_product_ = false;  // whether the last launch before this branch was one
  // The first norm's launch clears its scale, and the second's raises it.
  std::optional<ResultBound> hidden_bound_;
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

void check_block(const Parts& block, const BlockArgs& args) {
  const Attention& attention = block.attention;
  const Mlp& mlp = block.mlp;
  check_rank("x", args.x, block.starts ? 2 : 3);
  check_branch(attention.branch, args);
  check_branch(mlp.branch, args);
  const Layers& qkv = attention.branch.inputs;
  const size_t ups = mlp.branch.inputs.count;
  HOPKERN_REQUIRE((qkv.count == 1 || qkv.count == 3) && (ups == 1 || ups == 2),
                  "attention must have 1 or 3 inputs and the MLP 1 or 2, got ", qkv.count, " and ",
                  ups);
  const int64_t heads = attention.heads;
  const int64_t channels = channels_of(qkv.each[0]) * static_cast<int64_t>(qkv.count);
  HOPKERN_REQUIRE(heads > 0 && heads <= channels && channels % (3 * heads) == 0,
                  "num_heads must divide a third of ", channels, " channels, got ", heads);
  HOPKERN_REQUIRE(mlp.sharpness == 1 || mlp.activation != Activation::kSwiglu,
                  "sharpness must be 1 for swiglu, got ", mlp.sharpness);
}

struct Block {
  const BlockArgs& args;
};

template <class Machine>
void run(Machine /*machine*/, const Context& context, const Block& block) {
  const BlockArgs& args = block.args;
  constexpr bool kIsOnGpu = std::is_base_of_v<gpu::Target, Machine>;
  constexpr Backend kBackend = std::is_same_v<Machine, sm90::Target> ? Backend::kHopper
                               : kIsOnGpu                            ? Backend::kAmpere
                                                                     : Backend::kCpu;
  const auto run_all = [&args](const Context* own, Scratch scratch) {
    if (args.embedding) embed_tokens_in(scratch.rows, own, *args.embedding);
    scratch.free_all();
    const Tensor* x = &args.x;
    for (size_t i = 0; i < args.blocks.size(); ++i) {
      Sequence(args, args.blocks[i], kBackend, scratch, own)
          .run(*std::exchange(x, &args.out), scratch.terms(i), i > 0 || args.embedding);
      scratch.free_all();
    }
    return scratch.sizes();
  };
  std::optional<Scratch::Sizes> known;  // A replay needs none.
  const auto sizes = [&] {
    return known ? *known : known.emplace(run_all(nullptr, Scratch(args.x.device)));
  };
  const auto scratch_bytes = [&] { return sizes().total(); };
  const auto run_in = [&](const Context& own, char* memory) {
    run_all(&own, Scratch(args.x.device, memory, sizes()));
  };
  if constexpr (kIsOnGpu) {
    run_or_replay(context, args, {scratch_bytes, run_in});
  } else {
    if (args.embedding) throw Unsupported("a CPU has no kernel that cuts patches");
    cpu::Call call(context);
    run_in(context, call.scratch<char>(scratch_bytes()));
  }
}

}  // namespace

void block(const Context& context, const BlockArgs& args) {
  run_or_decline(context, [&](const Context& own) {
    for (const Parts& each : args.blocks) check_block(each, args);
    if (args.embedding) check_tokens(*args.embedding);
    check_dtype("x", args.x, {args.dtype, kFloat32});
    check_like("out", args.out, args.x);
    dispatch(own, args.x, Block{args});
  });
}

}  // namespace hopkern::vision
