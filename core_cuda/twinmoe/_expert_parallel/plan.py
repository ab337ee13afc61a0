"""The way of tokens to their experts' ranks, and of the outputs back.

With fixed shapes a token cannot skip a rank that does not need it, so two modes gather all tokens.
A rank answers with one sum for each token. That sum would depend on which experts share a rank, so
`batch_invariant` has it answer for each slot, and the token's owner adds them as `moe` would.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Generic

from twinmoe import _ops
from twinmoe._declare import Call
from twinmoe._expert_parallel.gradients import Answering, Sending, send_back, sum_by_sender
from twinmoe._expert_parallel.group import Group, split_rank
from twinmoe._expert_parallel.terms import EXCESS, Terms, Tokens
from twinmoe._functional.layer import find_recipe
from twinmoe._weights import STATIC, Array, Experts


@dataclass(frozen=True, eq=False, kw_only=True)
class Dispatched(Generic[Array]):
    """The tokens for this rank's experts, and the way back for `combine`.

    Attributes:
        x, weights: for `moe_batched` in low_latency mode, and otherwise for `moe`.
        counts: for `moe_batched`, or None.
        ids: for `moe`, numbering this rank's experts from 0, or None.
    """

    x: Array = field(repr=False)
    weights: Array = field(repr=False)
    counts: Array | None = field(default=None, repr=False)
    ids: Array | None = field(default=None, repr=False)
    # Each own slot's row among the answers, and each received slot's row in the batches.
    _answer_rows: Array = field(repr=False)
    _batch_rows: Array | None = field(default=None, repr=False)
    _failed: Array = field(repr=False)  # whether the ranks' statements did not fit
    _sizes: Array | None = field(default=None, repr=False)  # from `Group.gather_sizes`
    _unsent_ids: Array | None = field(default=None, repr=False)  # of too many tokens
    _per_slot: bool = field(repr=False, metadata=STATIC)


def rows_per_token(terms: Terms) -> int:
    """In one expert's batch. Repeated ids share a row, unless weights apply before the expert."""
    return terms.top_k if terms.weight_inputs else 1


def send(
    call: Call[Array],
    group: Group[Array],
    tokens: Tokens,
    experts: Experts[Array],
    terms: Terms,
    capacity: int | None,
    keep_global_scale: bool,
) -> Dispatched[Array]:
    # Only a trace gets here with too many tokens. Its graph raises before the first collective.
    excess = terms.has_excess()
    x, ids, weights, padding = (a if a is None or not excess else a[:0] for a in tokens)
    recipe, input_scales = find_recipe(experts, terms.activations)
    ragged, batched = terms.mode == "high_throughput", terms.mode == "low_latency"
    per_slot, merge_repeats = terms.batch_invariant, batched and not terms.weight_inputs
    traced, known = split_rank(group)
    # Without max_tokens, compiled torch code has no fixed rows to spread a statement over.
    spread = 0 if ragged else (terms.max_tokens if group.exact else capacity) or 1
    seat = experts._identity, traced
    shared = known, group.size, group.monitor(), spread
    stated = (
        terms.mode,
        terms.format,
        terms.intermediate_size,
        terms.hidden_act,
        terms.clamp,
        terms.weight_inputs,
    )

    try:
        message, answer_rows, counts = call(
            _ops.pack_tokens,
            (group.detach(x), ids, group.detach(weights), padding, input_scales, *seat),
            (*shared, capacity, recipe, ragged, per_slot, merge_repeats, *stated),
        )
    except Exception:
        group.excuse(terms, capacity)
        raise
    slots, sizes = 1 if ragged and per_slot else terms.top_k, None
    if ragged:
        sizes = group.gather_sizes(counts)
        message = group.exchange(message, sizes, group.size * x.shape[0] * (terms.top_k // slots))
    else:
        message = group.all_gather(message)

    unjudged = None if group.exact else sizes
    layout = slots, per_slot, rows_per_token(terms) if batched else None
    x, weights, places, counts, failed = call(
        _ops.unpack_tokens,
        (message, unjudged, None if keep_global_scale else input_scales, *seat),
        (*shared, *layout, recipe, terms.hidden_size, terms.dtype),
    )
    batch_rows = places if batched else None
    if not excess:
        pull = Sending(call, group, terms.num_experts, per_slot, merge_repeats)
        kept = answer_rows, batch_rows, sizes, failed, ids, group.detach(tokens.weights)
        x, weights = group.tie((x, weights), (tokens.x, tokens.weights), pull, kept)
    return Dispatched(
        x=x,
        weights=weights,
        counts=counts if batched else None,
        ids=None if batched else places,
        _answer_rows=answer_rows,
        _batch_rows=batch_rows,
        _failed=failed,
        _sizes=sizes,
        _unsent_ids=tokens.ids if excess else None,
        _per_slot=per_slot,
    )


def answer(
    call: Call[Array],
    group: Group[Array],
    outputs: Any,
    dispatched: Dispatched[Any],
    addend: Array | None,
    padding: Array | None,
) -> Array:
    rows, sizes, per_slot = dispatched._answer_rows, dispatched._sizes, dispatched._per_slot
    outputs = sum_by_sender(call, outputs, dispatched._batch_rows, per_slot)
    answers = send_back(group, group.detach(outputs), rows, sizes, per_slot)
    if dispatched._unsent_ids is not None:
        return group.refuse(answers, dispatched._unsent_ids, EXCESS)
    (answers,) = group.tie((answers,), (outputs,), Answering(group, outputs.shape[0]), (sizes,))
    (y,) = call(_ops.sum_rows, (answers, rows, None, addend, padding, dispatched._failed), (False,))
    group.confirm()
    return y


def answer_nans(call: Call[Array], group: Group[Array], dispatched: Dispatched[Any]) -> None:
    """For a rank that is about to raise, though it has taken tokens that the others wait for."""
    group.note_error()
    if not group.records():
        answer(call, group, dispatched.x * math.nan, dispatched, None, None)


def estimate_fill(group: Group[Array], terms: Terms) -> float:
    """The share of the received slots, or of the batches' rows, that uniform routing would use."""
    if terms.mode == "low_latency":
        return min(1.0, terms.top_k / (group.size * terms.num_experts * rows_per_token(terms)))
    if terms.mode == "all_gather" or not group.exact:
        return 1 / group.size
    if terms.batch_invariant:
        return 1.0
    reached: float = 1 - (1 - 1 / group.size) ** terms.top_k
    return min(1.0, 1 / (group.size * reached))
