"""What the sharding rules need to know about a computation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax

Operands = dict[str, jax.Array]
Results = tuple[jax.Array, ...]


@dataclass(frozen=True)
class Kernel:
    """A function of one device's arrays, which may be split along its results' leading axes.

    Attributes:
        axes: for each operand, the result axes that its own leading axes run along.
        weights: the operands that must never be gathered, and what users call them.
        depth: how many leading axes there are: one for each vmap, then the op's rows.
    """

    run: Callable[[Operands], Results]
    axes: dict[str, tuple[int, ...]]
    weights: dict[str, str]
    depth: int = 1

    def vmap(self, batched: dict[str, bool]) -> "Kernel":
        in_axes = {name: 0 if flag else None for name, flag in batched.items()}
        axes = {n: (0,) * batched[n] + tuple(a + 1 for a in own) for n, own in self.axes.items()}
        return replace(self, run=jax.vmap(self.run, (in_axes,)), axes=axes, depth=self.depth + 1)
