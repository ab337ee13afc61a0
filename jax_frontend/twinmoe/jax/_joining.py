"""Between the state entries of `TensorShards` and those of the whole, which fit any mesh."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding
from twinmoe._weights import TensorShards, Weight
from twinmoe._weights.cuts import Extent
from twinmoe._weights.formats import FORMATS
from twinmoe.jax._meshes import name_axes

_ROWS, _COLUMNS = -2, -1
_WORD_BITS = 32


def describe_whole(shards: TensorShards[Any]) -> Any:
    """The weights with the whole's sizes in their static fields. Their arrays stay the shards'."""
    inner, (size, group_size) = shards._shards, shards._extent
    if not isinstance(inner, Weight):
        down = replace(inner._down, group_size=group_size)
        return replace(inner, intermediate_size=size, _down=down)
    if shards.cut == "rows":
        return replace(inner, out_features=size)
    return replace(inner, in_features=size, _packed=replace(inner._packed, group_size=group_size))


class Cut(NamedTuple):
    """How one entry is cut.

    Attributes:
        lead: the axis of the shards.
        axis: that along which it is cut, or None if each shard has it all.
        smaller: the shards' group size, if it holds a value for each group.
        once: only the first shard has it, since their outputs are summed.
        padding: what idle channels hold.
    """

    extent: Extent
    shards: int
    lead: int
    axis: int | None
    smaller: int | None = None
    once: bool = False
    padding: int = 0

    def list_held(self) -> NDArray[np.int64]:
        """The places along `axis` in the whole, or -1, of one shard after another."""
        if self.smaller:
            return self.extent.list_groups(self.shards, self.smaller).ravel()
        return self.extent.list_channels(self.shards).ravel()


def find_cut(shards: TensorShards[Any], lead: int, name: str) -> Cut:
    """`name` ends in a projection and a field of `Stored`, or else is the same in every shard."""
    inner, cut = shards._shards, partial(Cut, shards._extent, shards.count, lead)
    *_, projection, field = f".{name}".split(".")
    if field not in ("codes", "scales", "zeros", "bias"):
        return cut(None)
    axis = _COLUMNS if projection == "down" or shards.cut == "columns" else _ROWS
    if field == "codes":
        format = inner.down_format if projection == "down" else inner.format
        return cut(axis, padding=FORMATS[format].padding)
    if axis == _ROWS:
        return cut(axis)
    if field == "bias":
        return cut(None, once=True)
    smaller = (inner._packed if isinstance(inner, Weight) else inner._down).group_size
    return cut(_COLUMNS if smaller else None, smaller)


def _take(array: jax.Array, axis: int, index: NDArray[np.int64], size: int, fill: int) -> jax.Array:
    """Of the `size` places along `axis`, which may be the fields of words. -1 takes `fill`."""
    if np.array_equal(index, np.arange(size)):
        return array  # so the devices exchange nothing
    if (fields := size // array.shape[axis]) == 1:
        return jnp.take(array, np.where(index < 0, size, index), axis, mode="fill", fill_value=fill)
    # Shards start at whole words, so a field keeps its place in its word.
    bits = _WORD_BITS // fields
    taken = jnp.zeros((), array.dtype)
    for field in range(fields):
        mask = np.uint32(2**bits - 1 << field * bits).view(np.int32)
        taken |= _take(array, axis, index[field::fields] // fields, size // fields, fill) & mask
    return taken


def _join(array: jax.Array, cut: Cut) -> jax.Array:
    if cut.axis is None:
        return jax.lax.index_in_dim(array, 0, cut.lead, keepdims=False)
    held, axis = cut.list_held(), array.ndim - 1 + cut.axis
    places, firsts = np.unique(held, return_index=True)
    side_by_side = jax.lax.collapse(jnp.moveaxis(array, cut.lead, axis), axis, axis + 2)
    return _take(side_by_side, axis, firsts[places >= 0], len(held), cut.padding)


def _split(array: jax.Array, cut: Cut) -> jax.Array:
    if cut.axis is None:
        others = jnp.zeros_like(array) if cut.once else array
        return jnp.stack([array, *[others] * (cut.shards - 1)], cut.lead)
    axis = array.ndim + cut.axis
    size = array.shape[axis] if cut.smaller else cut.extent.size
    held = _take(array, axis, cut.list_held(), size, cut.padding)
    shape = *held.shape[:axis], cut.shards, -1, *held.shape[axis + 1 :]
    return jnp.moveaxis(held.reshape(shape), axis, cut.lead)


@partial(jax.jit, static_argnums=(0, 2, 3))
def _run_onto(function: Any, array: jax.Array, cut: Cut, sharding: Any) -> jax.Array:
    result: jax.Array = function(array, cut)
    return result if sharding is None else jax.lax.with_sharding_constraint(result, sharding)


def _run(function: Any, array: jax.Array, cut: Cut, sharding: Any) -> jax.Array:
    """On a twin of the mesh whose axes are all Auto, so that the compiler moves what must move."""
    result: jax.Array
    if not isinstance(sharding, NamedSharding):
        result = _run_onto(function, array, cut, None)
        return result
    names = sharding.mesh.axis_names
    mesh = Mesh(sharding.mesh.devices, names, (AxisType.Auto,) * len(names))
    array = jax.device_put(array, array.sharding.update(mesh=mesh))  # type: ignore[attr-defined]
    with jax.set_mesh(mesh):
        result = _run_onto(function, array, cut, sharding.update(mesh=mesh))
    result = jax.device_put(result, sharding)
    return result


def describe_joined(like: jax.ShapeDtypeStruct, cut: Cut | None) -> jax.ShapeDtypeStruct:
    """The mesh axes of the shards split the axis that was cut, if they divide it."""
    if cut is None:
        return like
    shape = [*like.shape[: cut.lead], *like.shape[cut.lead + 1 :]]
    if cut.axis is not None:
        held = cut.list_held()
        fields = len(held) // (cut.shards * shape[cut.axis])
        shape[cut.axis] = (int(held.max()) + 1) // fields
    if isinstance(sharding := like.sharding, NamedSharding):
        spec = [*sharding.spec, *[None] * (like.ndim - len(sharding.spec))]
        axes = spec.pop(cut.lead)
        slices = math.prod(sharding.mesh.shape[name] for name in name_axes(axes))
        if cut.axis is not None and shape[cut.axis] % slices == 0:
            spec[cut.axis] = axes
        sharding = sharding.update(spec=jax.P(*spec))
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)


join, split = partial(_run, _join), partial(_run, _split)
