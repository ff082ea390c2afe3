"""Swaps a model's LayerNorms and RMSNorms for DyT or Derf."""

import copy
import dis
import functools
import inspect
import itertools
import re
import warnings
from collections.abc import Callable
from types import MethodType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hopkern.nn._dyt import Derf, DyT
from hopkern.nn._in_place import change_class, disable_fast_paths

_NORM_NAME = re.compile("(layer|rms)_?norm", re.IGNORECASE)


class _Form(NamedTuple):
    """A norm computes (weight + weight_offset) * normalized(x) + bias."""

    shape: tuple[int, ...]
    channels_last: bool = True
    weight_offset: int = 0


def convert_norms(
    model: nn.Module, *, into: type[DyT] | type[Derf] = DyT, alpha_init_value: float = 0.5
) -> nn.Module:
    """Turns each LayerNorm and RMSNorm in `model` into `into`, in place, and returns the model.

    The modules keep their weights, biases and hooks. They compute something else, so the model
    needs training, with an optimizer made after this call. A norm that does more than normalise,
    scale and shift stays, with a warning, and so does one that its parent computes for it.

    Args:
        model: If it is itself a norm, its replacement is returned.
        into: `DyT` or `Derf`.
        alpha_init_value: What each `alpha` starts at.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not (isinstance(into, type) and issubclass(into, DyT | Derf)):
        raise TypeError(f"into must be hopkern.nn.DyT or hopkern.nn.Derf, got {into!r}")
    if looks_like_norm(model):
        model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})

    inlined = {
        child
        for parent in model.modules()
        for name, child in parent.named_children()
        if looks_like_norm(child) and name in _only_read(type(parent))  # type: ignore[arg-type]
    }
    forms, left = {}, []
    for name, module in model.named_modules():
        if not looks_like_norm(module):
            continue
        if module not in inlined and (form := find_form(module)):
            forms[module] = form
        else:
            left.append(f"{name or 'model'} ({type(module).__name__})")
    if left:
        names = ", ".join(left[:3]) + (f" and {len(left) - 3} more" if len(left) > 3 else "")
        message = f"convert_norms left what is not a plain norm, or is never called: {names}"
        warnings.warn(message, stacklevel=2)
    elif not forms:
        warnings.warn("convert_norms found no LayerNorm or RMSNorm", stacklevel=2)

    fallback = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    shifted: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
    # All that can fail comes before the first change.
    replacements = {
        norm: replacement(norm, form, fallback, into, alpha_init_value, shifted)
        for norm, form in forms.items()
    }
    for norm, new in replacements.items():
        become(norm, new)
    disable_fast_paths(model)
    return model


def become(norm: nn.Module, new: nn.Module) -> None:
    """Gives `norm` the class and contents of `new`. Its hooks and other attributes stay."""
    for name in ("forward", "_old_forward"):
        if getattr(vars(norm).get(name), "__self__", None) is norm:
            vars(norm)[name] = MethodType(type(norm).forward, norm)
    change_class(norm, type(new))
    for name in ("weight", "bias", "alpha", "shift"):
        vars(norm).pop(name, None)
    contents = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
    kept = vars(nn.Module()).keys() - contents
    vars(norm).update({name: value for name, value in vars(new).items() if name not in kept})


@functools.cache
def _only_read(kind: type) -> set[str]:
    """The children whose `weight` or `eps` a class's methods use, and which they never call.

    Such a parent normalises by itself, as in `F.layer_norm(x, shape, self.norm.weight)`.
    """
    read, used = set(), set()
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, method in vars(base).items():
            if inspect.isfunction(method) and not re.search("init|reset|load", name):
                steps = list(dis.get_instructions(inspect.unwrap(method)))
                names = [
                    s.argval if s.opname in ("LOAD_ATTR", "LOAD_METHOD") else "" for s in steps
                ]
                for (child, part), (_, detail) in itertools.pairwise(itertools.pairwise(names)):
                    if part not in (
                        "weight",
                        "bias",
                        "eps",
                        "variance_epsilon",
                        "normalized_shape",
                    ):
                        used.add(child)
                    elif detail not in ("dtype", "device", "shape"):
                        read.add(child)
    return read - used


def looks_like_norm(module: nn.Module) -> bool:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(_NORM_NAME.search(kind.__name__) for kind in type(module).__mro__)


def find_form(norm: nn.Module) -> _Form | None:
    """No attribute tells the forms of other libraries' norms apart, so this runs them."""
    state = norm.state_dict()
    shape = state["weight"].shape if "weight" in state else getattr(norm, "normalized_shape", None)
    if shape is None or not state.keys() <= norm._parameters.keys() & {"weight", "bias"}:
        return None
    # accelerate wraps the method and keeps it here. Kernel libraries bind another function.
    method = vars(norm).get("_old_forward", norm.forward)
    if getattr(method, "__self__", None) is not norm:
        return None
    if len(inspect.signature(method).parameters) > 1:  # an optional gate or residual
        return None
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if method.__func__ in (nn.LayerNorm.forward, nn.RMSNorm.forward):
        return _Form(shape)
    if len(shape) != 1:
        return None
    device = next((p.device for p in norm.parameters() if not p.is_meta), torch.device("cpu"))
    forms = (_Form(shape, last, offset) for last in (True, False) for offset in (0, 1))
    return next((form for form in forms if _has_form(norm, method.__func__, form, device)), None)


@torch.no_grad()
def _has_form(
    norm: nn.Module, forward: Callable[..., Tensor], form: _Form, device: torch.device
) -> bool:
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
        result = forward(trial, 8 * normalized)
        return bool(torch.allclose(result.float(), expected, rtol=0.02, atol=0.02))
    except Exception:  # it wants another shape, and may say so in any way
        return False


def replacement(
    norm: nn.Module,
    form: _Form,
    fallback: Tensor,
    into: type[DyT] | type[Derf],
    alpha: float,
    shifted: dict[Tensor, nn.Parameter],
) -> nn.Module:
    like = next(norm.parameters(), fallback)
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
            values = weight.detach() + form.weight_offset
            weight = shifted.setdefault(weight, nn.Parameter(values, weight.requires_grad))
        new.weight = weight
    new.bias = norm._parameters.get("bias")
    return new
