"""Writes FP8 checkpoints with other libraries, and compares their perplexity with hopkern's.

    python examples/fp8_checkpoints.py [FORMAT ...] [--model NAME_OR_FOLDER] [--tokens 1024]

Needs compressed-tensors, torchao or nvidia-modelopt, for their formats. Each checkpoint is loaded
with `from_pretrained`, and scored on the CPU before and after `hopkern.patch`, on the language
reference that ships with Python. Static input scales are calibrated on other text than is measured.
"""

import argparse
import copy
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import hopkern

WINDOW = 256  # tokens


def linears(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: x for name, x in modules if type(x) is nn.Linear and name != "lm_head"}


def write_transformers(model: Any, folder: Path, batches: list[Tensor], **options: Any) -> None:
    """Calls its quantizer on padded matrices, since it skips those that a block does not divide."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head"], **options)
    quantizer: Any = SimpleNamespace(quantization_config=config)
    state = model.state_dict()
    for name, layer in linears(model).items():
        key, (rows, columns) = f"{name}.weight", layer.weight.shape
        padded = nn.functional.pad(state[key], (0, -columns % 128, 0, -rows % 128))
        state |= Fp8Quantize(quantizer).convert({key: padded})
        state[key] = state[key][:rows, :columns].contiguous()
    model.config.quantization_config = config
    model.save_pretrained(folder, state_dict=state)


def calibrate_compressed_tensors(model: Any, batches: list[Tensor], scheme: Any, **options: Any):
    """Sets the scales from the largest values, as llm-compressor's default observers do."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    layers, largest = linears(model).values(), {}

    def record(layer: nn.Module, args: tuple[Tensor]) -> None:
        largest[layer] = max(largest.get(layer, 0), args[0].abs().max().item())

    if isinstance(scheme, str):
        scheme = ct.preset_name_to_scheme(scheme, ["Linear"])
    is_static = scheme.input_activations and scheme.input_activations.dynamic is False
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    for batch in batches if is_static else ():
        model(batch)
    for hook in hooks:
        hook.remove()

    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"], **options)
    ct.apply_quantization_config(model, config, show_progress=False)
    for layer in layers:
        weight, args = layer.weight.data, scheme.weights
        if args.strategy == "block":
            amax = nn.functional.max_pool2d(
                weight.abs()[None], args.block_structure, ceil_mode=True
            )
            layer.weight_scale.data = amax[0] / 448
        elif args.strategy == "channel":
            layer.weight_scale.data = weight.abs().amax(1, keepdim=True) / 448
        else:
            layer.weight_scale.data = compute_dynamic_scales_and_zp(weight, args, layer)[0]
        if is_static:
            layer.input_scale.data.fill_(largest[layer] / 448)
        layer.quantization_status = ct.QuantizationStatus.FROZEN


def write_compressed_tensors(model: Any, folder: Path, batches: list[Tensor], scheme: Any) -> None:
    from compressed_tensors.compressors import ModelCompressor

    calibrate_compressed_tensors(model, batches, scheme)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def write_torchao(model: Any, folder: Path, batches: list[Tensor], per: str | None) -> None:
    """`per` is the granularity of the scales, or None to quantize the weights alone."""
    from torchao import quantization as ao

    granularity = {"tensor": ao.PerTensor(), "row": ao.PerRow()}.get(per)
    kind = ao.Float8WeightOnlyConfig(set_inductor_config=False)
    if per:
        kind = ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=granularity, set_inductor_config=False
        )
    model.save_pretrained(folder / "plain")
    config = transformers.TorchAoConfig(kind)
    with mock.patch.object(ao.quant_api, "_check_hardware_support"):  # Rounding needs no GPU.
        model = type(model).from_pretrained(folder / "plain", quantization_config=config)
    model.save_pretrained(folder)


def write_modelopt(model: Any, folder: Path, batches: list[Tensor]) -> Any:
    """Returns ModelOpt's simulation of the checkpoint, which transformers alone cannot load."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda model: [model(batch) for batch in batches])
    export_hf_checkpoint(copy.deepcopy(model), export_dir=folder)
    return model


FORMATS: dict[str, Callable[[Any, Path, list[Tensor]], Any]] = {
    "transformers-block": write_transformers,
    "transformers-ue8m0": partial(write_transformers, scale_fmt="ue8m0"),
    "compressed-static": partial(write_compressed_tensors, scheme="FP8"),
    "compressed-dynamic": partial(write_compressed_tensors, scheme="FP8_DYNAMIC"),
    "torchao-tensor": partial(write_torchao, per="tensor"),
    "torchao-row": partial(write_torchao, per="row"),
    "torchao-weights": partial(write_torchao, per=None),
    "modelopt": write_modelopt,
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024, help=f"to measure, {WINDOW} at a time")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"each FORMAT must be one of {', '.join(FORMATS)}, got {min(unknown)}")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(topics["specialnames"], verbose=False).input_ids
    if not 2 <= arguments.tokens <= (most := len(tokens) - WINDOW):
        parser.error(f"--tokens must be 2 to {most}, got {arguments.tokens}")
    calibration = torch.tensor([tokens[: min(WINDOW, arguments.tokens)]])
    measured = torch.tensor([tokens[WINDOW : WINDOW + arguments.tokens]]).split(WINDOW, 1)

    def perplexity(model: Any) -> float:
        losses = [
            nn.functional.cross_entropy(model(x).logits[0, :-1].float(), x[0, 1:], reduction="none")
            for x in measured
        ]
        return torch.cat(losses).mean().exp().item()

    def load(name: str | Path) -> Any:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    print(f"{'format':20}{'library':>10}{'hopkern':>10}{'layers':>8}")
    if not arguments.formats:
        print(f"{'bf16':20}{perplexity(load(arguments.model)):10.4f}")
    for name in arguments.formats or FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            simulated = FORMATS[name](load(arguments.model), Path(folder), [calibration])
            # PyTorch has no product with a scale for each row on a CPU.
            theirs = math.nan if name == "torchao-row" else perplexity(simulated or load(folder))
            model = load(folder)
            hopkern.patch(model)
            count = sum(isinstance(layer, hopkern.nn.FP8Linear) for layer in model.modules())
            print(f"{name:20}{theirs:10.4f}{perplexity(model):10.4f}{count:8}", flush=True)


if __name__ == "__main__":
    main()
