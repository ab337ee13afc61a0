"""twinmoe for JAX. The functions run eagerly and under jit, vmap, scan and shard_map."""

import jax
from twinmoe import _layer, _packing
from twinmoe._weights import Block, Experts, Router
from twinmoe.jax import _arguments
from twinmoe.jax._binding import call as _call
from twinmoe.jax._load import load_block

__all__ = [
    "Block",
    "Experts",
    "Router",
    "dequantize",
    "load_block",
    "moe",
    "moe_block",
    "quantize_experts",
    "route",
]


def route(x: jax.Array, router: Router[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Chooses experts for x [T, H]. Returns int32 ids and float32 weights, both [T, k]."""
    return _layer.route(_call, x, router)


def moe(
    x: jax.Array,
    experts: Experts[jax.Array],
    ids: jax.Array,
    weights: jax.Array,
    activations: str | None = None,
    batch_invariant: bool = False,
) -> jax.Array:
    """Returns the weighted sum of each token's experts, in the shape and dtype of x.

    Args:
        x: [T, H], in bfloat16 or float16.
        experts: from `load_block` or `quantize_experts`.
        ids: [T, k]. An id outside [0, E) contributes zero.
        weights: [T, k].
        activations: must be None, which keeps the dtype of x.
        batch_invariant: makes each token's bits independent of the other tokens.
    """
    return _layer.moe(_call, x, experts, ids, weights, activations, batch_invariant)


def moe_block(
    x: jax.Array,
    block: Block[jax.Array],
    activations: str | None = None,
    batch_invariant: bool = False,
) -> jax.Array:
    """Runs the router, the routed experts and the shared expert. The options are those of `moe`."""
    return _layer.moe_block(_call, x, block, activations, batch_invariant)


def quantize_experts(
    gate: jax.Array, up: jax.Array, down: jax.Array, format: str, group_size: int | None = None
) -> Experts[jax.Array]:
    """Quantizes and packs gate [E, I, H], up [E, I, H] and down [E, H, I].

    A `group_size` of None gives one scale per row.
    """
    _arguments.check_devices([("gate", gate), ("up", up), ("down", down)])
    return _packing.quantize_experts(_call, _arguments.spec_of, gate, up, down, format, group_size)


def dequantize(experts: Experts[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns gate [E, I, H], up [E, I, H] and down [E, H, I], exactly, in float32."""
    return _packing.dequantize(_call, experts)
