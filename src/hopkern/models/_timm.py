"""timm: the blocks of its ViT and EVA, and their attention layers, which other models use too."""

from collections.abc import Sequence
from typing import Any, ClassVar

import timm
import torch
from timm.layers import activations
from timm.models import eva, vision_transformer
from torch import Tensor, nn

from hopkern.blocks import vision
from hopkern.models import _vision
from hopkern.models._family import Family
from hopkern.models._fusable import require
from hopkern.models._packed_attention import (
    UNKNOWN_ARGUMENT,
    PackedAttention,
    read_attention,
    require_known_parts,
)
from hopkern.models._replacement import forward_owner, stock_class
from hopkern.models._vision import MlpForm, bool_mask, read_layer_scale, read_mlp, require_idle
from hopkern.nn._attention import project
from hopkern.ops.attention.like_pytorch import attend

layers: Any = timm.layers  # It does not mark what it exports.
_DROPS = ("drop1", "drop2")
_vision.NORMS.update({layers.LayerNorm: "layer", layers.RmsNorm: "rms"})
_vision.ACTIVATIONS.update(
    {
        activations.GELU: "gelu",
        activations.GELUTanh: "gelu_tanh",
        activations.QuickGELU: "quick_gelu",
    }
)
_vision.DROP_RATES[layers.DropPath] = "drop_prob"
_vision.LAYER_SCALES[layers.LayerScale] = "gamma"
_vision.MLPS[layers.Mlp] = MlpForm("fc1", "fc2", "act", norm="norm", drops=_DROPS)
_vision.MLPS[layers.GluMlp] = MlpForm("fc1", "fc2", "act", True, norm="norm", drops=_DROPS)
_vision.MLPS[layers.SwiGLU] = MlpForm("fc1_g", "fc2", "act", True, "fc1_x", "norm", _DROPS)


class _GatedAttention(PackedAttention):
    def takes_call(self, x: Any, mask: Any, is_causal: bool, args: Any, kwargs: Any) -> bool:
        if isinstance(x, torch.fx.Proxy):  # Feature extraction names the stock code's steps.
            return False
        # What a mask means beside `is_causal` depends on PyTorch's kernel, and some raise.
        return self.takes(args, kwargs) and not (is_causal and mask is not None)

    def attend(self: Any, x: Tensor, qkv: Sequence[Tensor], mask: Any, is_causal: bool) -> Any:
        gate = None if getattr(self, "gate", None) is None else self.gate(x).sigmoid()
        (q, k, v), dropout = qkv, self.attn_drop.p if self.training else 0.0
        out = self.norm(attend(q, k, v, mask, dropout, causal=is_causal).flatten(2))
        return self.proj_drop(self.proj(out if gate is None else out * gate))


