"""Out of the packed layout, on the device that holds the weights, over a frontend's `call`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from twinmoe import _ops
from twinmoe._declare import Call, Op, Option
from twinmoe._specs import Spec, check_choice
from twinmoe._weights import Array, Experts, MixedExperts, Packed, Weight
from twinmoe._weights.formats import HIDDEN_ACTS
from twinmoe._weights.mixed import join_parts, list_parts
from twinmoe._weights.packing import Stored


def _run_on_each(
    call: Call[Array], op: Op, weights: Experts[Array] | Weight[Array]
) -> Iterator[tuple[str, Packed[Array], int, tuple[Array, ...]]]:
    """Each matrix's name, the arrays that hold it, its place among theirs, and the op's results."""
    if isinstance(weights, Weight):
        sizes = weights.out_features, weights.in_features
        held: Any = [(["weight"], weights._packed, weights.format, None, *sizes)]
    elif isinstance(weights, Experts):
        check_choice("hidden_act", weights.hidden_act, HIDDEN_ACTS)
        hidden, intermediate = weights.hidden_size, weights.intermediate_size
        raised = ["gate", "up"] if HIDDEN_ACTS[weights.hidden_act] else ["up"]
        # Gate's and up's rows are packed in the order in which down takes its columns.
        held = [
            (raised, weights._gate_up, weights.format, weights._down.order, intermediate, hidden),
            (["down"], weights._down, weights.down_format, None, hidden, intermediate),
        ]
    else:
        raise TypeError(f"experts must be of type Experts or Weight, not {type(weights).__name__}")
    for names, packed, format, row_order, rows, columns in held:
        for part, name in enumerate(names):
            options = format, packed.group_size, rows, columns, part, len(names)
            yield name, packed, part, call(op, (*packed.arrays(), row_order), options)


def dequantize_each(
    call: Call[Array], weights: Experts[Array] | Weight[Array]
) -> Iterator[tuple[str, Array]]:
    """One matrix at a time, with the names of `unpack`."""
    for name, _, _, made in _run_on_each(call, _ops.dequantize, weights):
        yield name, made[0]


def dequantize(
    call: Call[Array], experts: Experts[Array] | Weight[Array], concatenate: Any = np.concatenate
) -> Any:
    """Gate (or None), up and down of `Experts`; the one matrix of a `Weight`."""
    if isinstance(experts, MixedExperts):
        parts = zip(*(dequantize(call, part) for part, _ in list_parts(experts)), strict=True)
        return tuple(
            None if each[0] is None else join_parts(concatenate, experts, each) for each in parts
        )
    found: dict[str, Any] = dict(dequantize_each(call, experts))
    if isinstance(experts, Weight):
        return found["weight"][0]
    return found.get("gate"), found["up"], found["down"]


def unpack(call: Call[Array], weights: Experts[Array] | Weight[Array]) -> dict[str, Stored[Array]]:
    """The "gate" if there is one, "up" and "down" of `Experts`, or the "weight" of a `Weight`.

    It undoes `pack_experts` or `pack_weight` without loss. The orders are the weights' own arrays.
    """
    matrices = _run_on_each(call, _ops.unpack, weights)
    return {name: _as_stored(packed, part, made) for name, packed, part, made in matrices}


def unpack_matrices(
    call: Call[Array], packed: Packed[Array], format: str, shape: tuple[int, int], parts: int
) -> Iterator[Stored[Array]]:
    """Those that were packed as one, with their rows in the plain order."""
    for part in range(parts):
        options = format, packed.group_size, *shape, part, parts
        yield _as_stored(packed, part, call(_ops.unpack, (*packed.arrays(), None), options))


def _as_stored(packed: Packed[Array], part: int, made: tuple[Array, ...]) -> Stored[Array]:
    pairs = zip(packed.arrays()[:-1], made, strict=True)
    arrays = [None if old is None else new for old, new in pairs]
    return Stored._make([*arrays, None if part else packed.order])


def _apply_rule(
    op: Op, operands: tuple[Spec | None, ...], options: tuple[Option, ...], /
) -> tuple[Spec, ...]:
    return op.rule(*operands, *options)


def describe(weights: Experts[Spec] | Weight[Spec]) -> dict[str, Stored[Spec]]:
    """The shapes and dtypes of what `unpack` gives."""
    return unpack(_apply_rule, weights)
