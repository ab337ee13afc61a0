"""What the sharding rules need to know about a computation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax

Operands = dict[str, jax.Array]
Results = tuple[jax.Array, ...]


class Ranks(NamedTuple):
    """The mesh axes that experts are sharded over, those of them that split the tokens too, and
    the others that split the tokens."""

    axes: tuple[str, ...]
    token_axes: tuple[str, ...]
    summed_axes: tuple[str, ...]


def _add_up(part: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    return jax.lax.psum(part.astype("float32"), axes).astype(part.dtype) if axes else part  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Kernel:
    """A function of one device's arrays, which may be split along its results' leading axes.

    Attributes:
        axes: for each operand, the result axes that its own leading axes run along.
        weights: the operands that must never be gathered, and what users call them.
        experts: those of them that may be split by expert, along the axis after their `axes`.
        run_on_ranks: stands in for `run` where they are.
        summed: for each result, whether it is a sum over the op's rows, and so lacks their axis.
            It then has the experts' in its place, if there are any.
        depth: how many leading axes there are: one for each vmap, then the op's rows.
    """

    run: Callable[[Operands], Results]
    axes: dict[str, tuple[int, ...]]
    weights: dict[str, str]
    experts: list[str]
    run_on_ranks: Callable[[Ranks, Operands], Results]
    summed: tuple[bool, ...]
    depth: int = 1

    def choose(self, ranks: Ranks) -> Callable[[Operands], Results]:
        return partial(self.run_on_ranks, ranks) if ranks.axes else self.run

    def run_locally(self, ranks: Ranks, arrays: Operands) -> Results:
        results = zip(self.choose(ranks)(arrays), self.summed, strict=True)
        return tuple(_add_up(r, ranks.summed_axes) if summed else r for r, summed in results)

    def vmap(self, batched: dict[str, bool]) -> "Kernel":
        in_axes = ({name: 0 if flag else None for name, flag in batched.items()},)
        axes = {n: (0,) * batched[n] + tuple(a + 1 for a in own) for n, own in self.axes.items()}
        return replace(
            self,
            run=jax.vmap(self.run, in_axes),
            run_on_ranks=lambda ranks, arrays: jax.vmap(self.choose(ranks), in_axes)(arrays),
            axes=axes,
            depth=self.depth + 1,
        )
