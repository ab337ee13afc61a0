"""Expert parallelism."""

import jax
from twinmoe import _expert_parallel
from twinmoe._expert_parallel import Dispatched, FusedBuffer, Options
from twinmoe._weights import Experts, Lora
from twinmoe.jax._binding import call
from twinmoe.jax._group import Group, GroupName


def expert_parallel_moe(
    x: jax.Array,
    experts: Experts[jax.Array],
    ids: jax.Array,
    weights: jax.Array,
    group: GroupName,
    mode: str = "low_latency",
    *,
    activations: str | None = None,
    batch_invariant: bool = False,
    max_tokens: int | None = None,
    padding: jax.Array | None = None,
    buffer: FusedBuffer | None = None,
    lora: Lora[jax.Array] | None = None,
) -> jax.Array:
    """`moe` for this rank's tokens, over the experts of all ranks. Every rank must call it.

    Args:
        experts: this rank's share. Rank r holds the ids from r * experts.num_experts on.
        group: the name of a mesh axis of the surrounding `shard_map`, or a tuple of them.
        mode: "low_latency", "high_throughput", "all_gather" or "fused".
        activations: as in `moe`. Tokens are quantized before they travel.
        batch_invariant: also makes a token's bits independent of the number of ranks.
        max_tokens: the tokens to leave room for on each rank; by default T.
        padding: bool [T], the tokens to leave out.
        buffer: from `fused_buffer`, for "fused". Its `max_tokens` is then the default, so
            give a smaller one where it is far too large.
        lora: the adapters of this rank's experts. Not for "fused".
    """
    options = Options(mode, activations, batch_invariant, max_tokens, buffer)
    return _expert_parallel.moe(
        call, Group(group), x, experts, ids, weights, padding, options, lora
    )


def dispatch(
    x: jax.Array,
    experts: Experts[jax.Array],
    ids: jax.Array,
    weights: jax.Array,
    group: GroupName,
    mode: str = "low_latency",
    *,
    activations: str | None = None,
    batch_invariant: bool = False,
    max_tokens: int | None = None,
    padding: jax.Array | None = None,
) -> Dispatched[jax.Array]:
    """The first half of `expert_parallel_moe`: sends tokens to their experts' ranks."""
    options = Options(mode, activations, batch_invariant, max_tokens)
    return _expert_parallel.dispatch(call, Group(group), x, experts, ids, weights, padding, options)


def combine(outputs: jax.Array, dispatched: Dispatched[jax.Array], group: GroupName) -> jax.Array:
    """The last half: returns weighted `outputs`, shaped like `dispatched.x`, and sums them."""
    return _expert_parallel.combine(call, Group(group), outputs, dispatched)
