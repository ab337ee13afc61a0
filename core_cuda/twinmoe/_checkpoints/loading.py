"""Moves a checkpoint's layer to a device and packs it there, a bounded chunk at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral
from operator import itemgetter
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.chunks import Chunk, count_bytes, read_chunks
from twinmoe._checkpoints.experts import StoredExperts
from twinmoe._checkpoints.files import Location
from twinmoe._checkpoints.fingerprints import read_fingerprints
from twinmoe._checkpoints.layer import StoredLayer, find_layer
from twinmoe._checkpoints.matrix import Matrix
from twinmoe._checkpoints.mixed import StoredMixed
from twinmoe._checkpoints.routed import Ranks, StoredRouted
from twinmoe._checkpoints.sources import read
from twinmoe._checkpoints.targets import Pile, Target
from twinmoe._checkpoints.tensor_shards import cut_layer
from twinmoe._declare import Call
from twinmoe._progress import ProgressBar
from twinmoe._specs import check_choice, check_range
from twinmoe._weights import (
    Array,
    Block,
    Experts,
    MixedExperts,
    Weight,
    quantizing,
)
from twinmoe._weights import identity as _identity
from twinmoe._weights.formats import QUANTIZED_FORMATS, name_formats
from twinmoe._weights.mixed import close_parts, hash_parts, make_map, sign
from twinmoe._weights.packing import Form, Stored, pack_experts, pack_weight
from twinmoe._weights.trees import map_arrays


def _upload(target: Target[Array], stored: Stored[NDArray[Any]]) -> Stored[Array]:
    return Stored._make(map_arrays(target.upload, array) for array in stored)


def _pack_chunk(
    call: Call[Array], target: Target[Array], experts: StoredExperts, chunk: Chunk
) -> Experts[Array]:
    def prepare(matrices: Chunk) -> list[Stored[Any]]:
        stored = [_upload(target, each) for each in matrices]
        if not experts.quantize:
            return stored
        return quantizing.quantize_together(call, stored, Form(experts.format, experts.group_size))

    (*gate, up), (down,) = prepare(chunk[:-1]), prepare(chunk[-1:])
    if experts.down_groups is not None:
        keep = partial(map_arrays, itemgetter((..., target.upload(experts.down_groups))))
        down = down._replace(scales=keep(down.scales), zeros=keep(down.zeros))
    return pack_experts(
        call,
        gate[0] if gate else None,
        up,
        down,
        format=experts.format,
        group_size=experts.group_size,
        hidden_size=experts.hidden_size,
        intermediate_size=experts.intermediate_size,
        hidden_act=experts.hidden_act,
        clamp=experts.clamp,
        weight_inputs=experts.weight_inputs,
        layout=experts.layout,
        down_form=experts.down_form,
        sliced=experts.sliced,
    )


def _load_mixed(
    call: Call[Array], target: Target[Array], experts: StoredMixed, advance: Callable[[int], None]
) -> MixedExperts[Array]:
    used = sorted(set(experts.owners))
    parts = [replace(experts.parts[n], weight_inputs=experts.weight_inputs) for n in used]
    assert experts.identity is not None
    loaded = tuple(_load_experts(call, target, part, advance) for part in parts)
    seal = np.array([int(hash_parts(part._identity for part in loaded))], np.int32)
    mixed: MixedExperts[Array] = MixedExperts(
        _parts=loaded,
        _maps=tuple(target.upload(make_map(experts.owners, part)) for part in used),
        _seal=target.upload(seal),
        _map_seals=target.upload(seal.repeat(len(experts.owners))),
        _identity=target.upload(experts.identity),
        format=experts.format,
        group_size=experts.group_size,
        down_format=experts.down_form.format,
        hidden_size=experts.hidden_size,
        intermediate_size=experts.intermediate_size,
        hidden_act=experts.hidden_act,
        clamp=experts.clamp,
        weight_inputs=experts.weight_inputs,
    )
    return sign(close_parts(mixed))


def pack_chunks(
    call: Call[Array], target: Target[Array], experts: StoredExperts, advance: Callable[[int], None]
) -> Iterator[Experts[Array]]:
    """Consecutive runs of the experts. Each must be written before the next is asked for."""
    start = 0
    for chunk in read_chunks(experts.projections, target.stage, target.chunk_factor):
        part = _pack_chunk(call, target, experts, chunk)
        own = experts.take(range(start, start := start + part.num_experts))
        advance(count_bytes(own.projections))
        yield replace(
            part,
            _identity=part._identity if own.identity is None else target.upload(own.identity),
            _input_scales=map_arrays(target.upload, own.input_scales),
            _input_scales_unread=own.input_scales_unread,
        )
        del part  # before the next is made


def _load_experts(
    call: Call[Array], target: Target[Array], experts: StoredExperts, advance: Callable[[int], None]
) -> Experts[Array]:
    if isinstance(experts, StoredMixed):  # which the functions that cannot take it refuse by type
        return cast(Experts[Array], _load_mixed(call, target, experts, advance))
    pile = Pile(target)
    pile.add(pack_chunks(call, target, experts, advance), len(experts.projections))
    whole: Experts[Array] = pile.tree
    return whole


def stamp(layer: StoredRouted, router: bytes) -> StoredExperts:
    """Tells checkpoints apart by their values, wherever and however a rank's copy is filed."""
    experts = layer.experts
    assert experts.identity is not None
    form = repr((experts.format, experts.group_size, experts.layout, experts.dtypes)).encode()
    stamped = _identity.stamp(experts.identity, form + router)
    fingerprints = read_fingerprints(layer.find_expert, layer.count)
    return replace(
        experts, identity=_identity.add_fingerprints(stamped, fingerprints, layer.common)
    )


