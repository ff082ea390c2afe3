"""Other libraries' signatures on hopkern's operators, a module for each library."""

from hopkern.compat import (
    aiter,
    fla,
    flash_attn,
    flash_attn_interface,
    flashrt,
    liger,
    sglang,
    vllm,
)

__all__ = [
    "aiter",
    "fla",
    "flash_attn",
    "flash_attn_interface",
    "flashrt",
    "liger",
    "sglang",
    "vllm",
]
