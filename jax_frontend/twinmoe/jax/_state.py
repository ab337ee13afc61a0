"""A block's or a weight's state as device arrays, which keep their stack and their sharding.

The entries are those of `_weights.state`. Layers add a leading axis, and tensor shards are joined.
"""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import jax
from twinmoe._specs import Spec, check_array
from twinmoe._weights import Block, Experts, TensorShards, Weight, unpacking
from twinmoe._weights import state as _state
from twinmoe._weights.trees import by_name, map_arrays, map_named
from twinmoe.jax import _joining
from twinmoe.jax._binding import call
from twinmoe.jax._meshes import find_sharding

_CODES_RANK = 4  # of one layer's packed codes


def _unwrap(tree: Any) -> Any:
    return map_named(lambda _, node: getattr(node, "_shards", node), tree, (TensorShards,))


def _blank(tree: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), tree)


def _count_leading(tree: Any) -> int:
    """The axes of layers and of tensor shards."""
    plain = _unwrap(tree)
    if isinstance(plain, Block):
        return int(plain.experts._identity.ndim - 2)
    return int(plain._packed.codes.ndim - _CODES_RANK)


def _lift(function: Callable[[Any], Any], tree: Any) -> Callable[[Any], Any]:
    """From a function of one layer's one shard."""
    for _ in range(_count_leading(tree)):
        function = jax.vmap(function)
    return function


def _describe_one(tree: Any) -> Any:
    """The specs of one layer's one shard. Those of arrays that are not packed go unread."""
    depth = _count_leading(tree)
    return map_arrays(lambda array: Spec(array.shape[depth:], array.dtype.name), _unwrap(tree))


def _list_entries(tree: Any, unpack: Callable[[Any], Any]) -> dict[str, Any]:
    plain = _unwrap(tree)
    entries = dict(_state.list_entries(plain, unpack))
    if isinstance(tree, Block):
        entries[_state.IDENTITY] = plain.experts._identity
    return entries


@jax.jit
def _unpack(tree: Any) -> dict[str, jax.Array]:
    return _list_entries(tree, _lift(partial(unpacking.unpack, call), tree))


def _describe_whole(tree: Any) -> Any:
    """For the description, which reads no array's spec."""

    def describe(_: str, node: Any) -> Any:
        return _joining.describe_whole(node) if isinstance(node, TensorShards) else node

    return map_named(describe, tree, (TensorShards,))


def _list_dtypes(entries: Mapping[str, Any]) -> dict[str, object]:
    """For the description. Orbax casts to the dtype that it is asked for, without a word."""
    return {f"{name}.dtype": array.dtype.name for name, array in entries.items()}


def _add_description(tree: Any, entries: dict[str, Any]) -> dict[str, Any]:
    description = _state.encode_description(_describe_whole(tree), **_list_dtypes(entries))
    return {_state.DESCRIPTION: description} | entries


def _find_node(tree: Any, name: str) -> Any:
    """That which an entry comes from."""
    nodes = by_name(tree, (Experts, Weight, TensorShards))
    return next(each for key, each in nodes.items() if f"{name}.".startswith(key and f"{key}."))


def _find_cut(tree: Any, name: str) -> _joining.Cut | None:
    if not isinstance(node := _find_node(tree, name), TensorShards):
        return None
    return _joining.find_cut(node, _count_leading(tree) - 1, name)


def _describe_entries(tree: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """An entry lies as the node does that it comes from: only their leading axes are sharded."""
    shapes = jax.eval_shape(_unpack, _blank(tree))

    def place(name: str, like: Any) -> jax.ShapeDtypeStruct:
        sharding = find_sharding(jax.tree.leaves(_find_node(tree, name))[0])
        if isinstance(sharding, jax.NamedSharding):
            sharding = sharding.update(spec=jax.P(*sharding.spec[: like.ndim]))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

    return {name: place(name, like) for name, like in shapes.items()}


def describe_state(tree: Any) -> dict[str, Any]:
    entries = _describe_entries(tree).items()
    joined = {name: _joining.describe_joined(like, _find_cut(tree, name)) for name, like in entries}
    return _add_description(tree, joined)


def to_state(tree: Any) -> dict[str, Any]:
    entries = _unpack(tree)
    for name, like in _describe_entries(tree).items():
        if cut := _find_cut(tree, name):
            sharding = _joining.describe_joined(like, cut).sharding
            entries[name] = _joining.join(entries[name], cut, sharding)
    return _add_description(tree, entries)


def _check_values(label: str, array: Any, leading: int) -> None:
    if not label.endswith(_state.CHECKED_ENTRIES):
        return
    for part in [each.data for each in getattr(array, "addressable_shards", ())] or [array]:
        for layer in np.asarray(part).reshape(-1, *part.shape[leading:]):
            _state.check_values(label, layer)


@partial(jax.jit, static_argnums=(1, 2))
def _pack(entries: dict[str, jax.Array], shapes: tuple[Any, ...], structure: Any) -> list[Any]:
    tree = jax.tree.unflatten(structure, shapes)

    def pack(like: Any, stored: Any) -> Any:
        return _lift(partial(_state.pack_like, call, like), tree)(stored)

    return jax.tree.leaves(_state.from_state(_describe_one(tree), entries, pack))


def from_state(tree: Any, state: Mapping[str, Any], prefix: str) -> list[jax.Array]:
    """New leaves for `tree`, from a state that has `describe_state`'s names after `prefix`."""
    wanted, label = _describe_entries(tree), prefix + _state.DESCRIPTION
    dtypes = _list_dtypes(wanted)
    _state.check_description(label, np.asarray(state[label]), _describe_whole(tree), **dtypes)
    entries = {}
    for name, like in wanted.items():
        label, cut = prefix + name, _find_cut(tree, name)
        array, whole = state[label], _joining.describe_joined(like, cut)
        check_array(label, Spec(array.shape, array.dtype.name), whole.shape, (whole.dtype.name,))
        _check_values(label, array, _count_leading(tree) - bool(cut))
        array = jax.device_put(array, whole.sharding)
        entries[name] = _joining.split(array, cut, like.sharding) if cut else array
    shapes, structure = jax.tree.flatten(_blank(tree))
    leaves: list[jax.Array] = _pack(entries, tuple(shapes), structure)
    return leaves
