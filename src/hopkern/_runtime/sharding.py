"""Runs an operator on each rank's shards of its DTensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hopkern._runtime import Operator, Outputs, Split


def run_on_shards(operator: Operator[Any], args: Any) -> Outputs:
    """Each dimension of the mesh keeps the split that an argument has on it, or else gathers.

    A plain tensor counts as replicated.
    """
    layout = operator.layout
    arguments = dict(zip(layout.names, layout.flatten(args), strict=True))
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    mesh = next(x.device_mesh for x in tensors.values() if isinstance(x, DTensor))
    if any(isinstance(x, DTensor) and x.device_mesh != mesh for x in tensors.values()):
        raise ValueError("all DTensors must be on one mesh")
    chosen: list[Split] = []
    for axis in range(mesh.ndim):
        chosen.append(_choose(tensors, operator.splits(args), axis, mesh.shape, chosen))

    shards = {}
    for name, x in tensors.items():
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
        placements = _placements(name, x, chosen)
        if name in operator.mutated and list(x.placements) != placements:
            raise ValueError(
                f"{name} is updated in place, so must be {placements}, got {x.placements}"
            )
        # Each rank finds one term of the gradient of what all ranks read.
        terms = [
            Partial() if split and p.is_replicate() else p
            for split, p in zip(chosen, placements, strict=True)
        ]
        shards[name] = x.redistribute(placements=placements).to_local(grad_placements=terms)

    stand_ins = {
        name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        for name, x in tensors.items()
    }
    wholes = operator.allocate(layout.unflatten([*(arguments | stand_ins).values()]))
    results: Outputs = {}
    for name, shard in operator(layout.unflatten([*(arguments | shards).values()])).items():
        whole = wholes[name]
        placements = _placements(name, whole, chosen, broadcasts=False)
        results[name] = DTensor.from_local(
            shard, mesh, placements, shape=whole.shape, stride=whole.stride()
        )
    return results


def _dim(name: str, x: Tensor, split: Split, broadcasts: bool = True) -> int | None:
    """Where `split` cuts x. It leaves whole an input that broadcasts along that dimension."""
    dim = split.get(name)
    if dim is None or not -x.ndim <= dim < x.ndim or (broadcasts and x.shape[dim] == 1):
        return None
    return dim % x.ndim


def _placements(
    name: str, x: Tensor, chosen: Sequence[Split], broadcasts: bool = True
) -> list[Placement]:
    dims = [_dim(name, x, split, broadcasts) for split in chosen]
    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def _choose(
    tensors: dict[str, Tensor],
    splits: Sequence[Split],
    axis: int,
    ranks: Sequence[int],
    earlier: Sequence[Split],
) -> Split:
    for split in splits:
        dims = {
            name: dim for name, x in tensors.items() if (dim := _dim(name, x, split)) is not None
        }
        is_present = any(
            isinstance(x := tensors[name], DTensor) and x.placements[axis] == Shard(dim)
            for name, dim in dims.items()
        )
        # Groups of heads stay whole only if every count divides evenly.
        parts = ranks[axis] * math.prod(
            [ranks[i] for i, other in enumerate(earlier) if other is split]
        )
        sizes = [tensors[name].shape[dim] for name, dim in dims.items()]
        if is_present and (all(n == sizes[0] for n in sizes) or all(n % parts == 0 for n in sizes)):
            return split
    return {}
