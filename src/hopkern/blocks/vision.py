"""Blocks of a vision transformer as one call, for inference. Each is

    y   = x + layer_scale * out(inner_norm(attention(rope(q_norm(q)), rope(k_norm(k)), v)))
    out = y + layer_scale * out(inner_norm(activation(up(norm(y)))))

where q, k and v are projections of norm(x). csrc/blocks/vision/block.h gives shapes and dtypes.
The records hold the modules' own tensors, and last for one call.

It is no `Operator`: whatever traces or differentiates a model is better served by the model's own
modules, and `torch.library` takes fewer arguments than a block has.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from hopkern._runtime import Outputs
from hopkern._runtime.backend import current
from hopkern._runtime.library import binding
from hopkern.ops.tensors import contiguous_like

NOT_PLAIN = "a weight or an input is quantized, sharded or of a subclass"
WANTS_GRADIENTS = "gradients are on, which torch.no_grad() would end"


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None  # an FP8 weight's
    input_scale: Tensor | None = None  # an FP8 layer's, if it is static


class Norm(NamedTuple):
    kind: str  # "layer", "rms" or "dyt"
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    alpha: Tensor | None = None
    shift: Tensor | None = None  # makes DyT Derf


class Biases(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


class Attention(NamedTuple):
    norm: Norm
    q: Layer  # Without k and v, it has their rows too.
    k: Layer | None
    v: Layer | None
    out: Layer
    layer_scale: Tensor | None = None
    inner_norm: Norm | None = None
    heads: int | None = None
    head_size: int | None = None  # in place of `heads`
    scale: float | None = None  # of the scores
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    biases: Biases | None = None  # in place of the bias of a `q` that has all the rows


class Mlp(NamedTuple):
    norm: Norm
    up: Layer  # For "swiglu", the gate, and without `value`, then the value.
    value: Layer | None
    out: Layer
    layer_scale: Tensor | None = None
    inner_norm: Norm | None = None
    activation: str = "gelu"  # or "gelu_tanh", "quick_gelu", "silu" or "swiglu"


class Grid(NamedTuple):
    """RoPE as in `ops.rope.rope_2d`."""

    positions: Tensor  # [B or 1, N, 2]
    base: float


class Tables(NamedTuple):
    """RoPE as x * cos + partner(x) * sin, where a pair (a, b) has the partners (-b, a)."""

    cos: Tensor  # broadcasts to [B, H, N - skipped, D]
    sin: Tensor
    skipped: int = 0  # leading tokens that do not turn
    interleaved: bool = False  # A pair is channels 2i and 2i + 1. Else i and i + D/2.


class Tokens(NamedTuple):
    """Where the tokens are, and which of them see each other."""

    mask: Tensor | None = None  # bool, broadcasts to [B, H, N, N]
    causal: bool = False
    starts: Tensor | None = None  # [sequences + 1]
    grid: Grid | None = None
    tables: Tables | None = None


class Parts(NamedTuple):
    attention: Attention
    mlp: Mlp
    tokens: Tokens


class BlockArgs(NamedTuple):
    x: Tensor  # [B, N, C], or with `starts`, [tokens, C]
    attention: Attention
    mlp: Mlp
    tokens: Tokens
    autocast: str | None = None  # the name of its dtype
    following: tuple[Parts, ...] = ()  # more blocks, one after another


@functools.cache
def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def under_autocast(args: BlockArgs, dtype: torch.dtype) -> BlockArgs:
    """The stream is fp32 unless all that is added to it has its dtype, as in PyTorch."""
    x, attention, mlp, tokens, _, following = args
    if x.dtype is not torch.float32:
        blocks = (Parts(attention, mlp, tokens), *following)
        scales = (x for each in blocks for x in (each.attention.layer_scale, each.mlp.layer_scale))
        if {dtype, *(scale.dtype for scale in scales if scale is not None)} != {x.dtype}:
            x = x.float()
    return BlockArgs(x, attention, mlp, tokens, name_of(dtype), following)


def _allocate(args: BlockArgs) -> Outputs:
    return {"out": contiguous_like(args.x)}


def vision_block(args: BlockArgs) -> Tensor | str:
    """The block's output, or why the kernels cannot give it."""
    backend = current()
    try:
        answer = binding.vision_block(backend, args, None, _allocate, is_grad_enabled())
    except (TypeError, ValueError) as error:
        return str(error)
    if type(answer) is dict:
        out: Tensor = answer["out"]
        return out
    if type(answer) is int:  # csrc/binding/survey.h has the bits.
        return NOT_PLAIN if answer & 1 else WANTS_GRADIENTS
    if backend != "reference":
        return str(answer[1])
    from hopkern.blocks.vision_reference import block  # It imports these records.

    return block(args)


class EmbeddingArgs(NamedTuple):
    """A convolution whose stride is its kernel."""

    images: Tensor  # [B, C, H, W]
    weight: Tensor  # [N, C, height, width]
    bias: Tensor | None = None
    autocast: torch.dtype | None = None


def _allocate_tokens(args: EmbeddingArgs) -> Outputs:
    (batch, _, rows, columns), (width, _, high, wide) = args.images.shape, args.weight.shape
    rows, columns = rows // high, columns // wide
    shape, strides = (
        (batch, width, rows, columns),
        (rows * columns * width, 1, columns * width, width),
    )
    return {"out": args.images.new_empty_strided(shape, strides, dtype=args.autocast)}


def embed_patches(args: EmbeddingArgs) -> Tensor | None:
    """The result, channels last. None if the kernels cannot give it, or PyTorch would raise."""
    images, weight, bias, autocast = args
    dtype = images.dtype
    if autocast is None and (
        weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype)
    ):
        return None
    try:
        answer = binding.embed_patches(current(), args, None, _allocate_tokens, is_grad_enabled())
    except (TypeError, ValueError):
        return None
    return answer["out"] if type(answer) is dict else None


class TokensArgs(NamedTuple):
    """The tokens `first`, `registers`, and that convolution's. All but the registers get positions.

    All but the images have one dtype.
    """

    images: Tensor  # [B, C, H, W]
    weight: Tensor  # [N, C, height, width]
    first: Tensor  # [1, 1, N]
    registers: Tensor | None  # [1, R, N]
    positions: Tensor  # [1, 1 + patches, N]
    bias: Tensor | None  # [N]
    autocast: str | None  # the name of its dtype
    out: Tensor  # [B, 1 + R + patches, N], new


def _given(args: TokensArgs) -> Outputs:
    return {"out": args.out}


def embed_tokens(args: TokensArgs) -> Tensor | None:
    """`args.out`, or None if the kernels cannot fill it."""
    backend = current()
    try:
        answer = binding.embed_tokens(backend, args, None, _given, is_grad_enabled())
    except (TypeError, ValueError):
        return None
    if type(answer) is tuple and backend == "reference":
        from hopkern.blocks.vision_reference import embedded  # It imports these records.

        return embedded(args)
    return args.out if type(answer) is dict else None
