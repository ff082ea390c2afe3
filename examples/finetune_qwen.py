"""Fine-tunes Qwen3.5, Qwen3 or Llama with LoRA on a UTF-8 text file.

    python examples/finetune_qwen.py book.txt [--model NAME_OR_FOLDER] [--out FOLDER] [--stock]

Needs transformers and peft. With --stock it takes the same steps without hopkern.

Under torchrun, each process trains on its own passages, with DDP, or with FSDP2 given --fsdp.
On two machines of eight GPUs, run this on both, with the first one's address for FIRST:

    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST:29400 \\
        examples/finetune_qwen.py book.txt --fsdp --out adapters
"""

import argparse
import os
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import hopkern

RANK, PROCESSES = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def parallelize(model: torch.nn.Module, device: torch.device, shards: bool) -> torch.nn.Module:
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    if not shards:
        return DistributedDataParallel(model)
    for layer in model.get_decoder().layers:  # A smaller unit would keep the layer unfused.
        fully_shard(layer)
    return fully_shard(model)


def train(model: torch.nn.Module, text: torch.Tensor, arguments: argparse.Namespace) -> None:
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=arguments.learning_rate)
    for step in range(1, arguments.steps + 1):
        began = time.perf_counter()
        first = int(torch.randint(len(text) - arguments.tokens + 1, (PROCESSES,))[RANK])
        ids = text[None, first : first + arguments.tokens]
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if RANK == 0:
            value, seconds = loss.item(), time.perf_counter() - began
            print(f"step {step}: loss {value:.4f}, {1e3 * seconds:.0f} ms")


def save(model: torch.nn.Module, folder: Path) -> None:
    adapters = None
    if distributed.is_initialized():  # Every process takes part in gathering the shards.
        options = StateDictOptions(full_state_dict=True, ignore_frozen_params=True)
        adapters = get_model_state_dict(model, options=options)
    if RANK == 0:
        model.save_pretrained(folder, state_dict=adapters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="Qwen/Qwen3.5-0.8B", help="a hub name or a folder")
    parser.add_argument("--out", type=Path, help="a new folder for the adapters")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=4096, help="in each step")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched")
    parser.add_argument("--fsdp", action="store_true", help="under torchrun, shard the model")
    arguments = parser.parse_args()
    is_parallel = distributed.is_torchelastic_launched()
    if arguments.fsdp and not is_parallel:
        parser.error("--fsdp needs torchrun")
    if arguments.out and arguments.out.exists():
        parser.error(f"--out must be a new folder, but {arguments.out} exists")

    try:
        words = arguments.text.read_text(encoding="utf-8-sig")
        ids = AutoTokenizer.from_pretrained(arguments.model)(words, verbose=False).input_ids
        if not 2 <= arguments.tokens <= len(ids):
            parser.error(f"--tokens must be from 2 to the text's {len(ids)}")
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    except UnicodeDecodeError:
        parser.error(f"{arguments.text} is not UTF-8")
    except OSError as error:
        parser.error(str(error))

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model.gradient_checkpointing_enable()
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(model.to(device), lora).train()
    if not arguments.stock:
        report = hopkern.patch(model)
        if RANK == 0:
            print(report)
    trained = parallelize(model, device, arguments.fsdp) if is_parallel else model
    train(trained, torch.tensor(ids, device=device), arguments)
    if arguments.out:
        save(model, arguments.out)
    if is_parallel:
        distributed.barrier()
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