def load_layer(
    call: Call[Array],
    target: Target[Array],
    layer: StoredLayer,
    advance: Callable[[int], None] | None = None,
) -> Block[Array]:
    """`advance` hears of the bytes read, in place of a progress bar for this layer."""
    on_host = map_arrays(read, (layer.router, layer.shared_gate))
    router, shared_gate = map_arrays(target.upload, on_host)
    total = sum(count_bytes(each.projections) for each in (layer.experts, layer.shared) if each)
    with ExitStack() as bar:
        if advance is None:
            advance = bar.enter_context(ProgressBar(f"Loading layer {layer.index}", total)).update
        experts = _load_experts(call, target, stamp(layer, on_host[0].weight.tobytes()), advance)
        shared = _load_experts(call, target, layer.shared, advance) if layer.shared else None
    return Block(router=router, experts=experts, shared=shared, shared_gate=shared_gate)


def load_routed(
    call: Call[Array], target: Target[Array], layer: StoredRouted, advance: Callable[[int], None]
) -> Experts[Array]:
    return _load_experts(call, target, stamp(layer, b""), advance)


def read_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value)


def _split_shard(name: str, shard: object) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"{name} must be a pair (rank, world), not {shard!r}")
    rank = read_integer(f"{name}'s rank", shard[0])
    world = read_integer(f"{name}'s world size", shard[1])
    if world < 1:
        raise ValueError(f"{name}'s world size must be positive, not {world}")
    check_range(f"{name}'s rank", rank, 0, world - 1)
    return rank, world


def choose_group_size(quantize: str | None, group_size: int | None) -> int | None:
    if quantize is None:
        if group_size is not None:
            raise ValueError("group_size needs quantize; a quantized checkpoint brings its own")
        return None
    check_choice("quantize", quantize, QUANTIZED_FORMATS)
    given = None if group_size is None else read_integer("group_size", group_size)
    return quantizing.choose_group_size(quantize, given)


def to_be_quantized(
    experts: StoredExperts, quantize: str | None, group_size: int | None, path: Location
) -> StoredExperts:
    if quantize is None:
        return experts
    if isinstance(experts, StoredMixed):
        raise ValueError(f"quantize needs plain weights of one dtype, but {path} mixes formats")
    if (stored := name_formats(experts.format, experts.down_form.format)) != "unquantized":
        raise ValueError(f"quantize needs plain weights, but {path} is already {stored}")
    form = Form(quantize, group_size)
    return replace(experts, format=quantize, group_size=group_size, down_form=form, quantize=True)


def read_shards(shard: object, tensor_shard: object) -> tuple[Ranks, tuple[int, int]]:
    rank, world = _split_shard("shard", shard)
    return Ranks([rank], world, "shard's world size"), _split_shard("tensor_shard", tensor_shard)


def load_block(
    call: Call[Array],
    target: Target[Array],
    path: Location,
    layer: int,
    shard: tuple[int, int] | None,
    tensor_shard: tuple[int, int] | None,
    quantize: str | None,
    group_size: int | None,
) -> Block[Array]:
    ranks, cut = read_shards(shard, tensor_shard)
    group_size = choose_group_size(quantize, group_size)
    stored = find_layer(path, read_integer("layer", layer), ranks)
    stored = replace(stored, experts=to_be_quantized(stored.experts, quantize, group_size, path))
    return load_layer(call, target, cut_layer(stored, *cut))


def load_matrix(call: Call[Array], target: Target[Array], matrix: Matrix) -> Weight[Array]:
    ((stored,),) = read_chunks([[matrix.stored]], target.stage)
    return pack_weight(
        call,
        _upload(target, stored),
        format=matrix.format,
        group_size=matrix.group_size,
        out_features=matrix.shape[0],
        in_features=matrix.shape[1],
        layout=matrix.layout,
    )
