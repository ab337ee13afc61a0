"""Reads experts into host buffers, a bounded chunk at a time and ahead of their use."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.experts import Projections
from twinmoe._checkpoints.sources import read_stack
from twinmoe._weights.packing import Stored

# A chunk exists twice on the host, one being read while the other is used, and on the device once
# as uploaded and once packed.
CHUNK_BYTES = 2**26
_READ_THREADS = 8
_TASK_BYTES = 2**22

Chunk = list[Stored[NDArray[Any]]]
Stage = Callable[[tuple[int, ...], str], NDArray[Any]]


def count_bytes(experts: list[Projections]) -> int:
    specs = Counter(
        source.spec for each in experts for stored in each for source in stored if source
    )
    return sum(
        n * math.prod(shape) * np.dtype(dtype).itemsize for (shape, dtype), n in specs.items()
    )


def _choose_step(experts: list[Projections], limit: int) -> int:
    """Prefers equal chunks, since JAX compiles for each size."""
    count = len(experts)
    most = min(max(limit * count // count_bytes(experts), 1), count)
    return next((step for step in range(most, most // 2, -1) if count % step == 0), most)


def _allocate(projections: Projections, count: int, stage: Stage) -> Chunk:
    return [
        Stored._make(each and stage((count, *each.spec.shape), each.spec.dtype) for each in stored)
        for stored in projections
    ]


def _list_reads(batch: list[Projections], chunk: Chunk) -> Iterator[tuple[Any, NDArray[Any]]]:
    """Each is one array of consecutive experts: the arguments of `read_stack`."""
    for alike, buffers in zip(zip(*batch, strict=True), chunk, strict=True):
        for sources, buffer in zip(zip(*alike, strict=True), buffers, strict=True):
            if buffer is not None:
                step = max(_TASK_BYTES // buffer[0].nbytes, 1)
                for start in range(0, len(batch), step):
                    own = sources[start : start + step]
                    yield own, buffer[start : start + len(own)]


def read_chunks(
    experts: list[Projections], stage: Stage = np.empty, factor: int = 1
) -> Iterator[Chunk]:
    """Yields the projections of consecutive experts. Asking for more frees a chunk for reuse.

    `stage` makes a host buffer of a shape and a dtype, and `factor` multiplies a chunk's size.
    """
    step = _choose_step(experts, factor * CHUNK_BYTES)
    batches = [experts[start : start + step] for start in range(0, len(experts), step)]
    buffers = [_allocate(experts[0], step, stage) for _ in batches[:2]]
    with ThreadPoolExecutor(_READ_THREADS) as pool:

        def submit(number: int) -> list[Future[None]]:
            return [
                pool.submit(read_stack, *task)
                for batch in batches[number : number + 1]
                for task in _list_reads(batch, buffers[number % 2])
            ]

        ahead = submit(0)
        for number, batch in enumerate(batches):
            reads, ahead = ahead, submit(number + 1)
            for pending in reads:
                pending.result()
            yield [
                Stored._make(None if array is None else array[: len(batch)] for array in stored)
                for stored in buffers[number % 2]
            ]
