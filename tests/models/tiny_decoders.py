"""A tiny model of each family of decoders."""

import torch
import transformers

from models.tiny_qwen import CONFIG, multimodal_qwen, weaken_gates

DENSE = {name: x for name, x in CONFIG.items() if not name.startswith(("linear_", "layer_"))}
DENSE |= {
    "num_hidden_layers": 2,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
HYBRID = CONFIG | {"num_hidden_layers": 2, "layer_types": CONFIG["layer_types"][:2]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
HYBRID |= {"linear_value_head_dim": 64}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
EXPERTS |= {"output_router_logits": True, "router_aux_loss_coef": 0.5}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "llama": DENSE | {"attention_bias": True, "mlp_bias": True},
    "qwen3": DENSE | WINDOW,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS,
    "qwen3_next": HYBRID | EXPERTS | {"decoder_sparse_step": 2},
}


def decoder(family, auto=transformers.AutoModelForCausalLM, **options):
    """In training mode, with norms and biases that are not neutral."""
    if family == "multimodal":
        model = multimodal_qwen()
    else:
        config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | options)
        model = weaken_gates(auto.from_config(config))
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith(".bias"):
            parameter.data += torch.randn_like(parameter) / 4
    return model.train()


def all_fused(model, blocks):
    """Whether each layer ran as blocks, or as a checkpoint."""
    layers = sum(blocks.count(name) for name in ("DeltaNet", "AfterAttention", "Checkpoint"))
    return layers >= model.config.get_text_config().num_hidden_layers
