"""transformers' Qwen3.5: when a decoder layer runs as fused blocks, and the fused loss.

Both are decided at each call, since PEFT, hooks and `requires_grad` may change after `patch`.
"""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast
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
from hopkern.blocks.linear_cross_entropy import linear_cross_entropy
from hopkern.models._fusable import (
    UnfusableError,
    is_plain,
    is_sharded_linear,
    keeps_dtype,
    linear_weight,
    parameter,
    projection,
    require,
    within_hooks,
)
from hopkern.models._packing import OFFSETS, POSITIONS
from hopkern.models._replacement import Replacement, stock_class
from hopkern.nn._attention import is_intercepted
from hopkern.reference.decoder import Norm

SILU = ("silu", "swish")
_ANGLES = "position_embeddings"


class DecoderLayer(Replacement):
    """Without a cache, a layer whose own weights are frozen runs as two or three blocks."""

    replaces = "Qwen3_5DecoderLayer"
    change = "fused LoRA layer"
    needs = ("block_type", "input_layernorm", "post_attention_layernorm", "mlp")
    knows = ("linear_attn", "self_attn")
    inlines: ClassVar[dict[type, tuple[str, ...]]] = {
        Qwen3_5RMSNorm: ("weight", "eps"),
        Qwen3_5RMSNormGated: ("weight", "variance_epsilon", "activation"),
        Qwen3_5MLP: ("gate_proj", "up_proj", "down_proj", "act_fn", "config"),
        Qwen3_5Attention: (
            *("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"),
            *("head_dim", "scaling", "attention_dropout", "layer_idx", "config"),
        ),
    }

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of transformers' checkpoint, where nothing else would see the call."""
        usual = not torch.compiler.is_compiling() and len(args) == 1 and _ANGLES in kwargs
        if usual and has_default_checkpoint(self) and _is_unobserved(self):
            out = self._run_as_checkpoint(*args, **kwargs)
            if out is not None:
                return out
        return super().__call__(*args, **kwargs)

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        x, mask, plan = hidden_states, attention_mask, None
        if past_key_values is None and not torch.compiler.is_compiling():
            plan = self._plan(x, position_embeddings, mask, kwargs)
        if plan is None:
            arguments = (position_embeddings, mask, position_ids, past_key_values)
            return super().forward(x, *arguments, **kwargs)

        rows = x.flatten(0, 1)
        if self.block_type == "full_attention":
            *qkv, gate = blocks.run(plan[0], rows)
            out = _attend(self.self_attn, x.shape, mask, position_ids, kwargs, *qkv)
            (rows,) = blocks.run(plan[1], rows, out, gate)
        else:
            (rows,) = blocks.run(plan[0], rows)
        return blocks.run(plan[-1], rows)[0].view(x.shape)

    def _run_as_checkpoint(
        self: Any,
        x: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Tensor | None:
        if past_key_values is not None or kwargs.get("use_cache"):
            return None
        plan = self._plan(x, position_embeddings, attention_mask, kwargs)
        if plan is None:
            return None
        mixer = plan[0]
        if self.block_type == "full_attention":
            # Dropout would need the generator's state, and a mask that trains its own gradient.
            if self.self_attn.attention_dropout or getattr(attention_mask, "requires_grad", False):
                return None
            attend = partial(_attend, self.self_attn, x.shape, attention_mask, position_ids, kwargs)
            mixer = Attention(plan[0], attend, plan[1])
        return blocks.run(Checkpoint(mixer, plan[-1]), x.flatten(0, 1))[0].view(x.shape)

    def _plan(
        self: Any, x: Tensor, angles: tuple[Tensor, Tensor], mask: Any, kwargs: dict[str, Any]
    ) -> list[blocks.Block] | None:
        try:
            require(keeps_dtype(x) and x.numel() > 0)
            norm = _norm(self.input_layernorm, x)
            mlp = _mlp(self.mlp, _norm(self.post_attention_layernorm, x), x)
            if self.block_type == "full_attention":
                return [*_attention(self.self_attn, norm, x, angles), mlp]
            return [_delta_net(self.linear_attn, norm, x, mask, kwargs), mlp]
        except UnfusableError:
            return None


def has_default_checkpoint(layer: Any) -> bool:
    """Whether transformers would wrap this call in PyTorch's checkpoint, with no option set."""
    if not (layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
        return False
    wrap = getattr(layer, "_gradient_checkpointing_func", None)
    if type(wrap) is not partial:
        return False
    return wrap.func is checkpoint and wrap.keywords == {"use_reentrant": False}


def _is_unobserved(layer: nn.Module) -> bool:
    runs_ours = type(layer).forward is DecoderLayer.forward and layer._compiled_call_impl is None
    return runs_ours and not is_intercepted(layer)


def _norm(module: Any, x: Tensor) -> Norm:
    require(is_plain(module, Qwen3_5RMSNorm))
    return Norm(parameter(module, "weight", x), 1.0, module.eps)


def _mlp(module: Any, norm: Norm, x: Tensor) -> blocks.Mlp:
    require(is_plain(module, Qwen3_5MLP) and module.config.hidden_act in SILU)
    entry = blocks.Entry(norm, projection(module, ("gate_proj", "up_proj"), x))
    return blocks.Mlp(entry, projection(module, ("down_proj",), x))


def _delta_net(
    module: Any, norm: Norm, x: Tensor, mask: Tensor | None, kwargs: dict[str, Any]
) -> blocks.DeltaNet:
    require(stock_class(module) is Qwen3_5GatedDeltaNet and is_plain(module, type(module)))
    conv, gated_norm = module.conv1d, module.norm
    require(is_plain(conv, nn.Conv1d) and conv.bias is None and conv.kernel_size == (4,))
    require(is_plain(gated_norm, Qwen3_5RMSNormGated) and module.activation in SILU)
    require(gated_norm.activation in SILU)
    require(module.head_k_dim % 8 == 0 and module.head_v_dim % 8 == 0)
    inputs = projection(module, ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"), x)
    mask = None if mask is None else mask.expand(x.shape[:2]).reshape(-1, 1)
    return blocks.DeltaNet(
        entry=blocks.Entry(norm, inputs, mask),
        conv_weight=parameter(conv, "weight", x).squeeze(1),
        a_log=parameter(module, "A_log", x),
        dt_bias=parameter(module, "dt_bias", x),
        norm=Norm(parameter(gated_norm, "weight", x), 0.0, gated_norm.variance_epsilon),
        exit=projection(module, ("out_proj",), x),
        key_size=module.head_k_dim,
        length=x.shape[1],
        offsets=kwargs.get(OFFSETS),
        positions=kwargs.get(POSITIONS),
    )


def _attention(
    module: Any, norm: Norm, x: Tensor, angles: tuple[Tensor, Tensor]
) -> tuple[blocks.BeforeAttention, blocks.AfterAttention]:
    require(is_plain(module, Qwen3_5Attention))
    require(module.config._attn_implementation not in ("eager", None))
    pairs = angles[0].shape[-1] // 2  # The second half repeats the first.
    require(module.head_dim % 8 == 0 and pairs % 8 == 0)
    require(all(each.dtype == x.dtype and not each.requires_grad for each in angles))
    cos, sin = (each[..., :pairs].expand(*x.shape[:2], pairs).flatten(0, 1) for each in angles)
    entry = blocks.Entry(norm, projection(module, ("q_proj", "k_proj", "v_proj"), x))
    norms = _norm(module.q_norm, x), _norm(module.k_norm, x)
    before = blocks.BeforeAttention(entry, *norms, (cos, sin))
    return before, blocks.AfterAttention(projection(module, ("o_proj",), x))


def _attend(
    module: Any,
    shape: torch.Size,
    mask: Tensor | None,
    position_ids: Tensor | None,
    kwargs: dict[str, Any],
    *qkv: Tensor,
) -> Tensor:
    """From and to `[rows, heads, size]`. `shape` is the hidden states'."""
    heads = [each.unflatten(0, shape[:2]).transpose(1, 2) for each in qkv]
    name = module.config._attn_implementation
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
    dropout = module.attention_dropout if module.training else 0.0
    options = {"dropout": dropout, "scaling": module.scaling, "position_ids": position_ids}
    out: Tensor = attend(module, *heads, mask, **options, **kwargs)[0]
    return out.reshape(qkv[0].shape)


class CausalLM(Replacement):
    """In training, gives the loss without the logits, unless `return_logits` asks for them."""

    replaces = "Qwen3_5ForCausalLM"
    change = "fused loss"
    needs = ("model", "lm_head", "config", "loss_function")
    knows = ("vocab_size",)

    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "past_key_values": past_key_values,
            "inputs_embeds": inputs_embeds,
        }
        wants_logits = kwargs.pop("return_logits", False) or torch.is_tensor(logits_to_keep)
        trains = self.training and labels is not None and torch.is_grad_enabled()
        if trains and use_cache is None and past_key_values is None:
            use_cache = False  # A cache that nobody asked for would keep the layers unfused.
        fuses = trains and not wants_logits and logits_to_keep == 0 and self._may_fuse(kwargs)
        if not fuses or labels is None:
            options = {"labels": labels, "use_cache": use_cache, "logits_to_keep": logits_to_keep}
            return super().forward(**inputs, **options, **kwargs)

        kwargs.pop("return_dict", None)
        outputs = self.model(**inputs, use_cache=use_cache, **kwargs)
        head, hidden, logits = self.lm_head, outputs.last_hidden_state, None
        if type(head) is nn.Linear:
            loss = _loss(hidden, head.weight, labels, **kwargs)
        elif keeps_dtype(hidden):  # A sharded weight's own dtype need not be the gathered one.
            loss = within_hooks(head, lambda x: _loss(x, head.weight, labels, **kwargs), hidden)
        else:
            logits = head(hidden)
            loss = ForCausalLMLoss(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,  # type: ignore[arg-type]
            logits=logits,
            past_key_values=outputs.past_key_values,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )

    def _may_fuse(self: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the fused loss can stand in for the last layer and the loss."""
        if torch.compiler.is_compiling() or self.loss_function is not ForCausalLMLoss:
            return False
        head, as_dict = self.lm_head, kwargs.get("return_dict")
        try:
            # In a tuple, missing logits would move what follows them.
            require(self.config.return_dict if as_dict is None else as_dict)
            if is_sharded_linear(head):
                return head.bias is None
            require(type(head) is nn.Linear)
            return keeps_dtype(linear_weight(head, head.weight, may_train=True))
        except UnfusableError:
            return False


def _loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, from the hidden states."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    targets = shift_labels.flatten().to(weight.device)
    total = linear_cross_entropy(hidden.flatten(0, 1).to(weight), weight, targets, ignore_index)
    if num_items_in_batch is not None:
        count = num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)
    # With nothing to predict the loss is NaN, as in PyTorch, and the gradients are zero.
    count = (targets != ignore_index).sum()
    return torch.where(count > 0, total / count.clamp_min(1), torch.nan)
