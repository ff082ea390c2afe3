"""`attn_implementation="hopkern"`, beside transformers' own "eager"."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel

import hopkern
from integrations.tiny import DECODERS, SIZES, assert_same, decoders, packing, pair, prompts
from models.compare import assert_as_close_as_stock


@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_logits(device, name, padding):
    ours, eager = (model.to(device, torch.bfloat16) for model in decoders(name))
    batch = prompts(padding, device)
    models = ours, copy.deepcopy(eager).float(), eager
    assert_as_close_as_stock(models, lambda model: [model(**batch).logits[:, padding:]])


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("name", DECODERS)
def test_generate(name, padding, cache):
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, **prompts(padding)}
    ours, eager = (model.generate(**options) for model in decoders(name))
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-3, atol=1e-3)


def test_gradients_reach_the_sinks():
    batch, gradients = prompts(0), []
    for model in decoders("gpt_oss"):
        model(**batch, labels=batch["input_ids"]).loss.backward()
        gradients.append([p.grad for p in model.model.layers[0].self_attn.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_encoders_with_padding_and_a_position_bias(name):
    models = pair(AutoConfig.for_model(name, **SIZES), AutoModel)
    batch = prompts(7)
    if name == "t5":
        batch["decoder_input_ids"] = batch["input_ids"][:, -5:]
    torch.testing.assert_close(*(model(**batch)[0] for model in models), rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_it_is_hopkern_that_runs():
    with hopkern.backend("hopper"), pytest.raises(RuntimeError, match="cannot run on the hopper"):
        decoders("llama")[0](**prompts(0))


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_prompt_with_holes_and_in_chunks(cache):
    batch = prompts(3)
    batch["attention_mask"][:, 11:13] = False
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "prefill_chunk_size": 8, **batch}
    assert_same(*(model.generate(**options).logits for model in decoders("gemma2")))


@pytest.mark.parametrize("checkpoints", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize("name", ["mistral", "gpt2"])  # GPT-2 passes its mask by position.
def test_gradients_with_padding(name, checkpoints):
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    models = (
        decoders(name)
        if name in DECODERS
        else pair(AutoConfig.for_model(name, **SIZES, **dropouts))
    )
    batch, gradients = prompts(7), []
    for model in models:
        if checkpoints:
            model.gradient_checkpointing_enable(checkpoints)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            logits = model.train()(**batch, use_cache=False).logits
        logits[batch["attention_mask"]].square().mean().backward()
        gradients.append([p.grad for p in model.parameters()])
    assert_same(*gradients)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@torch.no_grad()
def test_a_callers_own_mask_is_obeyed_as_it_is(dtype):
    (ours, eager), ids = decoders("mistral"), prompts(0)["input_ids"][:1]
    visible = (torch.rand(1, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    additive = torch.where(visible, torch.randn(()), -1e30)
    found = ours(ids, attention_mask=visible if dtype == torch.bool else additive, **packing(8, 12))
    assert_same(found.logits, eager(ids, attention_mask=additive, **packing(8, 12)).logits)


@pytest.mark.parametrize("edit", ["read", "in place", "through a view"])
@torch.inference_mode()
def test_a_mask_that_other_code_uses_is_eagers(edit):
    def hook(module, args, kwargs):
        mask = kwargs["attention_mask"]
        seen.append(mask + 0)
        if edit == "in place":
            mask[..., 9] = -1e30
        elif edit == "through a view":
            mask[:, 0, :, 9].fill_(-1e30)

    seen, models, batch = [], decoders("mistral"), prompts(7)
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    assert_same(*(model(**batch).logits[:, 7:] for model in models))
    assert torch.equal(*seen)


def test_a_keyword_that_would_change_the_result_is_an_error():
    with pytest.raises(ValueError, match="no `indices`"):
        decoders("llama")[0](**prompts(0), indices=torch.zeros(2, 20, 4))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if torch.is_tensor(out):
            self.elements = max(self.elements, out.untyped_storage().nbytes() // out.element_size())
        return out


@pytest.mark.parametrize("case", ["padded", "holes", "offsets", "positions", "offsets and holes"])
@pytest.mark.parametrize("name", ["llama", "mistral", "modernbert"])
@torch.no_grad()
def test_memory_is_linear_in_the_length(name, case):
    if name != "llama" and case == "offsets and holes":
        pytest.skip("with a window too, the mask is written out")
    tokens, options = 1024, {"use_cache": False}
    model = pair(AutoConfig.for_model(name, **SIZES, num_key_value_heads=1), AutoModel)[0]
    model.config.sliding_window = 16
    if case == "padded" or "holes" in case:
        options["attention_mask"] = torch.arange(tokens)[None] != (0 if case == "padded" else 40)
    if "offsets" in case:
        options |= packing(*[32] * 32)
    if case == "positions":
        options["position_ids"] = packing(*[32] * 32)["position_ids"]
    with LargestTensor() as largest:
        model(torch.randint(3, 97, (1, tokens)), **options)
    assert largest.elements < tokens * tokens // 2


@pytest.mark.parametrize("case", ["padded", "packed", "each layer"])
def test_compiled(case):
    torch.compiler.reset()
    (ours, eager), batch = decoders("gemma2"), prompts(7) | {"use_cache": False}
    expected = eager(batch["input_ids"][:1, 7:], position_ids=torch.arange(7, 20)[None]).logits
    if case == "packed":
        batch = {"input_ids": batch["input_ids"][:1], "cu_seq_lens_q": torch.tensor([0, 7, 20])}
    for module in ours.model.layers if case == "each layer" else [ours]:
        module.compile(backend="aot_eager", fullgraph=True)
    found = ours(**batch).logits[:1, 7:]
    assert_same(found, expected)
    weights = [model.model.layers[0].self_attn.k_proj.weight for model in (ours, eager)]
    pairs = zip((found, expected), weights, strict=True)
    assert_same(*(torch.autograd.grad(out.square().mean(), weight) for out, weight in pairs))


def test_compiled_decoding_compiles_once():
    torch.compiler.reset()
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": "static", **prompts(7)}
    (ours, eager), graphs = decoders("llama"), []
    compiled = torch.compile(
        ours.forward, backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    ours.forward = functools.wraps(ours.forward)(lambda **kwargs: compiled(**kwargs))
    assert_same(ours.generate(**options).logits, eager.generate(**options).logits)
    assert len(graphs) == 2  # The prompt's, and the steps'.


@torch.no_grad()
def test_exported():
    ours, eager = decoders("mistral")
    program = torch.export.export(ours, (), prompts(0) | {"use_cache": False})
    batch = prompts(7) | {"use_cache": False}
    assert_same(program.module()(**batch).logits[:, 7:], eager(**batch).logits[:, 7:])
