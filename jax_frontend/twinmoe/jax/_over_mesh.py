"""The `shard_map` around an expert-parallel block, for the module that is given a mesh."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from twinmoe._specs import check_type
from twinmoe._weights import Block, MixedExperts, TensorShards
from twinmoe.jax._group import GroupName
from twinmoe.jax._meshes import Axes, name_axes
from twinmoe.jax._tensor_parallel import find_axes, refuse_lora, reshard, sum_own_shard


def find_group(mesh: Mesh, group: GroupName, block: Block[Any]) -> Axes:
    """The axes that the experts lie over. Any others would move them on every call."""
    check_type("mesh", mesh, Mesh)
    if isinstance(block.experts, MixedExperts):
        raise ValueError("experts in mixed formats cannot be sharded over a mesh")
    axes, array = name_axes(group), jax.tree.leaves(block.experts)[0]
    if not isinstance(array, jax.core.Tracer):
        sharding = getattr(array, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh != mesh:
            raise ValueError("block.experts must lie on mesh; give load_block a NamedSharding")
        axis = block.router.weight.ndim - 2 + isinstance(block.experts, TensorShards)
        held = name_axes((*sharding.spec, *[None] * array.ndim)[axis])
        if axes and axes != held:
            raise ValueError(f"group is {axes}, but block.experts is sharded over {held}")
        axes = held
    if not axes or not set(axes) <= set(mesh.axis_names):
        raise ValueError(
            f"block.experts must be sharded over a group of {mesh.axis_names}, not {axes}"
        )
    return axes


def run_over_mesh(
    run: Callable[..., jax.Array],
    mesh: Mesh,
    group: Axes,
    batch_invariant: bool,
    block: Any,
    lora: Any,
    tokens: tuple[Any, ...],
) -> jax.Array:
    """`run(block, lora, *tokens)` on each device. `tokens` are x, any padding and any token ids.

    They are spread over every mesh axis that does not cut channels, with padding to fill it.
    """
    cuts = block.experts.mesh_axes if isinstance(block.experts, TensorShards) else ()
    rows = tuple(name for name in mesh.axis_names if name not in cuts)
    (x, padding, token_ids), kinds = tokens, mesh.abstract_mesh
    count, before = len(x), find_axes(x)
    if spare := -count % math.prod(mesh.shape[name] for name in rows):

        def pad(array: jax.Array, value: int = 0) -> jax.Array:
            widths = [(0, spare)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(reshard(array, kinds), widths, constant_values=value)

        padding = pad(jnp.zeros(count, bool) if padding is None else padding, True)
        x, token_ids = jax.tree.map(pad, (x, token_ids))
    tokens = jax.tree.map(lambda array: reshard(array, kinds, rows), (x, padding, token_ids))
    if cuts:
        refuse_lora(lora)
    lora = jax.tree.map(lambda array: reshard(array, kinds, group), lora)
    specs: Any = {
        "router": PartitionSpec(),
        "experts": PartitionSpec(cuts, group) if cuts else PartitionSpec(group),
        "shared": PartitionSpec(cuts) if cuts else PartitionSpec(),
        "shared_gate": PartitionSpec(),
    }
    spread = PartitionSpec(rows)
    in_specs = Block(**specs), PartitionSpec(group), spread, spread, spread
    run = partial(sum_own_shard, run, batch_invariant) if cuts else run
    y = jax.shard_map(run, mesh=mesh, in_specs=in_specs, out_specs=spread)(block, lora, *tokens)
    return reshard(reshard(y, kinds)[:count] if spare else y, kinds, *before)
