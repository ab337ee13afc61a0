"""The layer's stages one by one, for callers who put work of their own between them."""

from twinmoe import _ops
from twinmoe._declare import Call
from twinmoe._functional.layer import expert_arguments
from twinmoe._weights import Array, Experts


def group_tokens(
    call: Call[Array], x: Array, ids: Array, num_experts: int, apart: bool = False
) -> tuple[Array, Array, Array]:
    """`apart` sorts a second time, so that counts and rows are not mapped or sharded with x."""
    if x is None:
        raise TypeError("x must be an array, not None")
    grouped, counts, rows = call(_ops.group_tokens, (ids, x), (num_experts,))
    if apart:
        _, counts, rows = call(_ops.group_tokens, (ids, None), (num_experts,))
    return grouped, counts, rows


def grouped_matmul(
    call: Call[Array],
    x: Array,
    experts: Experts[Array],
    counts: Array,
    projection: str,
    batch_invariant: bool,
) -> Array:
    arrays, options = expert_arguments(experts, None, batch_invariant)
    return call(_ops.grouped_matmul, (x, counts, *arrays), (*options, projection))[0]


def combine_tokens(call: Call[Array], outputs: Array, rows: Array, weights: Array | None) -> Array:
    return call(_ops.sum_rows, (outputs, rows, weights, None, None, None), (False,))[0]
