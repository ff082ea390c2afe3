"""timm: the attention layer of its vision transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.models._family import Family
from hopkern.models._replacement import Obstacle, Replacement, forward_owner
from hopkern.nn._attention import project
from hopkern.ops.attention.like_pytorch import attend

_UNKNOWN_ARGUMENT = Obstacle("it has an argument that hopkern does not know")


class PackedAttention(Replacement):
    """A layer with one `qkv` projection, as in timm and in the models that derive from it."""

    change = "attention"

    def obstacle(self) -> Obstacle | None:
        # People turn it off to see the attention weights.
        return None if self.fused_attn else Obstacle("fused_attn is off")

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """`args` and `kwargs` are those that the forward pass does not name."""
        obstacle = _UNKNOWN_ARGUMENT if args or kwargs else self.obstacle()
        if obstacle:
            self.fall_back(obstacle)
        return obstacle is None


class Attention(PackedAttention):
    replaces = "Attention"
    needs = (
        *("qkv", "q_norm", "k_norm", "norm", "proj"),
        *("num_heads", "fused_attn", "attn_drop", "proj_drop"),
    )

    def forward(
        self: Any,
        x: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # What a mask means beside `is_causal` depends on PyTorch's kernel, and some raise.
        if not self.takes(args, kwargs) or (is_causal and attn_mask is not None):
            rest = (is_causal, *args) if is_causal or args else ()  # Older versions lack it.
            return super().forward(x, attn_mask, *rest, **kwargs)
        gate = None if getattr(self, "gate", None) is None else self.gate(x).sigmoid()
        dropout = self.attn_drop.p if self.training else 0.0
        out = attend(*project(self, x), attn_mask, dropout, causal=is_causal)
        out = self.norm(out.flatten(2))
        return self.proj_drop(self.proj(out if gate is None else out * gate))


def require_known_parts(modules: Sequence[nn.Module], twin: nn.Module) -> nn.Module:
    """The twin has every option that hopkern knows, so any other part comes from a new one."""
    for module in modules:
        for parts in (module._modules, module._parameters, module._buffers):
            for name, part in parts.items():
                if part is not None and getattr(twin, name, None) is None:
                    raise ValueError(f"hopkern does not know its {name!r}")
    return twin


def _build(modules: Sequence[Any]) -> nn.Module:
    options = {"qkv_bias": True, "qk_norm": True, "scale_norm": True, "norm_layer": nn.LayerNorm}
    if any(getattr(module, "gate", None) is not None for module in modules):
        options["gated"] = True
    return require_known_parts(modules, forward_owner(modules[0])(32, 2, **options))


def _run(module: Any) -> list[Tensor]:
    module.fused_attn, x = True, torch.randn(2, 5, 32, dtype=torch.float32)
    return [module(x), module(x, torch.randn(2, 1, 5, 5, dtype=torch.float32))]


FAMILY = Family((Attention,), _build, _run)
