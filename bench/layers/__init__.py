"""The contenders' layers, a module each. A module is imported only when its contender runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from bench import linear_workload, workload
from bench.timing import Batch, Run

Dense = TypeVar("Dense")


@dataclass(frozen=True)
class Layer(Generic[Batch, Dense]):
    """
    Attributes:
        run: computes one batch.
        dense: makes the weights that the layer holds, in float32.
        clock: times batches, in place of `graph_us`.
    """

    run: Run[Batch]
    dense: Callable[[], Dense]
    clock: Callable[[list[Batch]], float] | None = None


MoeLayer = Layer[workload.Batch, workload.Dense]
LinearLayer = Layer[linear_workload.Batch, Tensor]
