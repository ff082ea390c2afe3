"""DTensors on two processes give what whole tensors give, gradients included."""

import subprocess
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import hopkern


def check(call, *inputs, sharded, result, mesh, loss=torch.sin):
    """`sharded` has each input's dimension, or None. `result` is the output's placement."""
    trains = torch.is_grad_enabled()
    wholes = [x.clone().requires_grad_(trains and x.is_floating_point()) for x in inputs]
    shards = [
        distribute_tensor(
            x.detach(), mesh, [Replicate() if dim is None else Shard(dim)]
        ).requires_grad_(x.requires_grad)
        for x, dim in zip(wholes, sharded, strict=True)
    ]
    expected, found = call(*wholes), call(*shards)
    assert found.placements == (result,)
    torch.testing.assert_close(found.full_tensor(), expected)
    if trains:
        for out in (expected, found.full_tensor()):
            loss(out).sum().backward()
        for shard, whole in zip(shards, wholes, strict=True):
            if whole.requires_grad:
                torch.testing.assert_close(
                    shard.grad.full_tensor(), whole.grad, rtol=1e-4, atol=1e-4
                )


def attend(q, k, v, sinks, mask):
    return hopkern.attention(q, k, v, sinks=sinks, mask=mask, causal=True)


def rule(q, k, v, g, a_log):
    return hopkern.gated_delta_rule(
        q, k, v, g, g, a_log=a_log, sigmoid_beta=True, normalize_qk=True
    )


def linear(x, weight, bias, residual):
    return hopkern.linear(x, weight, bias, residual=residual)


def main():
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    mesh, randn = init_device_mesh("cpu", (2,)), torch.randn
    mask = torch.rand(3, 1, 6, 6) < 0.8
    # Three rows of the batch are uneven. One KV head is shared, and three would split a group.
    for heads, kv_heads, dim, result in [
        (4, 2, 0, Shard(0)),
        (4, 2, 2, Shard(2)),
        (4, 1, 2, Shard(2)),
        (6, 3, 2, Replicate()),
        (4, 2, 1, Replicate()),
    ]:
        inputs = randn(3, 6, heads, 8), *randn(2, 3, 6, kv_heads, 8), randn(heads), mask
        kv_dim = dim if kv_heads > 1 else None
        check(attend, *inputs, sharded=[dim, kv_dim, kv_dim, None, None], result=result, mesh=mesh)
    for dim, result in [(0, Shard(0)), (2, Shard(2)), (1, Replicate())]:
        inputs = *randn(2, 3, 6, 2, 8), randn(3, 6, 4, 8), randn(3, 6, 4), randn(4)
        check(rule, *inputs, sharded=[dim] * 4 + [None], result=result, mesh=mesh)
    for dim in range(3):
        inputs = randn(3, 5, 8), randn(1), randn(1), randn(8), randn(8)
        check(hopkern.derf, *inputs, sharded=[dim] + [None] * 4, result=Shard(dim), mesh=mesh)

    # Whole numbers, so that no sum is rounded, in whatever order the ranks add it.
    shapes = (3, 5, 8), (6, 8), (6,), (3, 5, 6)
    inputs = [torch.randint(-1, 2, shape).bfloat16() for shape in shapes]
    for sharded, result in [
        ([0, None, None, 0], Shard(0)),
        ([1, 0, None, None], Shard(1)),
        ([2, 1, 0, 2], Replicate()),
    ]:
        check(linear, *inputs, sharded=sharded, result=result, mesh=mesh, loss=torch.square)

    offsets, x = torch.tensor([0, 2, 7]), randn(7, 4, 8)
    check(
        lambda x: hopkern.varlen_attention(x, x, x, offsets, offsets),
        x,
        sharded=[1],
        result=Shard(1),
        mesh=mesh,
    )
    with torch.no_grad():
        for granularity, result in [("token", Shard(0)), ("tensor", Replicate())]:
            weight = hopkern.quantize_fp8(randn(6, 8), granularity=granularity)
            check(
                lambda x, weight=weight: hopkern.fp8_linear(x, *weight),
                x,
                sharded=[0],
                result=result,
                mesh=mesh,
            )
    distributed.destroy_process_group()


def test_two_processes():
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [*launcher, "--nproc-per-node=2", Path(__file__)],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    main()
