"""Trains a small vision transformer on scikit-learn's digits, with DyT in place of LayerNorm.

A second copy trains on the same batches with the formula in plain PyTorch, for comparison.

    python examples/train_digits.py [--epochs 10] [--device cuda]
"""

import argparse
import copy

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import hopkern

BATCH = 64
HELD_OUT = 261  # leaves 24 full batches


class VisionTransformer(nn.Module):
    """An 8 x 8 image is 16 patches of 2 x 2."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, kernel_size=2, stride=2)
        self.positions = nn.Parameter(torch.randn(16, width))
        layer = nn.TransformerEncoderLayer(
            width, 4, 2 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(
            layer, 2, norm=nn.LayerNorm(width), enable_nested_tensor=False
        )
        self.head = nn.Linear(16 * width, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.encoder(tokens).flatten(1))


class PlainDyT(nn.Module):
    def __init__(self, source: hopkern.nn.DyT) -> None:
        super().__init__()
        self.alpha, self.weight, self.bias = source.alpha, source.weight, source.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * torch.tanh(self.alpha * x) + self.bias


def with_plain_formula(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, hopkern.nn.DyT):
            model.set_submodule(name, PlainDyT(module))
    return model


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> float:
    losses = []
    for batch, targets in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        loss = nn.functional.cross_entropy(model(batch), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def train(epochs: int, device: str | torch.device) -> list[tuple[float, float]]:
    """Each epoch's mean loss, with hopkern and with the plain formula."""
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device)[:, None] / 4 - 1
    labels = torch.tensor(digits.target, device=device)

    model = hopkern.nn.convert_norms(VisionTransformer()).to(device)
    models = model, with_plain_formula(model)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-3) for each in models]

    history = []
    print("epoch   hopkern     plain")
    for epoch in range(1, epochs + 1):
        order = torch.randperm(len(images) - HELD_OUT).to(device)
        ours, plain = (
            train_epoch(each, optimizer, images[order], labels[order])
            for each, optimizer in zip(models, optimizers, strict=True)
        )
        print(f"{epoch:5}  {ours:8.5f}  {plain:8.5f}")
        history.append((ours, plain))

    with torch.no_grad():
        right = model.eval()(images[-HELD_OUT:]).argmax(1) == labels[-HELD_OUT:]
    print(f"accuracy on {HELD_OUT} held-out images: {right.float().mean():.1%}")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    train(**vars(parser.parse_args()))
