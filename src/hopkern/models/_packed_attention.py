"""What timm shares with the models that derive from it: attention with a `qkv` projection."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from hopkern.blocks import vision
from hopkern.models._fusable import UnfusableError
from hopkern.models._replacement import Obstacle, Replacement, forward_owner
from hopkern.models._vision import (
    DROPS,
    attributes_of,
    read_layer,
    read_norm,
    read_optional_norm,
    require_idle,
)

UNKNOWN_ARGUMENT = "it has an argument that hopkern does not know"
_NOT_FUSED = "fused_attn is off"  # People turn it off to see the attention weights.


class PackedAttention(Replacement):
    change = "attention"

    def obstacle(self) -> Obstacle | None:
        return None if self.fused_attn else Obstacle(_NOT_FUSED)

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """`args` and `kwargs` are those that the forward pass does not name."""
        obstacle = Obstacle(UNKNOWN_ARGUMENT) if args or kwargs else self.obstacle()
        if obstacle:
            self.fall_back(obstacle)
        return obstacle is None


def read_attention(
    module: Any, kind: type, norm: Any, layer_scale: Tensor | None
) -> vision.Attention:
    own = attributes_of(module, kind)
    parts = own["_modules"]
    if not own["fused_attn"]:
        raise UnfusableError(_NOT_FUSED)
    if parts.get("gate") is not None:
        raise UnfusableError("has a gate", module)
    if own.get("num_kv_groups", 1) > 1:
        raise UnfusableError("has grouped queries", module)
    if own["training"] and getattr(parts["attn_drop"], "p", 0):
        raise UnfusableError(DROPS, module)
    require_idle(parts["proj_drop"])
    is_packed = parts.get("qkv") is not None
    return vision.Attention(
        read_norm(norm),
        read_layer(parts["qkv" if is_packed else "q_proj"]),
        None if is_packed else read_layer(parts["k_proj"]),
        None if is_packed else read_layer(parts["v_proj"]),
        read_layer(parts["proj"]),
        layer_scale,
        read_optional_norm(parts["norm"]) if "norm" in parts else None,
        own["num_heads"],
        q_norm=read_optional_norm(parts["q_norm"]),
        k_norm=read_optional_norm(parts["k_norm"]),
    )


def require_known_parts(modules: Sequence[nn.Module], model: nn.Module) -> nn.Module:
    """`model` has every option that hopkern knows, so any other part comes from a new one."""
    for module in modules:
        twins = [each for each in model.modules() if type(each) is forward_owner(module)]
        for parts in (module._modules, module._parameters, module._buffers):
            for name, part in parts.items():
                if part is not None and all(getattr(twin, name, None) is None for twin in twins):
                    raise ValueError(f"hopkern does not know its {name!r}")
    return model
