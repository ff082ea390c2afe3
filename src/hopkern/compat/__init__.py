"""Other libraries' signatures on hopkern's operators, a module for each library."""

from hopkern.compat import aiter, fla, flash_attn, flashrt, liger, sglang

__all__ = ["aiter", "fla", "flash_attn", "flashrt", "liger", "sglang"]
