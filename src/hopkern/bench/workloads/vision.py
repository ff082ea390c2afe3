"""Whole vision models with random weights, by the wall clock of one call."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

import hopkern
from hopkern.bench import peers
from hopkern.bench.case import (
    DTYPES,
    Case,
    Inputs,
    RefusedError,
    Runner,
    against_plain,
    precision,
    relative_error,
    rounding,
)
from hopkern.bench.results import OURS, Error
from hopkern.bench.shapes import Sections, Shape, Workload, require

_PATCH = 14
_GRAPH = "compiled+graph"
_FP8_LIMIT = 0.14  # the relative error at which the cosine is 0.99


class _Size(NamedTuple):
    width: int
    depth: int


_SIZES = {"small": _Size(384, 12), "base": _Size(768, 12), "large": _Size(1024, 24)}


@dataclass(frozen=True, kw_only=True)
class Dinov2(Shape):
    """transformers' DINOv2, with weights of `dtype`."""

    providers = (OURS, _GRAPH, "stock")
    always_shown = ("size", "images")
    keeps_fp32: ClassVar[bool] = False  # for its weights, and runs under autocast

    size: Literal["small", "base", "large"] = "base"
    images: int = 1
    side: int = 518
    fp8: bool = False  # ours alone

    def __post_init__(self) -> None:
        require(self.side % _PATCH == 0, f"side must be a multiple of {_PATCH}")

    def new_model(self) -> Any:
        library, (width, depth) = peers.load("transformers"), _SIZES[self.size]
        sizes = {"hidden_size": width, "num_hidden_layers": depth, "image_size": self.side}
        return library.Dinov2Model(library.Dinov2Config(**sizes, num_attention_heads=width // 64))

    def blocks(self, model: Any) -> Any:
        return model.encoder.layer

    def features(self, model: Any, pixels: Tensor) -> Any:
        return model(pixels).last_hidden_state

    def make_capturable(self, model: Any) -> None:
        pass

    def is_capturable(self) -> bool:
        """Once it is patched."""
        return True

    def global_blocks(self) -> int:
        """How many attend across the images."""
        return 0

    def flops(self) -> int:
        """Of the blocks."""
        (width, depth), tokens = _SIZES[self.size], (self.side // _PATCH) ** 2 + 1
        keys = tokens * (depth + (self.images - 1) * self.global_blocks())
        return self.images * tokens * width * (24 * width * depth + 4 * keys)

    def build(self, inputs: Inputs) -> Case:
        models = _Models(self, inputs)
        return Case(
            {OURS: models.ours, _GRAPH: models.graphed, "stock": models.stock},
            flops=self.flops(),
            precision="fp8" if self.fp8 else precision(DTYPES[self.dtype]),
            latency=True,
        )


@dataclass(frozen=True, kw_only=True)
class DepthAnything(Dinov2):
    """Depth Anything 3 on views of one scene, with fp32 weights under autocast to `dtype`."""

    kind = "da3"
    keeps_fp32 = True

    size: Literal["small", "base", "large"] = "large"
    heads: bool = False  # the whole network: also depth, rays and cameras

    def new_model(self) -> Any:
        peers.load("depth_anything_3.utils.logger").logger.level = 0  # or it prints in timed calls
        configs = peers.load("depth_anything_3.cfg")
        path = peers.load("depth_anything_3.registry").MODEL_REGISTRY[f"da3-{self.size}"]
        config = configs.load_config(path)
        return configs.create_object(config if self.heads else config.net)

    def _backbone(self, model: Any) -> Any:
        return (model.backbone if self.heads else model).pretrained

    def blocks(self, model: Any) -> Any:
        return self._backbone(model).blocks

    def features(self, model: Any, pixels: Tensor) -> Any:
        # With random weights, rounding would decide which view the other strategies choose.
        result = model(pixels[None], ref_view_strategy="first")
        return result.depth if self.heads else result[0][-1][0]

    def make_capturable(self, model: Any) -> None:
        """Its positions come from the host, and each RoPE asks the GPU for the largest of them."""
        if self.heads:
            raise RefusedError("has no graph of the heads")
        backbone = self._backbone(model)
        backbone._prepare_rope = functools.cache(backbone._prepare_rope)
        rope, device = backbone.rope, backbone.cls_token.device
        tables = rope._compute_frequency_components(
            32, self.side // _PATCH + 1, device, torch.float32
        )

        def turned(heads: Tensor, positions: Tensor) -> Tensor:
            halves = enumerate(heads.chunk(2, -1))
            return torch.cat(
                [rope._apply_1d_rope(x, positions[..., i], *tables) for i, x in halves], -1
            )

        rope.forward = turned

    def is_capturable(self) -> bool:
        return not self.heads

    def global_blocks(self) -> int:
        return _SIZES[self.size].depth // 3  # every other one, after the first third

    def flops(self) -> int:
        return 0 if self.heads else super().flops()


class _Models:
    """The providers of one row. They build nothing until one of them is asked for."""

    def __init__(self, shape: Dinov2, inputs: Inputs) -> None:
        self._shape, self._inputs, self._dtype = shape, inputs, DTYPES[shape.dtype]
        self._stored = torch.float32 if shape.keeps_fp32 else self._dtype
        self._pixels = inputs.normal(shape.images, 3, shape.side, shape.side).to(self._stored)

    @functools.cached_property
    def _stock(self) -> nn.Module:
        torch.manual_seed(0)
        with self._inputs.device:
            model: nn.Module = self._shape.new_model()
        return model.to(self._inputs.device, self._stored).eval()

    @functools.cached_property
    @torch.no_grad()
    def _exact_and_plain(self) -> tuple[Tensor, Tensor]:
        exact = self._shape.features(copy.deepcopy(self._stock).float(), self._pixels.float())
        return exact.double(), self._call(self._stock)()

    def _call(self, model: nn.Module) -> Callable[[], Any]:
        shape, kind = self._shape, self._inputs.device.type
        if self._stored == self._dtype:
            return lambda: shape.features(model, self._pixels)

        def call() -> Any:
            with torch.autocast(kind, self._dtype):  # whose casts then last for one call
                return shape.features(model, self._pixels)

        return call

    def _check(self, result: Tensor, in_fp8: bool = False) -> list[Error]:
        exact, plain = self._exact_and_plain
        if in_fp8:
            return [Error("features", relative_error(result, exact), _FP8_LIMIT)]
        return [against_plain("features", result, exact, plain, 10 * rounding(torch.float32))]

    def stock(self) -> Runner:
        return Runner([self._call(self._stock)], self._check, torch.no_grad, capturable=False)

    def ours(self) -> Runner:
        model, in_fp8 = copy.deepcopy(self._stock), self._shape.fp8
        hopkern.patch(model)
        if in_fp8:
            hopkern.quantize(self._shape.blocks(model))
        check = functools.partial(self._check, in_fp8=in_fp8)
        return Runner([self._call(model)], check, _fused, capturable=self._shape.is_capturable())

    def graphed(self) -> Runner:
        """Stock, with each block compiled and the whole call in one CUDA graph."""
        self._inputs.need_gpu()
        call, graph = self._call(self.compiled()), torch.cuda.CUDAGraph()
        with torch.no_grad():
            for _ in range(2):
                call()
            with torch.cuda.graph(graph):
                out = call()

        def replay(keeps_alive: object = call) -> Any:
            graph.replay()
            return out

        return Runner([replay], self._check, torch.no_grad, capturable=False)

    def compiled(self) -> nn.Module:
        model = copy.deepcopy(self._stock)
        self._shape.make_capturable(model)
        for block in self._shape.blocks(model):
            block.forward = functools.partial(peers.compiled(type(block).forward), block)
        return model


@contextlib.contextmanager
def _fused() -> Iterator[None]:
    """A block that runs its stock code fails the row."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "hopkern: the fused block", hopkern.FallbackWarning)
        yield


def _rows(full: bool, on_gpu: bool) -> Sections:
    if not on_gpu:
        return {"DINOv2": [Dinov2(size="small", side=56)]}
    sizes: list[tuple[Any, int]] = [("base", 1), ("large", 1), ("large", 8)]
    sections: dict[str, list[Shape]] = {}
    for fp8, suffix in ((False, ""), (True, " in FP8")):
        sections[f"DINOv2{suffix}"] = [
            Dinov2(size=size, images=images, fp8=fp8, dtype="fp16")
            for size, images in (sizes if full else sizes[1:2])
        ]
        for heads, part in ((False, "'s backbone"), (True, " with its heads")) if full else ():
            sections[f"Depth Anything 3{part}{suffix}"] = [
                DepthAnything(images=views, fp8=fp8, heads=heads) for views in (1, 32)
            ]
    return sections


WORKLOAD = Workload("vision", (Dinov2, DepthAnything), _rows)
