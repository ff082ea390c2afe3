#include <algorithm>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "binding/entry.h"
#include "binding/snapshot.h"
#include "blocks/vision/block.h"
#include "blocks/vision/embedding.h"
#include "core/check.h"

namespace hopkern::binding {
namespace {

// These fill a struct where it lies: the block's arguments take several kilobytes.

void read_norm(const Record& in, RowNorm& norm) {
  const std::string_view kind = in.text("kind");
  HOPKERN_REQUIRE(kind == "layer" || kind == "rms" || kind == "dyt",
                  "a norm must be 'layer', 'rms' or 'dyt', got '", kind, "'");
  norm.kind = kind == "layer" ? RowNorm::kLayer : kind == "rms" ? RowNorm::kRms : RowNorm::kDyt;
  norm.epsilon = static_cast<float>(in.real("eps"));
  if (in.has("weight")) norm.weight = in.tensor("weight");
  if (in.has("bias")) norm.bias = in.tensor("bias");
  if (in.has("alpha")) norm.alpha = in.tensor("alpha");
  if (in.has("shift")) norm.shift = in.tensor("shift");
}

void read_norm(const Record& in, const char* name, std::optional<RowNorm>& norm) {
  if (in.has(name)) read_norm(in.record(name), norm.emplace());
}

void read_layer(const Record& in, vision::Layer& layer) {
  layer.projection.weight = in.tensor("weight");
  if (in.has("bias")) layer.projection.bias = in.tensor("bias");
  if (in.has("scale")) layer.projection.scale = in.tensor("scale");
  if (in.has("input_scale")) layer.input_scale = in.tensor("input_scale");
}

void read_branch(const Record& in, std::initializer_list<const char*> inputs,
                 vision::Branch& branch) {
  read_norm(in.record("norm"), branch.norm);
  for (const char* name : inputs) {
    if (in.has(name)) read_layer(in.record(name), branch.inputs.each[branch.inputs.count++]);
  }
  read_layer(in.record("out"), branch.output);
  if (in.has("layer_scale")) branch.scale = in.tensor("layer_scale");
  read_norm(in, "inner_norm", branch.inner_norm);
}

void read_attention(const Record& in, vision::Attention& attention) {
  read_branch(in, {"q", "k", "v"}, attention.branch);
  if (in.has("heads")) {
    attention.heads = in.integer("heads");
  } else {
    const vision::Layers& inputs = attention.branch.inputs;
    const int64_t width = inputs.each[0].projection.weight.size(0) / (inputs.count == 1 ? 3 : 1);
    const int64_t size = in.integer("head_size");
    HOPKERN_REQUIRE(size > 0 && width % size == 0, "head_size must divide ", width, ", got ", size);
    attention.heads = width / size;
  }
  attention.scale = in.optional_real("scale");
  read_norm(in, "q_norm", attention.q_norm);
  read_norm(in, "k_norm", attention.k_norm);
  if (in.has("biases")) {
    const Record biases = in.record("biases");
    attention.biases = {biases.tensor("q"), biases.tensor("k"), biases.tensor("v")};
  }
}

void read_mlp(const Record& in, vision::Mlp& mlp) {
  read_branch(in, {"up", "value"}, mlp.branch);
  const std::string_view name = in.text("activation");
  if (name == "gelu_tanh") {
    mlp.activation = Activation::kGeluTanh;
  } else if (name == "swiglu") {
    mlp.activation = Activation::kSwiglu;
  } else if (name == "silu" || name == "quick_gelu") {
    mlp.activation = Activation::kSilu;
    mlp.sharpness = name == "silu" ? 1 : 1.702F;
  } else {
    HOPKERN_REQUIRE(name == "gelu", "activation must be one that hopkern knows, got '", name, "'");
  }
}

// That of the products.
DType read_dtype(const Record& in, DType without_autocast) {
  if (!in.has("autocast")) return without_autocast;
  const std::string_view name = in.text("autocast");
  if (name == "float16") return DType::kFloat16;
  return name == "bfloat16" ? DType::kBFloat16 : DType::kFloat32;
}

void read_tokens(const Record& in, vision::Parts& args) {
  if (in.has("mask")) args.mask = in.tensor("mask");
  args.causal = in.flag("causal");
  if (in.has("starts")) args.starts = in.tensor("starts");
  if (in.has("grid")) {
    const Record grid = in.record("grid");
    args.grid = {grid.tensor({"positions", "pos"}), grid.real("base")};
  }
  if (in.has("tables")) {
    const Record tables = in.record("tables");
    args.tables = {tables.tensor("cos"), tables.tensor("sin"), tables.integer("skipped"),
                   tables.flag("interleaved")};
  }
}

void read_parts(const Record& in, vision::Parts& parts) {
  read_attention(in.record("attention"), parts.attention);
  read_mlp(in.record("mlp"), parts.mlp);
  read_tokens(in.record("tokens"), parts);
}

// They refer to `blocks`.
vision::BlockArgs read_blocks(const Record& in, std::vector<vision::Parts>& blocks) {
  const std::vector<Record> following = in.records("following");
  blocks.reserve(1 + following.size());
  read_parts(in, blocks.emplace_back());
  for (const Record& each : following) read_parts(each, blocks.emplace_back());
  const Tensor x = in.tensor("x");
  return {.x = x, .dtype = read_dtype(in, x.dtype), .casts = in.has("autocast"), .blocks = blocks};
}

vision::TokensArgs read_embedding(const Record& in) {
  const Tensor weight = in.tensor("weight");
  return {.images = in.tensor("images"),
          .weight = weight,
          .frame = {.first = in.tensor("first"),
                    .registers = in.optional_tensor("registers"),
                    .positions = in.tensor("positions"),
                    .bias = in.optional_tensor("bias"),
                    .tokens = in.tensor("out")},
          .dtype = read_dtype(in, weight.dtype)};
}

// Whether each tensor in these nested tuples is one of `tensors`.
bool has_only(PyObject* value, const std::vector<Owned>& tensors) {
  if (is_tensor(value)) return std::ranges::count(tensors, value, &Owned::get) > 0;
  for (Py_ssize_t i = 0; PyTuple_Check(value) && i < PyTuple_Size(value); ++i) {
    if (!has_only(PyTuple_GetItem(value, i), tensors)) return false;
  }
  return true;
}

// A call's arguments, which hold while the snapshot does. Its input and its output are not kept.
struct Remembered {
  static constexpr const char* kName = "hopkern.vision_block";

