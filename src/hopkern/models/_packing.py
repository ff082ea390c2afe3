"""Documents packed end to end. Offsets count through the batch, and none spans two rows."""

import torch
from torch import Tensor

# The keywords under which a model hands its layers the offsets, and the positions that they imply.
OFFSETS, POSITIONS = "hopkern_document_offsets", "hopkern_document_positions"


def document_offsets(position_ids: Tensor) -> Tensor | None:
    """The offsets of the documents in `[batch, tokens]` positions, or None if each row is one.

    As in transformers, a document starts wherever a position does not follow the one before.
    """
    starts = torch.diff(position_ids, prepend=position_ids[:, :1]) != 1
    offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().squeeze(1)
    if not torch.compiler.is_compiling() and offsets.shape[0] <= position_ids.shape[0] + 1:
        return None
    return offsets


def document_indices(offsets: Tensor, tokens: int) -> Tensor:
    """The document of each token. Tokens past the last offset form one more."""
    rows = torch.arange(tokens, device=offsets.device)
    return torch.bucketize(rows, offsets[1:].long(), right=True)


def document_positions(offsets: Tensor, tokens: int) -> Tensor:
    """Each token's place in its document."""
    return torch.arange(tokens, device=offsets.device) - offsets[document_indices(offsets, tokens)]


def varlen_keywords(offsets: Tensor, batch: int, tokens: int) -> dict[str, Tensor | int]:
    """How transformers tells a varlen attention kernel of the documents, and of any rest."""
    closed = torch.nn.functional.pad(offsets.int(), (0, 1), value=batch * tokens)
    lengths = {"max_length_q": tokens, "max_length_k": tokens}
    return {"cu_seq_lens_q": closed, "cu_seq_lens_k": closed, **lengths}
