"""The contenders' layers, a module each. A module is imported only when its contender runs."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.timing import Run
from bench.workload import Batch, Dense


class LacksFormat(Exception):
    """A builder found that its library refuses the case's format."""


@dataclass(frozen=True)
class Layer:
    """
    Attributes:
        run: computes one batch.
        dense: makes the weights that the layer holds.
        clock: times batches, for a layer that torch cannot capture in a graph.
    """

    run: Run
    dense: Callable[[], Dense]
    clock: Callable[[list[Batch]], float] | None = None
