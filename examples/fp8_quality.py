"""Converts a pretrained model to FP8 in each scheme, and reports what that costs in quality.

    python examples/fp8_quality.py vision [--model NAME_OR_FOLDER]
    python examples/fp8_quality.py language [--model NAME_OR_FOLDER] [--text FILE]

vision    the mean cosine of DINOv2's features to the fp32 model's, on scikit-image's photographs
language  perplexity, by default on the Python language reference that ships with Python

Static input scales are calibrated on other photographs, or other text, than are measured.
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModel, AutoModelForCausalLM, AutoTokenizer

import hopkern

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WINDOW = 256  # tokens
VARIANTS = [("tensor", True), ("tensor", False), ("channel", False), ("block", False)]

# The model, its calibration batches, and how to score it.
Task = tuple[nn.Module, list[Tensor], Callable[[nn.Module], float]]


def vision(name: str) -> Task:
    from skimage import data

    photographs = [data.rocket(), data.coffee(), data.astronaut(), data.chelsea()]
    processor = AutoImageProcessor.from_pretrained(name)
    pixels = processor(photographs, return_tensors="pt").pixel_values.to(DEVICE)
    calibration, measured = pixels.chunk(2)
    model = AutoModel.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    exact = model(measured).last_hidden_state

    def cosine(model: nn.Module) -> float:
        features = model(measured.bfloat16()).last_hidden_state.float()
        return torch.cosine_similarity(features, exact, dim=-1).mean().item()

    return model.bfloat16(), [calibration.bfloat16()], cosine


def language(name: str, text: str, windows: int) -> Task:
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    needed = 2 * windows * WINDOW
    if len(tokens) < needed:
        raise ValueError(f"the text must have {needed} tokens, got {len(tokens)}")
    rows = torch.tensor(tokens[:needed], device=DEVICE).view(-1, 1, WINDOW)
    calibration, measured = rows.chunk(2)

    def perplexity(model: nn.Module) -> float:
        return torch.stack([model(row, labels=row).loss for row in measured]).mean().exp().item()

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    return model, list(calibration), perplexity


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["vision", "language"])
    parser.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, to measure")
    arguments = parser.parse_args()
    if arguments.windows < 1:
        parser.error(f"--windows must be at least 1, got {arguments.windows}")
    try:
        if arguments.task == "vision":
            model, calibration, score = vision(arguments.model or "facebook/dinov2-small")
        else:
            text = (
                arguments.text.read_text("utf-8-sig") if arguments.text else topics["specialnames"]
            )
            name = arguments.model or "HuggingFaceTB/SmolLM2-135M-Instruct"
            model, calibration, score = language(name, text, arguments.windows)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(f"{'weights':10}{'input':10}{score.__name__}")
    print(f"{'bf16':10}{'bf16':10}{score(model):.4f}")
    for scheme, static in VARIANTS:
        converted = copy.deepcopy(model)
        hopkern.quantize(converted, scheme=scheme, calibration=calibration if static else None)
        print(f"{scheme:10}{'static' if static else 'dynamic':10}{score(converted):.4f}")


if __name__ == "__main__":
    main()