  static Remembered* in(PyObject* capsule) {
    return static_cast<Remembered*>(PyCapsule_GetPointer(capsule, kName));
  }

  Snapshot snapshot;
  std::vector<vision::Parts> blocks{};
  vision::BlockArgs args{};
};

}  // namespace

HOPKERN_OPERATOR(vision_block) {
  std::vector<vision::Parts> blocks;
  vision::BlockArgs args = read_blocks(in, blocks);
  args.out = call.output("out");
  call.run(args.x.device, vision::block, args);
}

// (read, and a Snapshot's three arguments) gives a capsule, or None if the snapshot does not follow
// all that was read. read() gives None, or a block's arguments and those of its embedding or None.
HOPKERN_FUNCTION(remember_vision_block) {
  if (arguments.size() != 4) throw TypeError("remember_vision_block takes four arguments");
  // The reading lies between the snapshot and a check, so no other thread's change is missed.
  auto call = std::make_unique<Remembered>(Snapshot(arguments[1], arguments[2], arguments[3]));
  const Owned read(checked(PyObject_CallNoArgs(arguments[0])));
  auto tensors = call->snapshot.check(arguments[3]);
  if (read.get() == Py_None || !tensors) return Py_NewRef(Py_None);
  const Survey none{};
  PyObject* tokens = checked(PyTuple_GetItem(read.get(), 1));
  const Record in(PyTuple_GetItem(read.get(), 0), none), embedding(tokens, none);
  for (PyObject* replaced : {in.object("x"), embedding.object("images")}) {
    tensors->emplace_back(Py_NewRef(replaced));
  }
  if (!has_only(read.get(), *tensors)) return Py_NewRef(Py_None);
  call->args = read_blocks(in, call->blocks);
  if (tokens != Py_None) call->args.embedding = read_embedding(embedding);
  const auto destroy = [](PyObject* capsule) { delete Remembered::in(capsule); };
  PyObject* capsule = checked(PyCapsule_New(call.get(), Remembered::kName, destroy));
  std::ignore = call.release();
  return capsule;
}

HOPKERN_OPERATOR(repeat_vision_block) {
  const Remembered* known = Remembered::in(in.record("call").object("handle"));
  if (known == nullptr) throw PythonError();
  const auto tensors = known->snapshot.check(in.object("given"));
  if (!tensors) throw ValueError("the modules have changed");
  vision::BlockArgs args = known->args;
  args.x = in.tensor("x");
  args.out = call.output("out");
  if (args.embedding) {
    args.embedding->images = std::exchange(args.x, args.out);
    args.embedding->frame.tokens = args.out;
  }
  call.run(args.x.device, vision::block, args);
}

HOPKERN_OPERATOR(embed_patches) {
  const vision::EmbeddingArgs args{in.tensor("images"), in.tensor("weight"),
                                   in.optional_tensor("bias"), call.output("out")};
  call.run(args.images.device, vision::embed_patches, args);
}

HOPKERN_OPERATOR(embed_tokens) {
  const vision::TokensArgs args = read_embedding(in);
  call.run(args.images.device, vision::embed_tokens, args);
}

}  // namespace hopkern::binding
