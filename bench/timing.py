"""Clocks for a layer. Results are microseconds a call."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

Batch = TypeVar("Batch")
Run = Callable[[Batch], torch.Tensor]

WARM_SAMPLES, SAMPLES = 3, 9
# A capture frees torch's cached memory, after which streaming kernels run up to 15% slower for a
# while: the longer, the more there was.
SETTLE_SECONDS, SETTLE_BYTES_PER_SECOND = 0.03, 100e9
QUEUED_SECONDS = 0.005


def median_of(sample: Callable[[], float]) -> float:
    return statistics.median([sample() for _ in range(WARM_SAMPLES + SAMPLES)][WARM_SAMPLES:])


def capture(run: Callable[[Batch], object], batches: list[Batch]) -> torch.cuda.CUDAGraph:
    """`run` must have run once."""
    graph = torch.cuda.CUDAGraph()
    # Thread-local, or a CUDA call from one of JAX's threads would break the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for batch in batches:
            run(batch)
    return graph


def graph_us(
    run: Callable[[Batch], object], batches: list[Batch], evictor: torch.Tensor | None = None
) -> float:
    """Device time, from replays of one CUDA graph of all the batches.

    `evictor` is read before each replay, for batches too small to push each other out of L2.
    Writing it would leave dirty lines for the timed calls to flush.
    """
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    graph = capture(run, batches)
    if evictor is not None:
        time.sleep(SETTLE_SECONDS + cached / SETTLE_BYTES_PER_SECOND)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]

    def replay() -> float:
        if evictor is not None:
            evictor.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end) / len(batches))

    return median_of(replay)


def queued_us(launch: Callable[[], object], wait: Callable[[], object], calls: int) -> float:
    """Wall time of a program of `calls` calls, for JAX, which has no device clock.

    Launches are queued back to back, so dispatch runs while the device is busy. The time of a lone
    launch is subtracted, which removes the first dispatch and the last wait. If dispatching takes
    longer than running, the figure is too high. The load lasts longer than that of `graph_us`, and
    large batches run slower under it, so compare only figures of the same clock.
    """

    def seconds(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches):
            launch()
        wait()
        return time.perf_counter() - start

    lone = median_of(partial(seconds, 1))
    more = math.ceil(QUEUED_SECONDS / lone)
    return 1e6 * (median_of(partial(seconds, 1 + more)) - lone) / (more * calls)


def host_us(run: Run[Batch], batches: list[Batch]) -> float:
    """Host time of an eager call. Each pass ends in a wait, so the launch queue never fills."""

    def burst() -> float:
        times = []
        for batch in batches:
            start = time.perf_counter()
            y = run(batch)
            times.append(time.perf_counter() - start)
        y.cpu()
        return 1e6 * statistics.median(times)

    return median_of(burst)
