"""A prompt's pass into an empty cache, from the weights that the steps use.

A short prompt is bound by the host, and this spares it the modules, their masks and their cache.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hopkern.blocks.decoding import layers
from hopkern.blocks.decoding.loop import Decoder, KeyValues, Recurrence
from hopkern.blocks.decoding.products import Input, multiply
from hopkern.blocks.weights import AttentionWeights, DeltaWeights
from hopkern.ops.attention.args import AttentionArgs, Rows
from hopkern.ops.attention.operators import attention
from hopkern.ops.conv import ConvArgs, causal_conv
from hopkern.ops.delta_rule.args import RuleArgs
from hopkern.ops.delta_rule.operators import gated_delta_rule


def run(
    decoder: Decoder, tokens: Tensor, padding: Tensor | None, cos: Tensor, sin: Tensor
) -> tuple[Tensor, list[KeyValues | Recurrence]]:
    """The last token's logits in fp32, and each layer's cache.

    `tokens` is `[batch, length]`, `padding` is `[batch]`, and the angles `[batch, length, pairs]`.
    """
    state = _Pass(tokens, padding, cos.flatten(0, 1), sin.flatten(0, 1))
    x = functional.embedding(tokens.flatten(), decoder.embedding)
    for (mixer, mlp), scale in zip(decoder.layers, decoder.scales, strict=True):
        assert mlp is not None
        mix = state.recur if scale is None else partial(state.attend, scale)
        x = layers.mlp(layers.mixer(x, mixer, mix, state.keeps), mlp)
    last = Input(x[state.length - 1 :: state.length], decoder.norm)
    logits = x.new_empty(state.batch, len(decoder.head.weight.values), dtype=torch.float32)
    return multiply(last, (decoder.head,), out=logits), state.caches


class _Pass:
    def __init__(self, tokens: Tensor, padding: Tensor | None, cos: Tensor, sin: Tensor) -> None:
        self.batch, self.length = tokens.shape
        self.caches: list[KeyValues | Recurrence] = []
        self._angles, self.keeps, self._rows = (cos, sin), None, None
        if padding is not None:
            places = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
            starts, lengths = places[:, 0] + padding, self.length - padding
            self.keeps = (places >= starts[:, None]).view(-1, 1)
            self._rows = Rows(starts, lengths, starts, lengths)

    def attend(self, scale: float, weights: AttentionWeights, *qkv: Tensor) -> Tensor:
        q, k, v = layers.turn(weights, qkv, *self._angles)
        shape = self.batch, self.length, -1, weights.head_size
        self.caches.append(cache := KeyValues(k.view(shape), v.view(shape), scale))
        if self._rows is not None:
            return attention(AttentionArgs(q, k, v, scale, causal=True, rows=self._rows))["out"]
        args = AttentionArgs(q.view(shape), cache.keys, cache.values, scale, causal=True)
        return attention(args)["out"].flatten(0, 1)

    def recur(self, weights: DeltaWeights, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
        batch, length, size = self.batch, self.length, weights.key_size
        (channels, _, taps), heads = weights.conv.shape, a.shape[1]
        values = heads * weights.out_norm.weight.shape[0]
        keys = (channels - values) // 2
        mixed = causal_conv(ConvArgs(qkv, weights.conv.squeeze(1), length))["out"]
        q, k, v = mixed.split_with_sizes((keys, keys, values), 1)
        args = RuleArgs(
            q.view(batch, length, -1, size),
            k.view(batch, length, -1, size),
            v.view(batch, length, heads, -1),
            a.view(batch, length, heads),
            b.view(batch, length, heads),
            weights.a_log,
            weights.dt_bias,
            normalize_qk=True,
            sigmoid_beta=True,
            return_state=True,
        )
        results, history = gated_delta_rule(args), qkv.view(batch, length, channels).mT
        history = (
            history[..., -taps:] if length >= taps else functional.pad(history, (taps - length, 0))
        )
        self.caches.append(Recurrence(history.contiguous(), results["final_state"]))
        return results["out"].flatten(0, 1)
