"""What the vision families share: reading a block's modules, and running it as one call.

A block that is called is read anew, so any change to the model shows at once and no tensor is held.
That must take a few microseconds. So this file reads the modules' dicts, where each attribute
would cost one, and asks `require_plain` only about a module that looks unusual.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.nn.modules.module import _has_any_global_hook

from hopkern._runtime.modes import autocast_dtype, is_watched
from hopkern.blocks.vision import (
    WANTS_GRADIENTS,
    Attention,
    BlockArgs,
    Layer,
    Mlp,
    Norm,
    Tokens,
    under_autocast,
    vision_block,
)
from hopkern.models._fusable import UnfusableError, require, require_plain
from hopkern.models._replacement import Obstacle, Replacement, stock_class
from hopkern.nn import Derf, DyT, FP8Linear

ALL_SEE_ALL = Tokens()
DROPS = "drops values at random"
UNKNOWN_PART = "has a part that hopkern does not know"
_make = tuple.__new__  # A named tuple's own constructor takes twice as long.
_OF_TRAINING = (DROPS, WANTS_GRADIENTS)


class MlpForm(NamedTuple):
    """The names of a class's children. They are all that it may have."""

    up: str
    down: str
    activation: str | None  # None: SiLU, as a function
    is_gated: bool = False  # With no `value`, the first half of `up` is the gate.
    value: str | None = None
    norm: str | None = None  # before `down`
    drops: tuple[str, ...] = ()


# What a class computes. Each family's file adds its library's, and no subclass counts.
NORMS: dict[type, str] = {nn.LayerNorm: "layer", nn.RMSNorm: "rms", DyT: "dyt", Derf: "dyt"}
ACTIVATIONS: dict[type, str] = {nn.GELU: "gelu", nn.SiLU: "silu"}
DROP_RATES: dict[type, str | None] = {nn.Identity: None, nn.Dropout: "p"}  # the attribute's name
LAYER_SCALES: dict[type, str | None] = {nn.Identity: None}  # the parameter's name
MLPS: dict[type, MlpForm] = {}


def _attributes(module: Any) -> dict[str, Any]:
    """Those of a module whose call runs its class's forward pass, and nothing else."""
    own: dict[str, Any] = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
        require_plain(module, type(module))
    return own


def _unknown(module: Any) -> UnfusableError:
    return UnfusableError(f"is a {type(module).__name__}", module)


def attributes_of(module: Any, kind: type) -> dict[str, Any]:
    """The same, for a module of that class, which may be patched."""
    if stock_class(module) is not kind:
        raise _unknown(module)
    return _attributes(module)


def read_layer(module: Any) -> Layer:
    kind = type(module)
    if kind is nn.Linear:
        held = _attributes(module)["_parameters"]
        return _make(Layer, (held["weight"], held["bias"], None, None))
    if kind is not FP8Linear:
        return read_layer(_base_layer(module))
    own = _attributes(module)
    held = own["_buffers"]
    bias = own["_parameters"]["bias"]
    return _make(Layer, (held["weight_codes"], bias, module._scale(), held["input_scale"]))


