"""Causal attention over one sequence whose tokens are split between processes, with gradients.

    torchrun --nproc-per-node=2 examples/ring_attention.py

It runs on a GPU for each process, or else on the CPU.
"""

import os
from typing import Any

import torch
from torch import Tensor, distributed

import hopkern


def rotate(x: Tensor, step: int) -> Tensor:
    """Sends x `step` ranks on, and returns what arrives."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    x = x.contiguous()
    received = torch.empty_like(x)
    send = distributed.P2POp(distributed.isend, x, (rank + step) % ranks)
    receive = distributed.P2POp(distributed.irecv, received, (rank - step) % ranks)
    for request in distributed.batch_isend_irecv([send, receive]):
        request.wait()
    return received


class PassOn(torch.autograd.Function):
    """Keys and values go round the ring one way, and their gradients the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return rotate(x, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return rotate(grad, -1)


def ring_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each rank gives its own `[B, T, H, D]` tokens. Rank 0 has the first."""
    out, lse = hopkern.attention(q, k, v, causal=True, return_lse=True)
    block = torch.stack([k, v])
    for step in range(1, distributed.get_world_size()):
        block = PassOn.apply(block)  # type: ignore[no-untyped-call]
        # Later tokens are hidden. An empty slice of them keeps this rank in the backward ring.
        k, v = block if step <= distributed.get_rank() else block[:, :, :0]
        out, lse = hopkern.merge_attention(out, lse, *hopkern.attention(q, k, v, return_lse=True))
    return out  # type: ignore[no-any-return]


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if has_gpus else "gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)  # Every rank makes the whole sequence, to check its own part against.
    whole = torch.randn(4, 1, 200 * ranks, 4, 64)
    whole = whole.to("cuda", torch.bfloat16) if has_gpus else whole
    results = []
    for attention, tensors in [
        (ring_attention, whole.chunk(ranks, dim=2)[rank]),
        (lambda *inputs: hopkern.attention(*inputs, causal=True), whole),
    ]:
        *inputs, grad_out = (x.requires_grad_() for x in tensors)
        out = attention(*inputs)
        results.append([out.detach(), *torch.autograd.grad(out, inputs, grad_out)])

    for name, found, expected in zip(("out", "dq", "dk", "dv"), *results, strict=True):
        expected = expected.chunk(ranks, dim=1)[rank].float()
        error = (found - expected).norm() / expected.norm()
        print(f"rank {rank}: {name} differs from one call's by {error:.1e}\n", end="")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
