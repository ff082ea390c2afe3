"""transformers' Qwen3.5: the gated delta rule, and documents packed into one row."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import force_accelerate_hooks
from transformers.masking_utils import (
    create_causal_mask,
    create_recurrent_attention_mask,
    packed_sequence_mask_function,
)
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    apply_mask_to_padding_states,
    causal_conv1d_fn,
    causal_conv1d_update,
)

from hopkern import _native
from hopkern.compat.fla import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from hopkern.models._fusable import keeps_dtype
from hopkern.models._packing import (
    OFFSETS,
    POSITIONS,
    document_indices,
    document_offsets,
    document_positions,
    varlen_keywords,
)
from hopkern.models._qwen3_5_training import SILU, CausalLM, DecoderLayer
from hopkern.models._replacement import Replacement
from hopkern.ops import decoder


class GatedDeltaNet(Replacement):
    """The linear-attention block. The rule takes raw gates and shared key heads as they are."""

    replaces = "Qwen3_5GatedDeltaNet"
    change = "gated delta rule"
    needs = (
        *("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "norm"),
        *("conv1d", "conv_kernel_size", "activation", "A_log", "dt_bias", "layer_idx"),
        *("key_dim", "value_dim", "head_k_dim", "head_v_dim"),
    )
    knows = ("num_k_heads", "num_v_heads")

    @force_accelerate_hooks("conv1d")
    def forward(
        self: Any,
        hidden_states: Tensor,
        cache_params: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        shape = hidden_states.shape
        cache, offsets = cache_params, kwargs.get(OFFSETS)
        x = apply_mask_to_padding_states(hidden_states, attention_mask)
        if offsets is not None:
            x = x.reshape(1, -1, shape[-1])
        resumes = cache is not None and cache.has_previous_state(self.layer_idx, state_idx=0)
        decodes = resumes and x.shape[1] == 1

        mixed = self.in_proj_qkv(x)
        if offsets is not None:
            mixed = self._convolve_documents(mixed, offsets)
        else:
            mixed = self._convolve(mixed, cache, decodes)
        q, k, v = mixed.split([self.key_dim, self.key_dim, self.value_dim], dim=-1)

        rule = fused_recurrent_gated_delta_rule if decodes else chunk_gated_delta_rule
        out, state = rule(
            q.unflatten(-1, (-1, self.head_k_dim)),
            k.unflatten(-1, (-1, self.head_k_dim)),
            v.unflatten(-1, (-1, self.head_v_dim)),
            g=self.in_proj_a(x),
            beta=self.in_proj_b(x),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            use_qk_l2norm_in_kernel=True,
            initial_state=cache.layers[self.layer_idx].recurrent_states[0] if resumes else None,
            output_final_state=cache is not None,
            cu_seqlens=offsets,
        )
        if cache is not None:
            cache.update_recurrent_state(state, self.layer_idx)

        gate = self.in_proj_z(x).reshape(-1, self.head_v_dim)
        out = self.norm(out.reshape(-1, self.head_v_dim), gate)
        result: Tensor = self.out_proj(out.reshape(*shape[:2], self.value_dim))
        return result

    def _convolve(self: Any, mixed: Tensor, cache: Any, decodes: bool) -> Tensor:
        """The causal convolution and its activation, from and to [batch, tokens, channels]."""
        tokens = mixed.shape[1]
        weight, bias = self.conv1d.weight.squeeze(1), self.conv1d.bias
        steps = decodes and not cache.layers[self.layer_idx].record_past
        history = cache.layers[self.layer_idx].conv_states[0] if steps else None
        if history is not None and self._has_step_kernel(mixed, history):
            out = torch.empty_like(mixed)
            decoder.causal_conv_step(mixed[:, 0], weight, history, out[:, 0])
            return out
        mixed = mixed.transpose(1, 2)
        if history is not None:
            mixed = causal_conv1d_update(mixed, history, weight, bias, self.activation)
        elif cache is not None:
            width = self.conv_kernel_size
            mixed = cache.update_conv_state(mixed, self.layer_idx, conv_kernel_size=width)
            mixed = causal_conv1d_fn(mixed, weight, bias, activation=self.activation)[..., -tokens:]
        else:
            mixed = causal_conv1d_fn(mixed, weight, bias, activation=self.activation)
        # One transposition here lets the rule read q, k and v in place.
        return mixed.transpose(1, 2).contiguous()

    def _has_step_kernel(self: Any, mixed: Tensor, history: Tensor) -> bool:
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not keeps_dtype(mixed):
            return False
        fits = history.dtype == mixed.dtype and history.shape[-1] == self.conv_kernel_size
        is_plain = self.conv1d.bias is None and self.activation in SILU
        return bool(fits and is_plain and not _native.hopper_obstacle(mixed.device))

    def _convolve_documents(self: Any, mixed: Tensor, offsets: Tensor) -> Tensor:
        """`_convolve` with enough zeros between documents that none reaches the next."""
        tokens, gap = mixed.shape[1], self.conv_kernel_size - 1
        rows = torch.arange(tokens, device=mixed.device)
        rows = rows + gap * document_indices(offsets.to(mixed.device), tokens)
        spaced = mixed.new_zeros(1, tokens + gap * offsets.shape[0], mixed.shape[2])
        result: Tensor = self._convolve(spaced.index_copy(1, rows, mixed), None, False)
        return result.index_select(1, rows)


class TextModel(Replacement):
    """Finds packed documents once a step, and keeps both kinds of layer within them."""

    replaces = "Qwen3_5TextModel"
    change = "packed documents"
    needs = ("config", "embed_tokens")
    knows = ("layers", "norm", "rotary_emb")

    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        tokens = inputs_embeds if input_ids is None else input_ids
        offsets = kwargs.get("cu_seq_lens_q")
        if offsets is None and attention_mask is None and past_key_values is None:
            offsets = _offsets_from_positions(position_ids, tokens)
        if offsets is not None and tokens is not None:
            if past_key_values is not None:
                raise ValueError("past_key_values must be None with cu_seq_lens_q, got a cache")
            if inputs_embeds is None:
                input_ids, inputs_embeds = None, self.embed_tokens(input_ids)
            attention_mask = self._document_masks(inputs_embeds, attention_mask, offsets)
            use_cache = False  # One cache row cannot hold several documents' states.
            batch, length = tokens.shape[:2]
            kwargs |= {OFFSETS: offsets, POSITIONS: document_positions(offsets, batch * length)}
            kwargs |= varlen_keywords(offsets, batch, length)
        return super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )

    def _document_masks(self: Any, embeddings: Tensor, mask: Any, offsets: Tensor) -> Any:
        if isinstance(mask, dict):
            return mask
        if mask is None and self.config._attn_implementation == "hopkern":
            return {"full_attention": None, "linear_attention": None}  # The offsets are enough.
        batch, tokens = embeddings.shape[:2]
        documents = document_indices(offsets.to(embeddings.device), batch * tokens)
        same_document = packed_sequence_mask_function(documents.view(batch, tokens))
        arguments = (self.config, embeddings, mask, None)
        full = create_causal_mask(*arguments, and_mask_function=same_document)
        if isinstance(full, Tensor) and full.ndim == 2:
            # Given a padding mask, transformers' flash-attn path ignores the offsets.
            raise ValueError("attention_mask must hide nothing with cu_seq_lens_q and flash-attn")
        linear = create_recurrent_attention_mask(*arguments)
        return {"full_attention": full, "linear_attention": linear}


def _offsets_from_positions(position_ids: Tensor | None, tokens: Tensor | None) -> Tensor | None:
    if position_ids is None or tokens is None:
        return None
    if position_ids.ndim == 3:
        # Of multimodal positions, only the text row, the first of four, counts tokens.
        if position_ids.shape[0] != 4:
            return None
        position_ids = position_ids[0]
    return document_offsets(position_ids.expand(tokens.shape[:2]))


REPLACEMENTS = (GatedDeltaNet, TextModel, DecoderLayer, CausalLM)
