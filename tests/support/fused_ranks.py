"""The ranks of the fused mode as threads over NumPy arrays, which really run side by side."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from bench.suites.kernels.stream_ranks import local_buffer
from tests.support.harness import describe, make_backend
from tests.support.threaded_ranks import own_rows, shard
from twinmoe import _expert_parallel, _native
from twinmoe._expert_parallel import FusedBuffer, Options, buffer
from twinmoe._expert_parallel.group import Group
from twinmoe._specs import Spec

_EMULATED_IDS = itertools.count()


class _Seat(Group):
    """A group without collectives, which the fused mode does not need."""

    rank = identity = None

    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def records(self):
        return False

    def describe(self, arrays):
        return describe(arrays)

    def empty(self, _):
        return np.empty(0, np.float32)

    def refuse(self, answers, ids, message):
        raise ValueError(message)


class FusedRanks:
    """`backend` is a name of harness.py's, and `experts` are those of all the ranks."""

    def __init__(self, backend, world, experts, top_k, max_tokens, timeout=None):
        self.name, self.world, self.experts = backend, world, experts
        self.backend = make_backend(backend)
        shape = buffer.state_shape(world, experts, top_k, max_tokens, each=world)
        self.streams = [torch.cuda.Stream() if "cuda" in backend else None for _ in range(world)]
        if backend == "emulated-hopper":
            self._emulate(shape, timeout or 200)
        elif backend.endswith("cuda"):
            self.buffer = local_buffer(shape, 0, timeout or 10)
        else:
            self.buffer = local_buffer(shape, -1, timeout or 200)

    def _emulate(self, shape, timeout):
        from tests.support import emulator

        id = next(_EMULATED_IDS)
        size = _native.Member(*shape, 0, 0, 0, 0, timeout).region_bytes()
        self.regions = [emulator.guarded(Spec((size,), "uint8"))[0] for _ in range(self.world)]
        for rank in range(self.world):
            emulator.set_sm_count(3, hopper=True, gpu=rank)
            emulator.join_buffer(shape, id, rank, timeout, self.regions)
        self.buffer = FusedBuffer(
            max_tokens=shape[-1], _id=id, _group=None, _device=0, _sizes=shape[:-1]
        )

    def call(self, rank, *arguments):
        if self.name == "emulated-hopper":
            from tests.support import emulator

            return emulator.call(*arguments, gpu=rank)
        with torch.cuda.stream(self.streams[rank]):
            return self.backend.run(self.backend.call, *arguments)

    def check(self, rank):
        if self.name != "emulated-hopper":
            return self.buffer.check()
        from tests.support import emulator

        emulator.check(emulator.library(rank).twinmoe_check_buffer(self.buffer._id))

    def options(self, activations=None, batch_invariant=False, max_tokens=None):
        return Options("fused", activations, batch_invariant, max_tokens, self.buffer)

    def seat(self, rank):
        """A rank's `call` and group."""
        return partial(self.call, rank), _Seat(rank, self.world)

    def moe(self, rank, x, ids, weights, padding=None, experts=None, **options):
        own = shard(experts or self.experts, rank, self.world)
        arguments = x, own, ids, weights, padding, self.options(**options)
        return _expert_parallel.moe(*self.seat(rank), *arguments)

    def each(self, body):
        with ThreadPoolExecutor(self.world) as pool:
            return list(pool.map(body, range(self.world)))

    def run(self, inputs, counts, padding=None, **options):
        """`counts` says how many of the tokens each rank holds."""
        arrays = [*inputs, padding]
        results = self.each(lambda r: self.moe(r, *own_rows(arrays, counts, r), **options))
        self.each(self.check)
        return np.concatenate(results)


each_kind = pytest.mark.parametrize(
    "kind", ["guarded-cpu", "emulated-hopper", pytest.param("guarded-cuda", marks=pytest.mark.gpu)]
)
