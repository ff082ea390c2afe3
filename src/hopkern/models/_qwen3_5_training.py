"""transformers' Qwen3.5: when a decoder layer runs as fused blocks.

That is decided at each call, since PEFT, hooks and `requires_grad` may change after `patch`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils.checkpoint import checkpoint
from transformers.activations import SiLUActivation
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    Qwen3_5Attention,
    Qwen3_5GatedDeltaNet,
    Qwen3_5MLP,
    Qwen3_5RMSNorm,
    Qwen3_5RMSNormGated,
    eager_attention_forward,
)

from hopkern.blocks import layers as blocks
from hopkern.blocks.checkpoint import Attention, Checkpoint
from hopkern.blocks.document_mask import DocumentMask
from hopkern.models._causal_lm import FusedLoss
from hopkern.models._documents import layer_documents
from hopkern.models._fusable import (
    FUSED_DTYPES,
    TRAINED,
    Reader,
    UnfusableError,
    require,
    require_plain,
)
from hopkern.models._replacement import Obstacle, Replacement, can_revert, stock_class
from hopkern.models._transformers import CACHE_NAMES, cache_in
from hopkern.nn._attention import is_intercepted
from hopkern.ops.norm import Norm

SILU = ("silu", "swish")
_ANGLES, _MASK = "position_embeddings", "attention_mask"
_CACHED = Obstacle("the call has a cache: pass use_cache=False")


class CausalLM(FusedLoss):
    replaces = "Qwen3_5ForCausalLM"


class _Plan(NamedTuple):
    mixer: blocks.DeltaNet | Attention
    mlp: blocks.Mlp
    reads: list[Tensor]


class DecoderLayer(Replacement):
    """Without a cache, a layer whose own weights are frozen runs as two or three blocks."""

    replaces = "Qwen3_5DecoderLayer"
    change = "fused LoRA layer"
    needs = ("block_type", "input_layernorm", "post_attention_layernorm", "mlp")

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of transformers' checkpoint, where nothing else would see the call."""
        usual = not torch.compiler.is_compiling() and len(args) == 1
        if usual and _may_be_own_checkpoint(self, kwargs) and (plan := self._plan(*args, kwargs)):
            x, block = args[0], Checkpoint(plan.mixer, plan.mlp)
            return blocks.run(block, x.flatten(0, 1), reads=plan.reads)[0].view(x.shape)
        return super().__call__(*args, **kwargs)

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = not torch.compiler.is_compiling() and not args
        plan = self._plan(hidden_states, kwargs) if usual else None
        if plan is None:
            return super().forward(hidden_states, *args, **kwargs)

        rows, mixer = hidden_states.flatten(0, 1), plan.mixer
        run = partial(blocks.run, reads=plan.reads)
        if isinstance(mixer, Attention):
            *qkv, gate = run(mixer.before, rows)
            (rows,) = run(mixer.after, rows, mixer.attend(*qkv), gate)
        else:
            (rows,) = run(mixer, rows)
        return run(plan.mlp, rows)[0].view(hidden_states.shape)

    def obstacle(self: Any) -> Obstacle | None:
        # A linear layer's weight may be quantized, and a norm's wider than the activations.
        dtypes = (x.dtype for x in self.parameters())
        dtype = next((x for x in dtypes if x in FUSED_DTYPES.get()), torch.float32)
        x, angles = torch.empty(1, 1, 0, dtype=dtype), torch.empty(1, 1, 0, dtype=dtype)
        if self.block_type == "full_attention" and (config := getattr(self.mlp, "config", None)):
            share = config.rope_parameters.get("partial_rotary_factor", 1.0)
            angles = torch.empty(1, 1, int(config.head_dim * share), dtype=dtype)
        try:
            self._read(Reader(x, is_preview=True), x, {_ANGLES: (angles, angles)})
        except UnfusableError as error:
            return error.obstacle
        return None

    def _plan(self: Any, x: Tensor, kwargs: dict[str, Any]) -> _Plan | None:
        if _ANGLES not in kwargs or x.numel() == 0:
            return None
        if cache_in(kwargs) is not None:
            if self.training and torch.is_grad_enabled():
                self.fall_back(_CACHED)
            return None
        try:
            return self._read(Reader(x), x, kwargs)  # type: ignore[no-any-return]
        except UnfusableError as error:
            if torch.is_grad_enabled() or error.obstacle.cause != TRAINED:
                self.fall_back(error.obstacle)
            return None

    def _read(self: Any, reader: Reader, x: Tensor, kwargs: dict[str, Any]) -> _Plan:
        # The MLP goes first, so that both kinds of layer name the same cause.
        parts = self._modules
        mlp = _mlp(reader, parts["mlp"], parts["post_attention_layernorm"])
        norm = _norm(reader, parts["input_layernorm"])
        if self.block_type == "full_attention":
            return _Plan(_attention(reader, parts["self_attn"], norm, x, kwargs), mlp, reader.reads)
        return _Plan(_delta_net(reader, parts["linear_attn"], norm, x, kwargs), mlp, reader.reads)


