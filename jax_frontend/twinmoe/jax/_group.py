"""The collectives of expert parallelism, over axes of a `shard_map`."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from twinmoe import _expert_parallel
from twinmoe._expert_parallel import Terms, compare
from twinmoe.jax import _gradients
from twinmoe.jax._arguments import describe_all

GroupName = str | tuple[str, ...] | None


def _starts(sizes: jax.Array, axis: int) -> jax.Array:
    return jnp.cumsum(sizes, axis, dtype=sizes.dtype) - sizes


def _ragged_by_gathering(
    rows: jax.Array,
    output: jax.Array,
    input_offsets: jax.Array,
    send_sizes: jax.Array,
    output_offsets: jax.Array,
    recv_sizes: jax.Array,
    *,
    axis_name: Any,
) -> jax.Array:
    """`jax.lax.ragged_all_to_all`, which XLA lacks on the CPU, for ascending offsets."""
    theirs, ours = (
        jax.lax.all_to_all(offsets, axis_name, 0, 0, tiled=True)
        for offsets in (input_offsets, output_offsets)
    )
    row = jnp.arange(len(output))
    sender = jnp.minimum((row[:, None] >= ours + recv_sizes).sum(1), len(ours) - 1)
    within = row - ours[sender]
    taken = jax.lax.all_gather(rows, axis_name)[sender, theirs[sender] + within]
    return jnp.where((within < recv_sizes[sender])[:, None], taken, output)


class Group(_expert_parallel.Group[jax.Array]):
    """One program runs on every rank, so only the device has anything to compare."""

    exact = False
    describe = staticmethod(describe_all)
    tie = staticmethod(_gradients.tie)

    def __init__(self, name: GroupName) -> None:
        self.axes: Any = name if isinstance(name, tuple) else (name,)
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if not self.axes or any(axis not in manual for axis in self.axes):
            raise ValueError(
                f"group must name axes of a surrounding jax.shard_map, which has {list(manual)}, "
                f"not {name!r}"
            )
        self.size: int = jax.lax.axis_size(self.axes)

    @property
    def rank(self) -> jax.Array:
        return jax.lax.axis_index(self.axes)

    @property
    def identity(self) -> object:
        mesh = jax.sharding.get_abstract_mesh()
        # The compiler would be free to place a call that waits for other ranks.
        if free := [a for a, size in mesh.shape.items() if size > 1 and a not in mesh.manual_axes]:
            raise ValueError(f"mode='fused' needs a shard_map over all the mesh, and {free} too")
        return self.axes, mesh.shape_tuple

    def records(self) -> bool:
        return True

    def agree(self, state: Callable[[], Terms]) -> tuple[Terms, int]:
        terms = state()
        return terms, compare([terms], same_tokens=True)

    def empty(self, device: int) -> jax.Array:
        return jnp.empty(0)

    def refuse(self, answers: jax.Array, ids: jax.Array, message: str) -> NoReturn:
        raise ValueError(message)

    def detach(self, array: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(array)

    def take(self, values: jax.Array, places: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.pad(values, (0, 1))[places].astype(like.dtype)

    def all_gather(self, rows: jax.Array) -> jax.Array:
        gathered: jax.Array = jax.lax.all_gather(rows, self.axes, tiled=True) if rows.size else rows
        return gathered

    def all_to_all(self, rows: jax.Array) -> jax.Array:
        swapped: jax.Array = (
            jax.lax.all_to_all(rows, self.axes, 0, 0, tiled=True) if rows.size else rows
        )
        return swapped

    def gather_sizes(self, counts: jax.Array) -> jax.Array:
        return self.all_gather(counts[None])

    def exchange(self, rows: jax.Array, sizes: jax.Array, limit: int) -> jax.Array:
        varying = jax.typeof(rows).manual_axis_type.varying  # replicated tokens are not
        rows = jax.lax.pcast(rows, tuple(set(self.axes) - varying), to="varying")
        output = jnp.zeros_like(rows, shape=(limit, rows.shape[1]))
        if limit == 0:
            return output
        rank, sizes = self.rank, sizes[: self.size, : self.size]
        offsets = _starts(sizes, 1)[rank], sizes[rank], _starts(sizes, 0)[rank], sizes[:, rank]
        exchanged: jax.Array = jax.lax.platform_dependent(
            rows,
            output,
            *offsets,
            cuda=partial(jax.lax.ragged_all_to_all, axis_name=self.axes),
            default=partial(_ragged_by_gathering, axis_name=self.axes),
        )
        return exchanged
