"""Cuts experts along I, so that the shards' outputs sum to the whole, and dense layers likewise."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.experts import Projections, StoredExperts
from twinmoe._checkpoints.layer import StoredLayer
from twinmoe._checkpoints.matrix import Matrix, largest_group, take_groups
from twinmoe._checkpoints.mixed import StoredMixed, mix
from twinmoe._checkpoints.sources import Computed, Source, read, window
from twinmoe._specs import Spec
from twinmoe._weights import identity as _identity
from twinmoe._weights.cuts import Extent
from twinmoe._weights.formats import FORMATS, FP8_BLOCK_ROWS, GROUP_STEP, WIDTH_STEP, ceil_div
from twinmoe._weights.packing import Stored


def measure_channels(experts: StoredExperts) -> Extent:
    return Extent(experts.intermediate_size, experts.down_form.group_size)


def measure_side(matrix: Matrix, side: int) -> Extent:
    return Extent(matrix.shape[side], matrix.group_size if side else None)


def _channels_to_read(experts: StoredExperts, start: int, width: int) -> range:
    whole, step = experts.intermediate_size, WIDTH_STEP
    if any(down.order for *_, down in experts.projections):
        return range(whole)  # consecutive sorted channels lie anywhere
    if experts.quantize:
        # A scale must see every weight that it covers, to come out as in the whole layer.
        if experts.group_size is None or FORMATS[experts.format].has_global_scales:
            return range(whole)
        step = max(experts.group_size, FP8_BLOCK_ROWS if experts.format == "fp8_block" else 1)
    return range(start - start % step, min(ceil_div(start + width, step) * step, whole))


def _cut_codes(codes: Source, layout: str, side: int, kept: range, whole: int) -> Source:
    """Keeps some of the `whole` rows, which are side 0, or columns."""
    axis = side if layout == "rows" else 1 - side
    per_element = whole // codes.spec.shape[axis]
    return window(codes, axis, slice(kept.start // per_element, kept.stop // per_element))


def _cut_rows(stored: Stored[Source], layout: str, kept: range, whole: int) -> Stored[Source]:
    span = slice(kept.start, kept.stop)
    return stored._replace(
        codes=_cut_codes(stored.codes, layout, 0, kept, whole),
        scales=stored.scales and window(stored.scales, 0, span),
        zeros=stored.zeros and window(stored.zeros, 0, span),
        bias=stored.bias and window(stored.bias, 0, span),
    )


def _bias_once(bias: Source | None, rank: int) -> Source | None:
    """For shards whose outputs are summed."""
    return Computed(bias.label, bias.spec, lambda: 0) if bias and rank else bias


def _choose(down: Stored[Source], chosen: NDArray[Any]) -> Source:
    """The order that takes the `chosen` sorted channels, where -1 is an idle one."""

    def order() -> NDArray[Any]:
        return np.where(chosen < 0, -1, read(down.order)[0, chosen]) if down.order else chosen

    return Computed(down.codes.label, Spec((1, len(chosen)), "int32"), order)


def _cut_experts(
    experts: StoredExperts, rank: int, world: int, label: str, what: str
) -> StoredExperts:
    whole, group_size = extent = measure_channels(experts)
    if whole % world:
        raise ValueError(f"{label} must divide {what}, {whole}, not {world}")
    if world == 1:
        return experts
    identity = None if experts.identity is None else _identity.cut(experts.identity, rank, world)
    if isinstance(experts, StoredMixed):
        parts = [_cut_experts(part, rank, world, label, what) for part in experts.parts]
        return mix(replace(experts, identity=identity), parts, experts.owners)
    starts, held = extent.place(world)[:, 0].tolist(), extent.list_channels(world)[rank]
    channels = _channels_to_read(experts, starts[rank], len(held))
    chosen = np.where(held < 0, -1, held - channels.start)
    sliced = not len(held) == whole // world == len(channels)

    groups, down_group_size = None, None
    if group_size:
        # Shared by all ranks, and small enough that no group of a shard spans two of the whole.
        down_group_size = largest_group(experts.down_form.format, math.gcd(group_size, *starts))
        groups = extent.list_groups(world, down_group_size)[rank]
        if experts.quantize:
            groups = (groups - channels.start // group_size).astype(np.int32)

    def cut(projections: Projections) -> Projections:
        *gate_up, down = projections
        if groups is not None and not experts.quantize:
            down = take_groups(down, groups)
        down = down._replace(
            codes=_cut_codes(down.codes, experts.down_form.layout, 1, channels, whole),
            bias=_bias_once(down.bias, rank),
            order=_choose(down, chosen) if sliced else None,
        )
        return [*(_cut_rows(each, experts.layout, channels, whole) for each in gate_up), down]

    return replace(
        experts,
        projections=[cut(projections) for projections in experts.projections],
        identity=identity,
        intermediate_size=len(held),
        down_form=experts.down_form._replace(group_size=down_group_size),
        sliced=sliced,
        down_groups=groups if experts.quantize else None,
    )


def cut_layer(
    layer: StoredLayer, rank: int, world: int, label: str = "tensor_shard's world size"
) -> StoredLayer:
    """`label` names `world` in errors."""
    cut = rank, world, label
    experts = _cut_experts(layer.experts, *cut, "the intermediate size")
    shared = layer.shared and _cut_experts(layer.shared, *cut, "the shared expert's width")
    return replace(layer, experts=experts, shared=shared)


def cut_matrix(matrix: Matrix, side: int, rank: int, world: int) -> Matrix:
    """A share of a dense layer's rows, which are side 0, or of its columns."""
    if world == 1:
        return matrix
    whole, group_size = extent = measure_side(matrix, side)
    stored, step = matrix.stored, min(group_size or WIDTH_STEP, GROUP_STEP)
    if whole % (world * step):
        raise ValueError(
            f"{stored.codes.label} cannot be cut in {world}: its {whole} "
            f"{('rows', 'columns')[side]} must give each shard a multiple of {step}"
        )
    share = whole // world
    kept = range(rank * share, (rank + 1) * share)
    if side == 0:
        stored = _cut_rows(stored, matrix.layout, kept, whole)
        return replace(matrix, stored=stored, shape=(share, matrix.shape[1]))
    if stored.order:
        raise ValueError(
            f"{stored.codes.label} has act-order, whose groups span all its columns; cut it by "
            "rows, or replicate it"
        )
    if group_size:
        smaller = largest_group(matrix.format, math.gcd(group_size, share))
        stored, group_size = take_groups(stored, extent.list_groups(world, smaller)[rank]), smaller
    codes = _cut_codes(stored.codes, matrix.layout, 1, kept, whole)
    stored = stored._replace(codes=codes, bias=_bias_once(stored.bias, rank))
    return replace(matrix, stored=stored, shape=(matrix.shape[0], share), group_size=group_size)
