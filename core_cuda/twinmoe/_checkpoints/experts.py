"""Settles the one form in which all of a layer's experts are packed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.matrix import Matrix
from twinmoe._checkpoints.sources import Computed, Source
from twinmoe._specs import Spec
from twinmoe._weights.identity import Identity
from twinmoe._weights.packing import Form, Stored

# The gate if there is one, up and down.
Projections = list[Stored[Source]]

_BANKS = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredExperts:
    """Each expert's arrays, and the options of `pack_experts`.

    Attributes:
        dtypes: of the first matrix's codes and scales.
        quantize: the arrays are plain weights, still to be quantized to `format`.
        down_groups: which of the groups that quantizing gives down to keep.
        identity, input_scales, input_scales_unread: become those of `Experts`.
    """

    projections: list[Projections]
    format: str
    group_size: int | None
    layout: str
    down_form: Form
    dtypes: list[str | None]
    hidden_size: int
    intermediate_size: int
    hidden_act: str
    clamp: float | None
    weight_inputs: bool = False
    sliced: bool = False
    quantize: bool = False
    down_groups: NDArray[np.int32] | None = None
    identity: Identity | None = None
    input_scales: NDArray[np.float32] | None = None
    input_scales_unread: bool = False

    def take(self, indices: Sequence[int]) -> "StoredExperts":
        scales = None if self.input_scales is None else self.input_scales[list(indices)]
        projections = [self.projections[index] for index in indices]
        identity = None if self.identity is None else self.identity[list(indices)]
        return replace(self, projections=projections, identity=identity, input_scales=scales)


def _check_dtype(source: Source | None, other: Source | None) -> None:
    if source and other and source.spec.dtype != other.spec.dtype:
        raise ValueError(
            f"{source.label} is {source.spec.dtype}, but others are {other.spec.dtype}; "
            "mixing is not supported"
        )


def check_biases(matrix: Matrix, model: Matrix) -> None:
    if (matrix.stored.bias is None) != (model.stored.bias is None):
        lacking, having = (model, matrix) if matrix.stored.bias else (matrix, model)
        assert having.stored.bias
        raise ValueError(
            f"{lacking.stored.codes.label}'s bias is missing, though there is "
            f"{having.stored.bias.label}"
        )


def _check_alike(matrix: Matrix, model: Matrix) -> None:
    if (matrix.format, matrix.group_size) != (model.format, model.group_size):
        raise ValueError(
            f"{matrix.stored.codes.label} is {matrix.format} with group size {matrix.group_size}, "
            f"but its gate is {model.format} with {model.group_size}; they must be alike"
        )
    check_biases(matrix, model)
    for source, other in zip(matrix.stored, model.stored, strict=True):
        _check_dtype(source, other)


def settle_format(matrices: Sequence[Matrix]) -> tuple[str, bool]:
    """The format, and whether it does without the zero points that are stored."""
    centred = all(matrix.centred for matrix in matrices)
    return matrices[0].format.removesuffix("_asym" if centred else ""), centred


def spread_over_banks(order: NDArray[Any], group_size: int | None) -> NDArray[Any]:
    """Sorts each group's columns by their bank of shared memory, from which a GPU gathers them.

    A thread takes consecutive ones, so those that a warp reads together then rarely share a bank.
    """
    groups = np.arange(len(order)) // (group_size or len(order))
    keys = (groups * _BANKS + order // 2 % _BANKS).astype(np.uint16)  # 16 bits get a radix sort
    return order[np.argsort(keys, kind="stable")]


def to_stored(
    matrix: Matrix, centred: bool, ordered: Sequence[Matrix], gathered: bool = True
) -> Stored[Source]:
    """The matrix's arrays, with the orders of the `ordered` matrices. Down's are not `gathered`."""
    columns = matrix.shape[1]

    def orders() -> list[NDArray[Any]]:
        found = [np.arange(columns) if each.order is None else each.order for each in ordered]
        return [spread_over_banks(o, matrix.group_size) for o in found] if gathered else found

    stored = matrix.stored._replace(zeros=None) if centred else matrix.stored
    if not ordered:
        return stored
    spec = Spec((len(ordered), columns), "int32")
    return stored._replace(order=Computed(stored.codes.label, spec, orders))


def _same_order(first: Matrix, second: Matrix) -> bool:
    if first.order is None or second.order is None:
        return first.order is second.order
    return np.array_equal(first.order, second.order)


def settle(experts: list[list[Matrix]], hidden_act: str, clamp: float | None) -> StoredExperts:
    """One expert that needs zero points or an order gives them to all."""
    model, down_model = experts[0][0], experts[0][-1]
    for *gate_up, down in experts:
        for matrix in gate_up:
            _check_alike(matrix, model)
        _check_alike(down, down_model)

    if down_model.format == model.format:
        _check_dtype(down_model.stored.codes, model.stored.codes)

    def settle_like(model: Matrix) -> tuple[str, bool]:
        return settle_format([m for expert in experts for m in expert if m.format == model.format])

    (format, centred), (down_format, down_centred) = map(settle_like, (model, down_model))
    apart = not all(_same_order(expert[0], expert[-2]) for expert in experts)
    orders = 2 if apart else int(any(expert[0].order is not None for expert in experts))
    down_orders = int(any(expert[-1].order is not None for expert in experts))
    projections = [
        [
            to_stored(first, centred, [first, *up][:orders]),
            *(to_stored(matrix, centred, []) for matrix in up),
            to_stored(down, down_centred, [down][:down_orders], gathered=False),
        ]
        for first, *up, down in experts
    ]
    return StoredExperts(
        projections=projections,
        format=format,
        group_size=model.group_size,
        layout=model.layout,
        down_form=Form(down_format, down_model.group_size, down_model.layout),
        dtypes=[each.spec.dtype if each else None for each in model.stored[:2]],
        hidden_size=model.shape[1],
        intermediate_size=model.shape[0],
        hidden_act=hidden_act,
        clamp=clamp,
    )
