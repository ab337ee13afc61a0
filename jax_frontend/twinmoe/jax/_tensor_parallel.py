"""Runs `TensorShards`. They are a batch of weights, which stays where it lies."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from twinmoe._specs import ACTIVATION_DTYPES, check_array, check_type
from twinmoe._weights import TensorShards, Weight
from twinmoe.jax._arguments import spec_of
from twinmoe.jax._meshes import Axes, name_axes

Shards = TensorShards[jax.Array]


def reshard(array: jax.Array, mesh: Any, *entries: Axes) -> jax.Array:
    """Along Explicit axes, where JAX moves nothing unasked. On the others the compiler chooses."""
    if not mesh.explicit_axes:
        return array
    kept = (tuple(name for name in axes if name in mesh.explicit_axes) for axes in entries)
    moved: jax.Array = jax.reshard(
        array, NamedSharding(mesh, PartitionSpec(*(a or None for a in kept)))
    )
    return moved


def find_axes(array: jax.Array) -> list[Axes]:
    """The Explicit mesh axes that split each of its own."""
    return [name_axes(entry) for entry in jax.typeof(array).sharding.spec.partitions]


def _find_mesh(shards: Shards) -> Any:
    """With its devices where they are known, since an eager `reshard` needs them."""
    array = jax.tree.leaves(shards)[0]
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return (sharding if isinstance(sharding, NamedSharding) else jax.typeof(array).sharding).mesh


def _find_row_axes(tokens: jax.Array, shards: Shards) -> Axes:
    """Every shard needs every token."""
    rows = find_axes(tokens)[0] if tokens.ndim else ()
    return tuple(name for name in rows if name not in shards.mesh_axes)


def _check_all_held(shards: Shards) -> None:
    """Within a `shard_map`, nothing shows whether its specs gave each device the right shard."""
    if (held := jax.tree.leaves(shards)[0].shape[0]) != shards.count:
        raise ValueError(
            f"weights cut by {shards.cut} must have their {shards.count} shards on axis 0, not "
            f"{held}; slice a stack of layers first, and run them under jit, outside any shard_map"
        )


def refuse_lora(lora: object) -> None:
    if lora is not None:
        raise ValueError("lora cannot go with experts whose channels are cut over a mesh")


def _add_up(parts: jax.Array, mesh: Any, batch_invariant: bool) -> jax.Array:
    """Along axis 0. An all-reduce may add in an order that depends on the token's place."""
    if not batch_invariant:
        return parts.sum(0, jnp.float32).astype(parts.dtype)
    gathered = reshard(parts, mesh, (), *find_axes(parts)[1:]).astype(jnp.float32)
    total: jax.Array = reduce(jnp.add, list(gathered))
    return total.astype(parts.dtype)


def sum_channels(
    run: Callable[..., jax.Array],
    experts: tuple[Any, ...],
    tokens: tuple[Any, ...],
    batch_invariant: bool,
) -> jax.Array:
    """Sums `run(*experts, *tokens)` over the shards. All but the first of each may be None."""
    shards, x = experts[0], tokens[0]
    _check_all_held(shards)
    mesh, inner = _find_mesh(shards), tuple(each and each._shards for each in experts)
    whole = jax.tree.map(lambda a: reshard(a, mesh, _find_row_axes(a, shards)), tokens)
    parts = jax.vmap(lambda inner: run(*inner, *whole))(inner)
    return reshard(_add_up(parts, mesh, batch_invariant), mesh, *find_axes(x))


def _check_shared(block: Any) -> None:
    if block.shared is not None:  # or every shard would add all of it
        check_type("block.shared, beside experts that are cut,", block.shared, TensorShards)


def sum_block(
    run: Callable[..., jax.Array], block: Any, tokens: tuple[Any, ...], batch_invariant: bool
) -> jax.Array:
    """`sum_channels` of `run(block, *tokens)`."""
    _check_shared(block)

    def run_shard(experts: Any, shared: Any, *tokens: Any) -> jax.Array:
        return run(replace(block, experts=experts, shared=shared), *tokens)

    return sum_channels(run_shard, (block.experts, block.shared), tokens, batch_invariant)


def sum_own_shard(
    run: Callable[..., jax.Array], batch_invariant: bool, block: Any, *tokens: Any
) -> jax.Array:
    """`sum_block` within a `shard_map` that gives each device its own shard."""
    _check_shared(block)
    shards, cut = block.experts, (block.experts, block.shared)
    experts, shared = jax.tree.map(lambda a: a.squeeze(0), [each and each._shards for each in cut])
    y, axes = run(replace(block, experts=experts, shared=shared), *tokens), shards.mesh_axes
    if not batch_invariant:
        total: jax.Array = jax.lax.psum(y.astype(jnp.float32), axes).astype(y.dtype)
        return total
    own = jnp.arange(shards.count)[:, None, None] == jax.lax.axis_index(axes)
    return _add_up(jax.lax.psum(jnp.where(own, y, 0), axes), _find_mesh(shards), batch_invariant)


def count_features(weight: Weight[jax.Array] | Shards) -> tuple[int, int]:
    """The outputs and the inputs of the whole."""
    if isinstance(weight, Weight):
        return weight.out_features, weight.in_features
    check_type("weight", weight._shards, Weight)
    rows, columns = count_features(weight._shards)
    return (
        (rows * weight.count, columns) if weight.cut == "rows" else (rows, columns * weight.count)
    )


def linear(
    run: Callable[[jax.Array, Any], jax.Array], x: jax.Array, weight: Shards, batch_invariant: bool
) -> jax.Array:
    """A cut by rows leaves the outputs sharded, which is how a cut by columns takes its inputs."""
    outputs, inputs = count_features(weight)
    check_array("x", spec_of("x", x), ("T", inputs), ACTIVATION_DTYPES)
    _check_all_held(weight)
    mesh, rows = _find_mesh(weight), _find_row_axes(x, weight)
    if weight.cut == "rows":
        parts = jax.vmap(run, (None, 0), 1)(reshard(x, mesh, rows), weight._shards)
        return parts.reshape(len(x), outputs)
    x = reshard(x, mesh, rows, weight.mesh_axes).reshape(
        len(x), weight.count, inputs // weight.count
    )
    return _add_up(jax.vmap(run, (1, 0))(x, weight._shards), mesh, batch_invariant)
