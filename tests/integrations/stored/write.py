"""Calls `save_pretrained` as the installed hopkern does, for later versions: `write.py FOLDER`."""

import sys
from pathlib import Path

import torch
import transformers as tf

import hopkern

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}

if __name__ == "__main__":
    torch.manual_seed(0)
    ids, pixels = torch.arange(8)[None], torch.randn(1, 3, 4, 4)
    for kind in ("tensor", "channel", "block", "DyT", "Derf"):
        if kind in ("channel", "Derf"):  # transformers saves a ViT's tensors under other names.
            model, x = tf.ViTModel(tf.ViTConfig(**SIZES, image_size=4, patch_size=2)), pixels
        else:
            model, x = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, vocab_size=8)), ids
        if kind in ("DyT", "Derf"):
            hopkern.nn.convert_norms(model, into=getattr(hopkern.nn, kind), alpha_init_value=0.7)
        else:
            hopkern.quantize(model, scheme=kind, calibration=[x] if kind == "tensor" else None)
        folder = Path(sys.argv[1], kind)
        model.eval().save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        with torch.no_grad(), hopkern.backend("reference"):
            torch.save((x, model(x)[0], model.state_dict()), folder / "expected.pt")
