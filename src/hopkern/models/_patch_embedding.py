"""The convolution that makes a vision transformer's tokens. cuDNN is slow on so few channels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.nn.modules.module import _has_any_global_hook

from hopkern._runtime.modes import autocast_dtype, is_watched
from hopkern.blocks.vision import EmbeddingArgs, TokensArgs, embed_patches, embed_tokens, name_of
from hopkern.models._fusable import UnfusableError
from hopkern.models._replacement import Replacement, forward_owner
from hopkern.models._vision import attributes_of

# The classes that hold one, and take its result in any layout.
_OWNERS = {
    "transformers": (
        *("Dinov2PatchEmbeddings", "Dinov2WithRegistersPatchEmbeddings", "DINOv3ViTEmbeddings"),
        *("ViTPatchEmbeddings", "CLIPVisionEmbeddings", "SiglipVisionEmbeddings"),
    ),
    "timm": ("PatchEmbed",),
    "depth_anything_3": ("PatchEmbed",),
}


class PatchEmbedding(Replacement):
    """Where the blocks would run their stock code, so does this, and they give the warning."""

    change = "patch embedding"

    def forward(self: Any, input: Tensor) -> Any:
        held = self._parameters
        if not is_watched() and type(input) is Tensor and "weight" in held and _cuts(self):
            args = EmbeddingArgs(input, held["weight"], self.bias, autocast_dtype(input))
            if (out := embed_patches(args)) is not None:
                return out
        return super().forward(input)


def _cuts(conv: Any) -> bool:
    """Whether its patches lie side by side."""
    is_dense = conv.groups == 1 and conv.dilation == (1, 1) and conv.padding in ((0, 0), "valid")
    return is_dense and conv.stride == conv.kernel_size


def is_inference(images: Any) -> bool:
    """Whether only the modules' own hooks could tell that they are not called."""
    return not (is_grad_enabled() or is_watched() or _has_any_global_hook()) and (
        type(images) is Tensor
    )


def read_tokens(
    images: Tensor,
    conv: Any,
    first: Tensor,
    registers: Tensor | None,
    positions_for: Callable[[Tensor, int, int], Tensor],
) -> TokensArgs | None:
    """DINOv2's embedding as one call, or None. It may raise as `Block.read` does.

    `positions_for` takes a tensor with the shape of the tokens that have positions, and the images'
    height and width.
    """
    held = attributes_of(conv, nn.Conv2d)["_parameters"]
    if images.ndim != 4 or not _cuts(conv):
        return None
    (batch, _, height, width), (high, wide) = images.shape, conv.kernel_size
    if height < high or width < wide:
        return None
    more = 0 if registers is None else registers.shape[1]
    out = first.new_empty(batch, 1 + more + height // high * (width // wide), conv.out_channels)
    positions = positions_for(out[:, more:] if more else out, height, width)
    autocast = name_of(dtype) if (dtype := autocast_dtype(images)) else None
    weight, bias = held["weight"], held["bias"]
    args = TokensArgs(images, weight, first, registers, positions, bias, autocast, out)
    return args if weight.dtype is out.dtype else None


def run_tokens(read: Callable[[Tensor], TokensArgs | None], images: Tensor) -> Tensor | None:
    """The result of the call that `read` finds, or None."""
    try:
        args = read(images)
    except (UnfusableError, KeyError):
        return None
    return None if args is None else embed_tokens(args)


def patch_embeddings(name: str, module: nn.Module) -> dict[str, nn.Module]:
    """Those among the module's children, by their names in the model."""
    owner = forward_owner(module)
    if owner.__name__ not in _OWNERS.get(owner.__module__.partition(".")[0], ()):
        return {}
    return {
        f"{name}.{key}".removeprefix("."): child
        for key, child in module.named_children()
        if type(child) is nn.Conv2d and "forward" not in vars(child) and _cuts(child)
    }
