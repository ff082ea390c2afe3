"""`generate_batch` gives what `generate` gives for each prompt alone."""

from unittest import mock

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from hopkern.integrations.transformers import paged
from integrations.tiny import DECODERS, decoders


def generate_batch(model, prompts, **options):
    """Few tokens a step, so that prompts are split, and prefill is mixed with decoding."""
    generation = GenerationConfig(
        max_new_tokens=8, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, **options)
    results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def random_prompts():
    return [torch.randint(3, 97, (length,)).tolist() for length in (3, 21, 9, 40)]


@pytest.mark.parametrize("name", DECODERS)
def test_each_prompt_gets_its_own_tokens(name):
    (ours, eager), prompts = decoders(name), random_prompts()
    options = {"max_new_tokens": 8, "min_new_tokens": 0, "do_sample": False, "eos_token_id": -1}
    expected = [eager.generate(torch.tensor([x]), **options)[0, len(x) :].tolist() for x in prompts]
    with mock.patch.object(paged, "extend_attention", wraps=paged.extend_attention) as in_place:
        assert generate_batch(ours, prompts) == expected
    assert in_place.called == (name != "mistral")  # All of whose layers slide.
    assert ours.config._attn_implementation == "hopkern"


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_on_the_gpu_each_token_is_eagers_best_or_nearly(name, graphs):
    (ours, eager), prompts = decoders(name), random_prompts()
    found = generate_batch(ours.to("cuda", torch.float16), prompts, use_cuda_graph=graphs)
    assert [len(tokens) for tokens in found] == [8] * len(prompts)
    for prompt, tokens in zip(prompts, found, strict=True):
        logits = eager(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(8), tokens]).max() < 0.05
