"""The convolution that makes a vision transformer's tokens. cuDNN is slow on so few channels."""

from typing import Any

from torch import Tensor, nn

from hopkern._runtime.modes import autocast_dtype, is_watched
from hopkern.blocks.vision import EmbeddingArgs, embed_patches
from hopkern.models._replacement import Replacement, forward_owner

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
