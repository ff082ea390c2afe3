"""Swaps a model's LayerNorms and RMSNorms for DyT or Derf."""

import copy
import inspect
import re
import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hopkern.nn._dyt import Derf, DyT

_NORM_NAME = re.compile("(layer|rms)_?norm", re.IGNORECASE)


class _Form(NamedTuple):
    """A norm computes (weight + weight_offset) * normalized(x) + bias."""

    shape: tuple[int, ...]
    channels_last: bool = True
    weight_offset: int = 0


def convert_norms(
    model: nn.Module, *, into: type[DyT] | type[Derf] = DyT, alpha_init_value: float = 0.5
) -> nn.Module:
    """Replaces each LayerNorm and RMSNorm in `model`, in place, and returns the model.

    The new modules keep the norms' weights and biases. They compute something else, so the model
    needs training, with an optimizer made after this call. A norm that does more than normalise,
    scale and shift stays, with a warning.

    Args:
        model: If it is itself a norm, its replacement is returned.
        into: `DyT` or `Derf`.
        alpha_init_value: What each `alpha` starts at.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not (isinstance(into, type) and issubclass(into, DyT | Derf)):
        raise TypeError(f"into must be hopkern.nn.DyT or hopkern.nn.Derf, got {into!r}")

    fallback = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    replacements: dict[nn.Module, nn.Module] = {}
    left = []
    for name, module in model.named_modules():
        if not _looks_like_norm(module):
            continue
        like = next(module.parameters(), fallback)
        if form := _find_form(module, like.device):
            replacements[module] = _replacement(module, form, like, into, alpha_init_value)
        else:
            left.append(f"{name or 'model'} ({type(module).__name__})")
    if left:
        names = ", ".join(left[:3]) + (f" and {len(left) - 3} more" if len(left) > 3 else "")
        warnings.warn(f"convert_norms left what is not a plain norm: {names}", stacklevel=2)
    elif not replacements:
        warnings.warn("convert_norms found no LayerNorm or RMSNorm", stacklevel=2)

    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and module in replacements:
            model.set_submodule(name, replacements[module])
        # PyTorch's fused inference paths would run LayerNorm on the new modules' weights.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return replacements.get(model, model)


def _looks_like_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(_NORM_NAME.search(kind.__name__) for kind in type(module).__mro__)


def _find_form(norm: nn.Module, device: torch.device) -> _Form | None:
    """No attribute tells the forms of other libraries' norms apart, so this runs them."""
    state = norm.state_dict()
    shape = state["weight"].shape if "weight" in state else getattr(norm, "normalized_shape", None)
    if shape is None or not state.keys() <= norm._parameters.keys() & {"weight", "bias"}:
        return None
    if len(inspect.signature(norm.forward).parameters) > 1:  # an optional gate or residual
        return None
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if type(norm) in (nn.LayerNorm, nn.RMSNorm):
        return _Form(shape)
    if len(shape) != 1:
        return None
    device = torch.device("cpu") if device.type == "meta" else device
    forms = (_Form(shape, last, offset) for last in (True, False) for offset in (0, 1))
    return next((form for form in forms if _has_form(norm, form, device)), None)


@torch.no_grad()
def _has_form(norm: nn.Module, form: _Form, device: torch.device) -> bool:
    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    generator = torch.Generator().manual_seed(0)
    (channels,) = form.shape
    values = {name: noise(channels) for name in norm.state_dict()}
    trial = copy.copy(norm)
    trial._parameters = norm._parameters | {k: nn.Parameter(v) for k, v in values.items()}
    # With zero mean, LayerNorm and RMSNorm agree.
    normalized = nn.functional.layer_norm(noise(2, 2, 3, channels), form.shape, eps=0)
    expected = normalized * (values.get("weight", 1) + form.weight_offset) + values.get("bias", 0)
    if not form.channels_last:
        normalized, expected = normalized.movedim(-1, 1), expected.movedim(-1, 1)
    try:
        result = type(norm).forward(trial, 8 * normalized)
        return bool(torch.allclose(result.float(), expected, rtol=0.02, atol=0.02))
    except Exception:  # it wants another shape, and may say so in any way
        return False


def _replacement(
    norm: nn.Module, form: _Form, like: Tensor, into: type[DyT] | type[Derf], alpha: float
) -> nn.Module:
    new = into(
        form.shape, form.channels_last, alpha, bias=False, device=like.device, dtype=like.dtype
    )
    weight = norm._parameters.get("weight")
    if weight is None:  # ones, which are neither learned nor saved
        ones = new.weight.detach()
        del new.weight
        new.register_buffer("weight", ones, persistent=False)
    else:
        new.requires_grad_(weight.requires_grad)
        if form.weight_offset:
            weight = nn.Parameter(weight.detach() + form.weight_offset, weight.requires_grad)
        new.weight = weight
    new.bias = norm._parameters.get("bias")
    return new.train(norm.training)