def _last(is_causal: bool, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Older versions lack `is_causal`."""
    return () if is_causal is False and not args else (is_causal, *args)


class Attention(_GatedAttention):
    replaces = "Attention"
    needs = (
        *("qkv", "q_norm", "k_norm", "norm", "proj"),
        *("num_heads", "fused_attn", "attn_drop", "proj_drop"),
    )

    def forward(
        self,
        x: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.takes_call(x, attn_mask, is_causal, args, kwargs):
            return super().forward(x, attn_mask, *_last(is_causal, args), **kwargs)
        return self.attend(x, project(self, x), attn_mask, is_causal)


class AttentionRope(_GatedAttention):
    replaces = "AttentionRope"
    needs: ClassVar[tuple[str, ...]] = (*Attention.needs, "head_dim", "num_prefix_tokens")

    def project(self: Any, x: Tensor) -> Sequence[Tensor]:
        if self.qkv is None:
            return self.q_proj(x), self.k_proj(x), self.v_proj(x)
        return self.qkv(x).chunk(3, -1)  # type: ignore[no-any-return]

    def _turned(self: Any, heads: Tensor, rope: Tensor | None) -> Tensor:
        """From `[B, H, N, D]` to `[B, N, H, D]`."""
        if rope is not None:
            skipped, half = self.num_prefix_tokens, getattr(self, "rotate_half", False)
            turned = layers.apply_rot_embed_cat(heads[:, :, skipped:], rope, half=half)
            heads = torch.cat([heads[:, :, :skipped], turned], 2)
        return heads.transpose(1, 2)

    def forward(
        self: Any,
        x: Tensor,
        rope: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.takes_call(x, attn_mask, is_causal, args, kwargs):
            return super().forward(x, rope, attn_mask, *_last(is_causal, args), **kwargs)
        q, k, v = (each.unflatten(-1, (-1, self.head_dim)) for each in self.project(x))
        q = self._turned(self.q_norm(q.transpose(1, 2)), rope).type_as(v)
        k = self._turned(self.k_norm(k.transpose(1, 2)), rope).type_as(v)
        return self.attend(x, (q, k, v), attn_mask, is_causal)


class EvaAttention(AttentionRope):
    """Its `qkv` keeps the three biases apart."""

    replaces = "EvaAttention"
    needs = (*AttentionRope.needs, "q_bias", "k_bias", "v_bias", "qkv_bias_separate")

    def project(self: Any, x: Tensor) -> Sequence[Tensor]:
        if self.qkv is None or self.q_bias is None:
            return super().project(x)
        bias = torch.cat((self.q_bias, self.k_bias, self.v_bias))
        if self.qkv_bias_separate:
            return self.qkv(x).add_(bias).chunk(3, -1)  # type: ignore[no-any-return]
        return nn.functional.linear(x, self.qkv.weight, bias).chunk(3, -1)


def _read_tokens(
    mask: Any, is_causal: bool, has_more: bool, tables: vision.Tables | None = None
) -> vision.Tokens:
    require(not has_more, UNKNOWN_ARGUMENT)
    require(mask is None or not is_causal, "it has both a mask and is_causal")
    return vision.Tokens(bool_mask(mask), is_causal, tables=tables)


class Block(_vision.Block):
    replaces = "Block"

    def read(self) -> tuple[vision.Attention, vision.Mlp]:
        parts = self._modules
        require(len(parts) == 8 and not self._parameters, f"it {_vision.UNKNOWN_PART}")
        require_idle(parts["drop_path1"])
        require_idle(parts["drop_path2"])
        scale = read_layer_scale(parts["ls1"])
        attention = read_attention(parts["attn"], layers.Attention, parts["norm1"], scale)
        return attention, read_mlp(parts["mlp"], parts["norm2"], read_layer_scale(parts["ls2"]))

    def forward(
        self,
        x: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        out = self.fused(x, _read_tokens, attn_mask, is_causal, bool(args or kwargs))
        if out is None:
            return super().forward(x, attn_mask, *_last(is_causal, args), **kwargs)
        return out


class EvaBlock(_vision.Block):
    replaces = "EvaBlock"
    needs = ("gamma_1", "gamma_2")

    def read(self: Any) -> tuple[vision.Attention, vision.Mlp]:
        parts, scales = self._modules, (self.gamma_1, self.gamma_2)
        is_known = len(parts) == 6 and self._parameters.keys() <= {"gamma_1", "gamma_2"}
        require(is_known, f"it {_vision.UNKNOWN_PART}")
        require_idle(parts["drop_path1"])
        require_idle(parts["drop_path2"])
        module = parts["attn"]
        is_eva = stock_class(module) is eva.EvaAttention
        kind = eva.EvaAttention if is_eva else layers.AttentionRope
        attention = read_attention(module, kind, parts["norm1"], scales[0])
        if is_eva and attention.k is None and (q_bias := module.q_bias) is not None:
            require(attention.q.bias is None, "has two biases", module)
            biases = vision.Biases(q_bias, module.k_bias, module.v_bias)
            attention = attention._replace(biases=biases)
        return attention, read_mlp(parts["mlp"], parts["norm2"], scales[1])

    def _turned_tokens(self, rope: Tensor | None, *rest: Any) -> vision.Tokens:
        if rope is None:
            return _read_tokens(*rest)
        (sin, cos), own = rope.chunk(2, -1), vars(self._modules["attn"])
        tables = vision.Tables(cos, sin, own["num_prefix_tokens"], not own.get("rotate_half"))
        return _read_tokens(*rest, tables=tables)  # type: ignore[misc]

    def forward(
        self,
        x: Tensor,
        rope: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        out = self.fused(x, self._turned_tokens, rope, attn_mask, is_causal, bool(args or kwargs))
        if out is None:
            return super().forward(x, rope, attn_mask, *_last(is_causal, args), **kwargs)
        return out


def _build(modules: Sequence[Any]) -> nn.Module:
    """Between them, the twins of a class have all its options and each kind of MLP."""
    kinds = {forward_owner(module) for module in modules}
    options: dict[str, Any] = {"qkv_bias": True, "qk_norm": True, "norm_layer": layers.LayerNorm}
    of_blocks: dict[str, Any]
    of_blocks = options | {"scale_attn_norm": True, "scale_mlp_norm": True, "init_values": 1.0}
    twins: list[nn.Module] = []
    if vision_transformer.Block in kinds:
        for mlp in (layers.Mlp, layers.SwiGLUPacked, layers.SwiGLU):
            twins.append(vision_transformer.Block(32, 2, mlp_layer=mlp, **of_blocks))
    of_blocks = options | {"scale_attn_inner": True, "init_values": 1.0}
    if eva.EvaBlock in kinds:
        for fused, name in ((True, "eva"), (False, "eva"), (True, "rope")):
            of_blocks |= {"qkv_fused": fused, "scale_mlp": fused, "swiglu_mlp": name == "eva"}
            twins.append(eva.EvaBlock(32, 2, attn_type=name, **of_blocks))
    attentions = [module for module in modules if hasattr(module, "fused_attn")]
    options["scale_norm"] = True
    if any(getattr(module, "gate", None) is not None for module in attentions):
        options["gated"] = True
    for kind in dict.fromkeys(map(forward_owner, attentions)):
        layouts = [{}] if kind is layers.Attention else [{"qkv_fused": x} for x in (True, False)]
        twins += [kind(32, 2, **layout, **options) for layout in layouts]
    return require_known_parts(attentions, nn.ModuleList(twins))


def _run(twins: Any) -> list[Tensor]:
    x, bias = torch.randn(2, 5, 32, dtype=torch.float32), torch.randn(2, 1, 5, 5).float()
    results = []
    for twin in twins:
        attention = getattr(twin, "attn", twin)
        attention.fused_attn, rope = True, {}
        if hasattr(attention, "num_prefix_tokens"):
            rope["rope"] = torch.randn(5 - attention.num_prefix_tokens, 32, dtype=torch.float32)
        mask = (bias > 0) | torch.eye(5, dtype=torch.bool)
        results += [twin(x), *(twin(x, attn_mask=each, **rope) for each in (mask, bias))]
    return results


FAMILY = Family((Attention, AttentionRope, EvaAttention, Block, EvaBlock), _build, _run)