def _may_be_own_checkpoint(layer: Any, kwargs: dict[str, Any]) -> bool:
    """Whether transformers would wrap this call in PyTorch's checkpoint, which would do no more."""
    if not (layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
        return False
    wrap = getattr(layer, "_gradient_checkpointing_func", None)
    if type(wrap) is not partial or wrap.func is not checkpoint or kwargs.get("use_cache"):
        return False
    if wrap.keywords != {"use_reentrant": False} or layer._compiled_call_impl is not None:
        return False
    if layer.block_type == "full_attention":
        # Dropout would need the generator's state, and a mask that trains its own gradient.
        trains = any(_is_differentiated(each) for each in kwargs.values())
        if trains or getattr(layer.self_attn, "attention_dropout", None):
            return False
    return can_revert(layer) and not is_intercepted(layer)


def _is_differentiated(x: object) -> bool:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return False
    return x.requires_grad or unpack_dual(x).tangent is not None


def _norm(reader: Reader, module: Any) -> Norm:
    require_plain(module, Qwen3_5RMSNorm)
    return Norm(reader.parameter(module, "weight"), 1.0, module.eps)


def _mlp(reader: Reader, module: Any, norm: nn.Module) -> blocks.Mlp:
    require_plain(module, Qwen3_5MLP)
    inputs = reader.projection(module, ("gate_proj", "up_proj"))
    activation = module.act_fn
    require(isinstance(activation, nn.Module), "has a function for its activation", module)
    require_plain(activation, nn.SiLU if type(activation) is nn.SiLU else SiLUActivation)
    entry = blocks.Entry(_norm(reader, norm), inputs)
    return blocks.Mlp(entry, reader.projection(module, ("down_proj",)))


def _delta_net(
    reader: Reader, module: Any, norm: Norm, x: Tensor, kwargs: dict[str, Any]
) -> blocks.DeltaNet:
    kind = type(module) if stock_class(module) is Qwen3_5GatedDeltaNet else None
    require_plain(module, kind)
    conv, gated_norm = module.conv1d, module.norm
    require_plain(conv, nn.Conv1d)
    require(conv.bias is None and conv.kernel_size == (4,), "has a bias, or is not 4 wide", conv)
    require_plain(gated_norm, Qwen3_5RMSNormGated)
    is_silu = module.activation in SILU and gated_norm.activation in SILU
    require(is_silu, "has another activation than SiLU", module)
    is_aligned = module.head_k_dim % 8 == 0 and module.head_v_dim % 8 == 0
    require(is_aligned, "has a head size that is no multiple of 8", module)
    inputs = reader.projection(module, ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"))
    offsets, places = layer_documents(x, kwargs)
    require(offsets is not None or kwargs.get("seq_idx") is None, "seq_idx comes with no offsets")
    if (mask := kwargs.get(_MASK)) is not None:
        require(not _is_differentiated(mask), "attention_mask needs a derivative")
        mask = mask.expand(x.shape[:2]).reshape(-1, 1)
        reader.reads.append(mask)
    return blocks.DeltaNet(
        entry=blocks.Entry(norm, inputs, mask),
        conv_weight=reader.parameter(conv, "weight").squeeze(1),
        a_log=reader.parameter(module, "A_log"),
        dt_bias=reader.parameter(module, "dt_bias"),
        norm=Norm(reader.parameter(gated_norm, "weight"), 0.0, gated_norm.variance_epsilon),
        exit=reader.projection(module, ("out_proj",)),
        key_size=module.head_k_dim,
        length=x.shape[1],
        offsets=offsets,
        positions=places,
    )


def _attention(
    reader: Reader, module: Any, norm: Norm, x: Tensor, kwargs: dict[str, Any]
) -> Attention:
    require_plain(module, Qwen3_5Attention)
    require(module.config._attn_implementation not in ("eager", None), 'is "eager"', module)
    angles = kwargs[_ANGLES]
    pairs = angles[0].shape[-1] // 2  # The second half repeats the first.
    require(module.head_dim % 8 == 0, "has a head size that is no multiple of 8", module)
    require(pairs % 8 == 0, "has a rotary part that is no multiple of 16", module)
    for each in angles:
        is_constant = each.dtype == x.dtype and not _is_differentiated(each)
        require(is_constant, "RoPE's angles need a derivative, or have another dtype")
    reader.reads += angles
    cos, sin = (each[..., :pairs].expand(*x.shape[:2], pairs).flatten(0, 1) for each in angles)
    entry = blocks.Entry(norm, reader.projection(module, ("q_proj", "k_proj", "v_proj")))
    norms = _norm(reader, module.q_norm), _norm(reader, module.k_norm)
    before = blocks.BeforeAttention(entry, *norms, (cos, sin))
    after = blocks.AfterAttention(reader.projection(module, ("o_proj",)))
    return Attention(before, partial(_attend, module, x.shape, kwargs), after)


def _attend(module: Any, shape: torch.Size, kwargs: dict[str, Any], *qkv: Tensor) -> Tensor:
    """From and to `[rows, heads, size]`. `shape` is the hidden states'."""
    q, k, v = (each.unflatten(0, shape[:2]) for each in qkv)
    mask, dropout = kwargs.get(_MASK), module.attention_dropout if module.training else 0.0
    if isinstance(mask, DocumentMask):  # Through SDPA, the keys' heads would be repeated first.
        return mask.attend(q, k, v, scale=module.scaling, dropout=dropout).reshape(qkv[0].shape)
    name = module.config._attn_implementation
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
    rest = {key: x for key, x in kwargs.items() if key not in (_ANGLES, _MASK, *CACHE_NAMES)}
    heads = (each.transpose(1, 2) for each in (q, k, v))
    out: Tensor = attend(module, *heads, mask, dropout=dropout, scaling=module.scaling, **rest)[0]
    return out.reshape(qkv[0].shape)
