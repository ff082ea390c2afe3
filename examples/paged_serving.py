"""Serves a language model from a paged KV cache, and compares its tokens with transformers'.

    python examples/paged_serving.py [--model NAME_OR_FOLDER] [--new-tokens N]

Three requests share the pages of one system prompt. Prompts are read in chunks, so one batch mixes
long rows with the one-token rows of requests that already generate. It suits Llama-like models.
"""

import argparse
import sys
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import hopkern

PAGE_SIZE = 8
CHUNK = 12  # the most tokens that one request adds to a batch
SYSTEM = "You are a geography teacher. Answer each question correctly, in one short sentence."
QUESTIONS = [
    "What is the capital of France?",
    "Which river flows through Cairo, and into which sea does it empty at the end of its course?",
    "Name the largest ocean.",
]


@dataclass
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    length: int  # of `tokens`, once it is finished
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of `tokens` are in the cache

    def slots(self, start: int, stop: int) -> list[int]:
        return [self.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(start, stop)]


@dataclass
class Batch:
    caches: Tensor  # [layers, 2, pages, PAGE_SIZE, KV heads, head size]
    qo_indptr: Tensor
    kv_indptr: Tensor
    kv_indices: Tensor  # the slots of the cached tokens
    new_slots: Tensor  # those that the new tokens will take


def paged_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, batch: Batch, **options: Any
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, with `[1, heads, tokens, head size]` tensors."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    k_cache, v_cache = batch.caches[layer.layer_idx]
    indices = batch.qo_indptr, batch.kv_indptr, batch.kv_indices
    out = hopkern.extend_attention(
        q, k, v, k_cache, v_cache, *indices, causal=True, scale=options["scaling"]
    )
    k_cache.flatten(0, 1)[batch.new_slots] = k
    v_cache.flatten(0, 1)[batch.new_slots] = v
    return out[None], None


class Server:
    def __init__(self, model: Any, pages: int) -> None:
        config = model.config
        shape = (config.num_hidden_layers, 2, pages, PAGE_SIZE, config.num_key_value_heads)
        head_size = model.model.layers[0].self_attn.head_dim
        self.model = model
        self.caches = torch.empty(*shape, head_size, dtype=model.dtype, device=model.device)
        self.free_pages = list(range(pages))

    def step(self, requests: list[Request]) -> None:
        """One forward pass over the next chunk of each request."""
        chunks = [r.tokens[r.cached : r.cached + CHUNK] for r in requests]
        positions, new_slots = [], []
        for request, chunk in zip(requests, chunks, strict=True):
            stop = request.cached + len(chunk)
            while len(request.pages) * PAGE_SIZE < stop:
                request.pages.append(self.free_pages.pop())
            positions += range(request.cached, stop)
            new_slots += request.slots(request.cached, stop)
        batch = Batch(
            self.caches,
            qo_indptr=self.tensor([0, *accumulate(map(len, chunks))]),
            kv_indptr=self.tensor([0, *accumulate(r.cached for r in requests)]),
            kv_indices=self.tensor([slot for r in requests for slot in r.slots(0, r.cached)]),
            new_slots=self.tensor(new_slots),
        )
        logits = self.model(
            self.tensor([token for chunk in chunks for token in chunk])[None],
            position_ids=self.tensor(positions)[None],
            logits_to_keep=batch.qo_indptr[1:] - 1,
            use_cache=False,
            batch=batch,
        ).logits[0]
        for request, chunk, token in zip(requests, chunks, logits.argmax(-1).tolist(), strict=True):
            request.cached += len(chunk)
            if request.cached == len(request.tokens) < request.length:
                request.tokens.append(token)

    def tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.model.device)


def serve(model: Any, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
    """Greedy continuations. The whole pages that all prompts begin with are computed once."""
    AttentionInterface.register("paged_example", paged_attention)
    model.set_attn_implementation("paged_example")
    server = Server(model, pages=sum((len(p) + new_tokens) // PAGE_SIZE + 1 for p in prompts))
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    common = list(takewhile(lambda tokens: len(set(tokens)) == 1, columns))
    shared = len(common) // PAGE_SIZE * PAGE_SIZE
    prefix = Request(prompts[0][:shared], shared)
    while prefix.cached < shared:
        server.step([prefix])
    requests = [Request([*p], len(p) + new_tokens, [*prefix.pages], shared) for p in prompts]
    while unfinished := [request for request in requests if len(request.tokens) < request.length]:
        server.step(unfinished)
    print(f"{len(prompts)} requests share {len(prefix.pages)} pages of {PAGE_SIZE} tokens.")
    return [request.tokens[-new_tokens:] for request in requests]


def compare(model: Any, prompt: list[int], answer: list[int]) -> str | None:
    """How `answer` relates to transformers' greedy one. None if it is wrong."""
    model.set_attn_implementation("sdpa")
    tokens = torch.tensor([prompt + answer[:-1]], device=model.device)
    logits = model(tokens).logits[0, len(prompt) - 1 :]
    best = logits.amax(dim=-1)
    shortfall = best - logits[range(len(answer)), answer]
    if (shortfall == 0).all():
        return "the same tokens as transformers"
    is_tie = shortfall <= 4 * torch.finfo(logits.dtype).eps * best.abs()
    return "the same as transformers, but for a tie within rounding" if is_tie.all() else None


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=12)
    arguments = parser.parse_args()
    if arguments.new_tokens < 1:
        parser.error(f"--new-tokens must be at least 1, got {arguments.new_tokens}")

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    except OSError as error:
        parser.error(str(error))
    system = {"role": "system", "content": SYSTEM}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    answers = serve(model, prompts, arguments.new_tokens)
    verdicts = [compare(model, *pair) for pair in zip(prompts, answers, strict=True)]
    for question, answer, verdict in zip(QUESTIONS, answers, verdicts, strict=True):
        text = tokenizer.decode(answer).partition(tokenizer.eos_token)[0]
        print(f"{question}\n  {text!r}: {verdict or 'NOT what transformers gives'}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
