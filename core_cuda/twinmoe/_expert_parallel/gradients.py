"""The way of gradients back through the exchanges of `plan`, each of which is linear.

These functions are the `pull` of `Group.tie`. They send no statements, as the forward pass has
compared the ranks. If that failed, the gradient of the answers is NaN, as is all that follows
from it, and that of x.
"""

from typing import Any, NamedTuple

from twinmoe import _ops
from twinmoe._declare import Call
from twinmoe._expert_parallel.group import Group
from twinmoe._ops.exchange import most_trips


def sum_by_sender(call: Call[Any], values: Any, batch_rows: Any, per_slot: bool) -> Any:
    """From rows in the experts' batches to one for each token that arrived, or each slot."""
    if batch_rows is None:
        return values
    flat = values.reshape(-1, values.shape[2])
    summed = batch_rows.reshape(-1, 1) if per_slot else batch_rows
    # An owner reads only the answers it expects, but per slot those include merged repeats.
    return call(_ops.sum_rows, (flat, summed, None, None, None, None), (not per_slot,))[0]


def send_back(group: Group[Any], values: Any, rows: Any, sizes: Any, per_slot: bool) -> Any:
    """To the ranks that own the tokens, whose `rows` then name each slot's answer."""
    if sizes is None:
        return group.all_to_all(values)
    each = most_trips(rows.shape[1], group.size, per_slot)
    return group.exchange(values, sizes.T, rows.shape[0] * each)


class Answering(NamedTuple):
    """Reverses `send_back`, which was given so many `rows`."""

    group: Group[Any]
    rows: int

    def __call__(self, kept: tuple[Any, ...], d_answers: Any) -> tuple[Any]:
        (sizes,) = kept
        if sizes is None:
            return (self.group.all_to_all(d_answers),)
        return (self.group.exchange(d_answers, sizes, self.rows),)


class Sending(NamedTuple):
    """Reverses the dispatch. The gradient of x takes the way of the experts' outputs."""

    call: Call[Any]
    group: Group[Any]
    experts_each: int
    per_slot: bool
    merged: bool  # whether a token's first slot for an expert took the weights of its others

    def __call__(self, kept: tuple[Any, ...], d_rows: Any, d_weights: Any) -> tuple[Any, Any]:
        rows, batch_rows, sizes, failed, ids, weights = kept
        call, group, _, per_slot, _ = self
        d_rows = sum_by_sender(call, d_rows, batch_rows, per_slot)
        answers = send_back(group, d_rows, rows, sizes, per_slot)
        (dx,) = call(_ops.sum_rows, (answers, rows, None, None, None, failed), (False,))

        if batch_rows is not None:
            d_weights = group.take(d_weights.reshape(-1), batch_rows, d_weights)
        d_weights = d_weights.reshape(-1, 1) if per_slot else d_weights
        answers = send_back(group, d_weights, rows, sizes, per_slot).reshape(-1)
        return dx, group.take(answers, self._find(rows, ids), weights)

    def _find(self, rows: Any, ids: Any) -> Any:
        """Where each slot's gradient lies among the answers, or -1."""
        slots = (ids * 0 + 1).cumsum(1) - 1

        def first_with_same(keys: Any) -> Any:
            return ((keys[:, :, None] == keys[:, None]).cumsum(2) == 0).sum(2)

        own = first_with_same(ids) if self.merged else slots
        if self.per_slot:
            return _pick(rows, own, slots)
        # One row answers all of a token's slots on a rank, and counts as the first one's.
        row = _pick(rows, first_with_same(ids // self.experts_each), slots)
        return (row >= 0) * (row * ids.shape[1] + own + 1) - 1


def _pick(values: Any, chosen: Any, slots: Any) -> Any:
    """values[t, chosen[t, j]], in a way that both frameworks spell alike."""
    return ((chosen[:, :, None] == slots[:, None]) * values[:, None]).sum(2)
