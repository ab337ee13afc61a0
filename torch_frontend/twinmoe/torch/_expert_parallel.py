"""Expert parallelism."""

from torch import Tensor
from twinmoe import _expert_parallel
from twinmoe._expert_parallel import Dispatched, FusedBuffer, Options
from twinmoe._weights import Experts, Lora
from twinmoe.torch._binding import call
from twinmoe.torch._group import Group, GroupName, eager_if


def expert_parallel_moe(
    x: Tensor,
    experts: Experts[Tensor],
    ids: Tensor,
    weights: Tensor,
    group: GroupName,
    mode: str = "low_latency",
    *,
    activations: str | None = None,
    batch_invariant: bool = False,
    max_tokens: int | None = None,
    padding: Tensor | None = None,
    buffer: FusedBuffer | None = None,
    lora: Lora[Tensor] | None = None,
) -> Tensor:
    """`moe` for this rank's tokens, over the experts of all ranks. Every rank must call it.

    Args:
        experts: this rank's share. Rank r holds the ids from r * experts.num_experts on.
        group: a process group, or None for the default one.
        mode: "low_latency", "high_throughput", "all_gather" or "fused".
        activations: as in `moe`. Tokens are quantized before they travel.
        batch_invariant: also makes a token's bits independent of the number of ranks.
        max_tokens: the most that any rank has. Without it the ranks compare their counts, for
            which the host waits, and compiled code needs them equal.
        padding: bool [T], the tokens to leave out.
        buffer: from `fused_buffer`, for "fused". Its `max_tokens` is then the default, so
            give a smaller one where it is far too large.
        lora: the adapters of this rank's experts. Not for "fused".
    """
    options = Options(mode, activations, batch_invariant, max_tokens, buffer)
    run = eager_if(mode == "high_throughput", _expert_parallel.moe)
    return run(call, Group(group, x), x, experts, ids, weights, padding, options, lora)


def dispatch(
    x: Tensor,
    experts: Experts[Tensor],
    ids: Tensor,
    weights: Tensor,
    group: GroupName,
    mode: str = "low_latency",
    *,
    activations: str | None = None,
    batch_invariant: bool = False,
    max_tokens: int | None = None,
    padding: Tensor | None = None,
) -> Dispatched[Tensor]:
    """The first half of `expert_parallel_moe`: sends tokens to their experts' ranks."""
    options = Options(mode, activations, batch_invariant, max_tokens)
    run = eager_if(mode == "high_throughput", _expert_parallel.dispatch)
    return run(call, Group(group, x), x, experts, ids, weights, padding, options)


def combine(outputs: Tensor, dispatched: Dispatched[Tensor], group: GroupName) -> Tensor:
    """The last half: returns weighted `outputs`, shaped like `dispatched.x`, and sums them."""
    ragged = getattr(dispatched, "_sizes", None) is not None
    run = eager_if(ragged, _expert_parallel.combine)
    return run(call, Group(group, outputs), outputs, dispatched)
