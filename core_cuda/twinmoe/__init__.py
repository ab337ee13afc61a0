"""Quantized mixture-of-experts kernels. Import `twinmoe.torch` or `twinmoe.jax` to use them."""

from twinmoe._weights import Block, Experts, Router, Weight

__all__ = ["Block", "Experts", "Router", "Weight"]