def _base_layer(module: Any) -> Any:
    """Of a LoRA layer whose adapters are merged or off."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        raise _unknown(module)
    base = _attributes(module)["_modules"]["base_layer"]
    require(module.merged != module.disable_adapters, "has an adapter that is not merged", module)
    return base


def read_norm(module: Any) -> Norm:
    kind = NORMS.get(type(module))
    if kind is None:
        raise _unknown(module)
    own = _attributes(module)
    held = own["_parameters"]
    if len(own["normalized_shape"]) != 1 or not own.get("channels_last", True):
        raise UnfusableError("is not over the last dimension", module)
    if kind == "dyt":
        weight = own["_buffers"].get("weight", held.get("weight"))
        return Norm(kind, 0.0, weight, held.get("bias"), held["alpha"], held.get("shift"))
    if own["eps"] is None:
        raise UnfusableError("has no eps of its own", module)
    bias = held["bias"] if kind == "layer" else None
    return _make(Norm, (kind, own["eps"], held["weight"], bias, None, None))


def read_optional_norm(module: Any) -> Norm | None:
    if type(module) is not nn.Identity:
        return read_norm(module)
    _attributes(module)
    return None


def read_layer_scale(module: Any) -> Tensor | None:
    if type(module) not in LAYER_SCALES:
        raise _unknown(module)
    name, own = LAYER_SCALES[type(module)], _attributes(module)
    return None if name is None else own["_parameters"][name]


def require_idle(drop: Any) -> None:
    """A dropout or a drop path must leave its input as it is."""
    if type(drop) not in DROP_RATES:
        raise _unknown(drop)
    own = _attributes(drop)
    if own["training"] and (rate := DROP_RATES[type(drop)]) and own[rate]:
        raise UnfusableError(DROPS, drop)


def read_mlp(module: Any, norm: Any, layer_scale: Tensor | None) -> Mlp:
    form = MLPS.get(type(module))
    if form is None:
        raise _unknown(module)
    up, down, activation, is_gated, value, inner_norm, drops = form
    own = _attributes(module)
    parts = own["_modules"]
    named = 5 - (activation, value, inner_norm).count(None) + len(drops)
    if len(parts) != named or own["_parameters"]:
        raise UnfusableError(UNKNOWN_PART, module)
    for drop in drops:
        require_idle(parts[drop])
    name = "silu" if activation is None else _read_activation(parts[activation])
    if is_gated and (name != "silu" or own.get("gate_last")):
        raise UnfusableError("has another gate than SwiGLU's", module)
    fields = (
        read_norm(norm),
        read_layer(parts[up]),
        None if value is None else read_layer(parts[value]),
        read_layer(parts[down]),
        layer_scale,
        None if inner_norm is None else read_optional_norm(parts[inner_norm]),
        "swiglu" if is_gated else name,
    )
    return _make(Mlp, fields)


def _read_activation(module: Any) -> str:
    name = ACTIVATIONS.get(type(module))
    if name is None:
        raise _unknown(module)
    return "gelu_tanh" if _attributes(module).get("approximate") == "tanh" else name


def bool_mask(mask: Any) -> Tensor | None:
    if mask is not None:
        require(type(mask) is Tensor and mask.dtype is torch.bool, "its mask is not a bool tensor")
    return mask  # type: ignore[no-any-return]


def as_cast(args: BlockArgs) -> BlockArgs:
    """They follow autocast."""
    dtype = autocast_dtype(args.x)
    return under_autocast(args, dtype) if dtype else args


class Block(Replacement):
    """A whole block. Where it is not fused, its stock code calls the patched attention."""

    change = "fused block"
    is_optional = True

    def read(self) -> tuple[Attention, Mlp]:
        """Raises `UnfusableError`, or `KeyError` for a part that is not where it should be."""
        raise NotImplementedError

    #: For `run_in_turn`: the tokens of a call with these keywords. It may raise as `read` does.
    tokens_for: Callable[..., Tokens]

    def obstacle(self) -> Obstacle | None:
        try:
            self.read()
        except UnfusableError as error:
            return None if error.obstacle.cause == DROPS else error.obstacle
        except KeyError as error:
            return _missing(error)
        return None

    def fused(self, x: Any, read_tokens: Callable[..., Tokens], *call: Any) -> Tensor | None:
        """The block's output, or None. `read_tokens` takes the rest of the call's arguments."""
        if is_watched() or type(x) is not Tensor:
            return None  # A compiler fuses the stock code by itself.
        if self.training and x.requires_grad and is_grad_enabled():
            return None
        try:
            if _has_any_global_hook():
                raise UnfusableError("a global module hook is registered")
            args = BlockArgs(x.contiguous(), *self.read(), read_tokens(*call))
        except UnfusableError as error:
            obstacle = error.obstacle
        except KeyError as error:
            obstacle = _missing(error)
        else:
            result = vision_block(as_cast(args))
            if not isinstance(result, str):
                return result
            obstacle = Obstacle(result)
        if not (self.training and obstacle.cause in _OF_TRAINING):
            self.fall_back(obstacle)
        return None


def _missing(error: KeyError) -> Obstacle:
    return Obstacle(f"a part has no {error} of its own")
