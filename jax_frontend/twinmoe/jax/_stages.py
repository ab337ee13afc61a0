"""The layer's stages one by one, for callers who put work of their own between them."""

import jax
from twinmoe._functional import stages as _stages
from twinmoe._weights import Experts
from twinmoe.jax._binding import call


def group_tokens(
    x: jax.Array, ids: jax.Array, num_experts: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Copies each token of `x` [T, H] once for each of its `ids` [T, k], sorted stably by expert.

    Returns:
        grouped: [T * k, H]. Rows past the sum of the counts are unspecified.
        counts: int32 [E].
        rows: int32 [T, k], each slot's row, or -1 for an id outside [0, E).
    """
    return _stages.group_tokens(call, x, ids, num_experts, apart=True)


def grouped_matmul(
    x: jax.Array,
    experts: Experts[jax.Array],
    counts: jax.Array,
    projection: str,
    *,
    batch_invariant: bool = False,
) -> jax.Array:
    """Multiplies each expert's `counts` consecutive rows of `x` by its weights, and adds the bias.

    `projection` is "gate_up", from [rows, H] to [rows, 2I] with the gate's half first ([rows, I]
    where there is no gate), or "down", from [rows, I] to [rows, H].
    """
    return _stages.grouped_matmul(call, x, experts, counts, projection, batch_invariant)


def combine_tokens(
    outputs: jax.Array, rows: jax.Array, weights: jax.Array | None = None
) -> jax.Array:
    """Sums each token's `rows` [T, k] of `outputs`, times `weights` [T, k], in float32."""
    return _stages.combine_tokens(call, outputs, rows, weights)
