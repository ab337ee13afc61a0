"""A block's or a weight's state as device arrays, which keep their stack and their sharding.

The entries are those of `_weights.state`. Layers and tensor shards add leading axes, as they do to
the packed arrays.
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
from twinmoe.jax._binding import call

_CODES_RANK = 4  # of one layer's packed codes


def _find_shards(tree: Any) -> TensorShards[Any] | None:
    node = tree.experts if isinstance(tree, Block) else tree
    return node if isinstance(node, TensorShards) else None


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


def _list_facts(tree: Any, entries: Mapping[str, Any]) -> dict[str, object]:
    """For the description. Orbax casts to the dtype that it is asked for, without a word."""
    shards = _find_shards(tree)
    dtypes = {f"{name}.dtype": array.dtype.name for name, array in entries.items()}
    return {"tensor_shards": shards and f"{shards.count} by {shards.cut}", **dtypes}


def _add_description(tree: Any, entries: dict[str, Any]) -> dict[str, Any]:
    description = _state.encode_description(_describe_one(tree), **_list_facts(tree, entries))
    return {_state.DESCRIPTION: description} | entries


def to_state(tree: Any) -> dict[str, Any]:
    return _add_description(tree, _unpack(tree))


def _describe_entries(tree: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """An entry lies as the node does that it comes from: only their leading axes are sharded."""
    nodes = by_name(_unwrap(tree), (Experts, Weight))
    shapes = jax.eval_shape(_unpack, _blank(tree))

    def place(name: str, like: Any) -> jax.ShapeDtypeStruct:
        node = next(each for key, each in nodes.items() if f"{name}.".startswith(key and f"{key}."))
        sharding = getattr(jax.tree.leaves(node)[0], "sharding", None)
        if isinstance(sharding, jax.NamedSharding):
            sharding = sharding.update(spec=jax.P(*sharding.spec[: like.ndim]))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

    return {name: place(name, like) for name, like in shapes.items()}


def describe_state(tree: Any) -> dict[str, Any]:
    return _add_description(tree, _describe_entries(tree))


def _check_values(label: str, array: Any, tree: Any) -> None:
    if not label.endswith(_state.CHECKED_ENTRIES):
        return
    for part in [each.data for each in getattr(array, "addressable_shards", ())] or [array]:
        for layer in np.asarray(part).reshape(-1, *part.shape[_count_leading(tree) :]):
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
    facts = _list_facts(tree, wanted)
    _state.check_description(label, np.asarray(state[label]), _describe_one(tree), **facts)
    entries = {}
    for name, like in wanted.items():
        array = state[prefix + name]
        check_array(
            prefix + name, Spec(array.shape, array.dtype.name), like.shape, (like.dtype.name,)
        )
        _check_values(prefix + name, array, tree)
        entries[name] = jax.device_put(array, like.sharding)
    shapes, structure = jax.tree.flatten(_blank(tree))
    leaves: list[jax.Array] = _pack(entries, tuple(shapes), structure)
    return leaves
