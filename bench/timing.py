"""Clocks for a layer that is called from torch. Results are microseconds a call."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

Batch = TypeVar("Batch")
Run = Callable[[Batch], torch.Tensor]

WARM_SAMPLES, SAMPLES = 3, 9
# A capture frees torch's cached memory, after which streaming kernels run up to 15% slower for a
# while: the longer, the more there was.
SETTLE_SECONDS, SETTLE_BYTES_PER_SECOND = 0.03, 100e9


def median_of(sample: Callable[[], float]) -> float:
    return statistics.median([sample() for _ in range(WARM_SAMPLES + SAMPLES)][WARM_SAMPLES:])


def graph_us(
    run: Callable[[Batch], object], batches: list[Batch], evictor: torch.Tensor | None = None
) -> float:
    """Device time, from replays of one CUDA graph of all the batches. `run` must have run once.

    `evictor` is read before each replay, for batches too small to push each other out of L2.
    Writing it would leave dirty lines for the timed calls to flush.
    """
    graph = torch.cuda.CUDAGraph()
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    # Thread-local, or a CUDA call from one of JAX's threads would break the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for batch in batches:
            run(batch)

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
