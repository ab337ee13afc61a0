"""The steps of a whole model that `bench.models` times, and the jobs of its worker processes."""

import statistics
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CONTEXT = 1024  # that a decode step attends to
_SAMPLES, _SAMPLE_US = 3, 30_000
_MOST_STEPS = 64  # in a sample, so that torch's cache has a place for each

Steps = Callable[[int], object]  # runs so many, and waits


class Batch(NamedTuple):
    size: int
    tokens: int

    @property
    def capacity(self) -> int:
        return max(self.tokens, CONTEXT)

    def draw_tokens(self, vocabulary: int) -> NDArray[np.int64]:
        return np.random.default_rng(0).integers(vocabulary, size=(self.size, self.tokens))


_BUILT: dict[Batch, Steps] = {}


def build(module: str, name: str, folder: Path, batches: list[Batch]) -> float:
    """Gives the seconds that it took."""
    start = time.perf_counter()
    runs = import_module(f"bench.contenders.{module}").build(name, folder, batches)
    for batch, run in zip(batches, runs, strict=True):
        run(2)  # XLA records its command buffers
        _BUILT[batch] = run
    return time.perf_counter() - start


def time_us(batch: Batch) -> float:
    def sample(steps: int) -> float:
        start = time.perf_counter()
        _BUILT[batch](steps)
        return 1e6 * (time.perf_counter() - start) / steps

    steps = min(int(_SAMPLE_US / sample(1)) + 1, _MOST_STEPS)
    return statistics.median(sample(steps) for _ in range(_SAMPLES))
