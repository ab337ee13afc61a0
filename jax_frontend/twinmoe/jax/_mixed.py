"""Experts in mixed formats are reshaped on the way to the ops, which eager JAX does by a copy."""

from collections.abc import Callable
from typing import Any

import jax
from twinmoe._functional import layer as _layer
from twinmoe._weights import MixedExperts
from twinmoe.jax._arguments import describe_all

Layer = Callable[..., jax.Array]

_COMPILED: dict[Layer, Layer] = {
    _layer.moe: jax.jit(_layer.moe, static_argnums=(0, 5, 6, 10, 11)),
    _layer.moe_block: jax.jit(_layer.moe_block, static_argnums=(0, 3, 4)),
}


def jit_if_mixed(layer: Layer, experts: object, **tokens: Any) -> Layer:
    """`tokens` are checked first, since jit would narrow them without a word."""
    if not isinstance(experts, MixedExperts):
        return layer
    describe_all({name: array for name, array in tokens.items() if array is not None})
    return _COMPILED[layer]
