"""Moves a checkpoint's layer to a device and packs it there, a bounded chunk at a time."""

import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.files import Location
from twinmoe._checkpoints.layer import StoredExperts, StoredLayer, find_layer
from twinmoe._checkpoints.sources import Source, read
from twinmoe._declare import Call
from twinmoe._packing import Stored, pack_experts
from twinmoe._progress import progress
from twinmoe._specs import check_range
from twinmoe._weights import PYTREES, Array, Block, Experts, tree_fields

# Beside the result, a chunk exists up to three times: on the host, uploaded, and packed.
CHUNK_BYTES = 2**26
_READ_THREADS = 8


class Target(Protocol[Array]):
    """One device of one framework."""

    def upload(self, array: NDArray[Any]) -> Array:
        """The result may share the array's memory."""

    def allocate(self, like: Array, count: int) -> Array:
        """An array with `count` entries on axis 0."""

    def write(self, whole: Array, part: Array, start: int) -> Array:
        """Updates `whole` in place along axis 0. On return, uploaded arrays may be overwritten."""


def parse_device(name: str) -> tuple[str, int | None]:
    """Gives "cpu" or "cuda", and the index if there is one. A bare number is a GPU's index."""
    match = re.fullmatch(r"(cpu|cuda|gpu)(?::(\d+))?|(\d+)", name.lower())
    if not match:
        raise ValueError(f"device must be the CPU or a CUDA GPU, such as 'cuda:0', not {name!r}")
    index = match[2] or match[3]
    return "cpu" if match[1] == "cpu" else "cuda", int(index) if index else None


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree map over the weight classes, for code that knows neither framework."""
    if not isinstance(tree, PYTREES):
        return None if tree is None else function(tree, *others)
    children = {
        name: map_arrays(function, *(getattr(each, name) for each in (tree, *others)))
        for name in tree_fields(type(tree))[0]
    }
    node: Any = tree
    return replace(node, **children)


def _count_bytes(experts: StoredExperts) -> int:
    specs = [source.spec for matrix in experts.matrices[0] for source in matrix.stored if source]
    each = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs)
    return each * len(experts.matrices)


def _read_chunks(experts: StoredExperts) -> Iterator[list[Stored[NDArray[Any]]]]:
    """Yields gate, up and down of consecutive experts. Each chunk overwrites the last."""
    count = len(experts.matrices)
    step = min(max(CHUNK_BYTES * count // _count_bytes(experts), 1), count)

    def make_buffer(source: Source | None) -> Any:
        return source and np.empty((step, *source.spec.shape), source.spec.dtype)

    buffers = [[make_buffer(source) for source in matrix.stored] for matrix in experts.matrices[0]]
    with ThreadPoolExecutor(_READ_THREADS) as pool:
        for start in range(0, count, step):
            chunk = experts.matrices[start : start + step]
            reads = [
                pool.submit(source.read_into, buffer[slot])
                for slot, expert in enumerate(chunk)
                for matrix, fields in zip(expert, buffers, strict=True)
                for source, buffer in zip(matrix.stored, fields, strict=True)
                if source
            ]
            for pending in reads:
                pending.result()
            yield [
                Stored._make(None if buffer is None else buffer[: len(chunk)] for buffer in fields)
                for fields in buffers
            ]


def _load_experts(
    call: Call[Array], target: Target[Array], experts: StoredExperts, advance: Callable[[int], None]
) -> Experts[Array]:
    count, matrix = len(experts.matrices), experts.matrices[0][0]
    whole: Experts[Array] | None = None
    start = 0
    for chunk in _read_chunks(experts):
        part = pack_experts(
            call,
            *(Stored._make(map_arrays(target.upload, field) for field in one) for one in chunk),
            format=matrix.format,
            group_size=matrix.group_size,
            hidden_size=experts.hidden_size,
            intermediate_size=experts.intermediate_size,
        )
        if whole is None:
            whole = map_arrays(partial(target.allocate, count=count), part)
        whole = map_arrays(partial(target.write, start=start), whole, part)
        start += part.num_experts
        advance(_count_bytes(experts) // count * part.num_experts)
    assert whole is not None
    return whole


def load_layer(call: Call[Array], target: Target[Array], layer: StoredLayer) -> Block[Array]:
    router = map_arrays(lambda source: target.upload(read(source)), layer.router)
    total = sum(_count_bytes(experts) for experts in (layer.experts, layer.shared) if experts)
    with progress(f"Loading layer {layer.index}", total) as advance:
        experts = _load_experts(call, target, layer.experts, advance)
        shared = _load_experts(call, target, layer.shared, advance) if layer.shared else None
    return Block(router=router, experts=experts, shared=shared)


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value)


def _split_shard(shard: object) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be a pair (rank, world), not {shard!r}")
    rank, world = _integer("shard's rank", shard[0]), _integer("shard's world size", shard[1])
    if world < 1:
        raise ValueError(f"shard's world size must be positive, not {world}")
    check_range("shard's rank", rank, 0, world - 1)
    return rank, world


def load_block(
    call: Call[Array],
    target: Target[Array],
    path: Location,
    layer: int,
    shard: tuple[int, int] | None,
) -> Block[Array]:
    stored = find_layer(path, _integer("layer", layer), *_split_shard(shard))
    return load_layer(call, target, stored)
