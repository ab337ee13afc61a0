"""vmap on one device: fold the batch into the rows, or loop where the weights are batched."""

from collections.abc import Callable, Set

import jax
import jax.numpy as jnp
from twinmoe.jax._kernel import Operands, Results


def batchable(
    function: Callable[[Operands], Results], mapped: Set[str], sums: bool = False
) -> Callable[[Operands], Results]:
    """If it `sums` over the rows, each entry needs its own sum, and so a call of its own."""
    run = jax.custom_batching.custom_vmap(function)

    def fold(size: int, batched: Set[str], arrays: Operands) -> Results:
        rows = arrays[min(batched)].shape[1]
        folded = {}
        for name in sorted(mapped):
            array = arrays[name]
            if name not in batched:
                array = jnp.broadcast_to(array, (size, *array.shape))
            folded[name] = array.reshape(size * rows, *array.shape[2:])
        return tuple(r.reshape(size, rows, *r.shape[1:]) for r in run(arrays | folded))

    def rule(
        size: int, flags: list[dict[str, bool]], arrays: Operands
    ) -> tuple[Results, tuple[bool, ...]]:
        batched = {name: arrays[name] for name, flag in flags[0].items() if flag}
        if batched.keys() <= mapped and not sums:
            results = fold(size, batched.keys(), arrays)
        elif size == 1:  # as a device's tensor shard is. A loop would copy the weights.
            only = {name: jnp.squeeze(array, 0) for name, array in batched.items()}
            results = tuple(result[None] for result in run(arrays | only))
        else:
            results = jax.lax.map(lambda entry: run(arrays | entry), batched)
        return results, (True,) * len(results)

    run.def_vmap(rule)
    return run
