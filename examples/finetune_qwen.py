"""Fine-tunes Qwen3.5 with LoRA on a UTF-8 text file.

    python examples/finetune_qwen.py book.txt [--model NAME_OR_FOLDER] [--out FOLDER] [--stock]

Needs transformers and peft. With --stock it takes the same steps without hopkern.
"""

import argparse
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import hopkern


def train(model: torch.nn.Module, text: torch.Tensor, arguments: argparse.Namespace) -> None:
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=arguments.learning_rate)
    for step in range(1, arguments.steps + 1):
        began = time.perf_counter()
        first = int(torch.randint(len(text) - arguments.tokens + 1, ()))
        ids = text[None, first : first + arguments.tokens]
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}, {1e3 * (time.perf_counter() - began):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="Qwen/Qwen3.5-0.8B", help="a hub name or a folder")
    parser.add_argument("--out", type=Path, help="a new folder for the adapters")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=4096, help="in each step")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched")
    arguments = parser.parse_args()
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

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model.gradient_checkpointing_enable()
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(model.to(device), lora).train()
    if not arguments.stock:
        print(hopkern.patch(model))
    train(model, torch.tensor(ids, device=device), arguments)
    if arguments.out:
        model.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
