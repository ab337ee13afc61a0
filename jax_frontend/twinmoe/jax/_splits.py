"""Chooses how a kernel is split over a mesh. Activations may move for it; weights never do."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import math

import numpy as np

import jax
from jax.sharding import AbstractMesh, PartitionSpec
from twinmoe.jax._kernel import Kernel, Ranks

# For each axis of an array, the mesh axes that split it, major first.
Split = tuple[tuple[str, ...], ...]


def split_of_type(array: jax.Array) -> Split:
    """The Explicit part of an array's sharding."""
    sharding = jax.typeof(array).sharding
    entries = (e if isinstance(e, tuple) else (e,) for e in sharding.spec.partitions)
    return tuple(tuple(n for n in names if n and sharding.mesh.shape[n] > 1) for names in entries)


def split_of_compiled(array: jax.ShapeDtypeStruct, mesh: AbstractMesh) -> Split:
    """The compiler's shardings have no axis names: they only list the device of each tile."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if sharding.is_replicated():
        return ((),) * len(array.shape)
    devices = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
    # A step along a mesh axis moves along at most one array axis: the further, the more major.
    steps = {
        name: np.argwhere(devices == math.prod(mesh.axis_sizes[i + 1 :]))[0]
        for i, name in enumerate(mesh.axis_names)
        if mesh.shape[name] > 1
    }
    return tuple(
        tuple(sorted((n for n in steps if steps[n][axis]), key=lambda n: -steps[n][axis]))
        for axis in range(array.ndim)
    )


def _spec(split: Split) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in split))


def choose_specs(
    kernel: Kernel, splits: dict[str, Split]
) -> tuple[dict[str, PartitionSpec], tuple[PartitionSpec, ...], Ranks]:
    """The operands' specs and the results', given how the operands are split now."""
    by_expert = next((splits[name][len(kernel.axes[name])] for name in kernel.experts), ())
    beside_experts = {axis for name in kernel.experts for axis in kernel.axes[name]}
    chosen: list[tuple[str, ...]] = [()] * kernel.depth
    for name in *kernel.weights, *kernel.axes:
        for axis, names in zip(kernel.axes[name], splits[name], strict=False):
            taken = sum(chosen, by_expert if axis in beside_experts else ())
            chosen[axis] = chosen[axis] or tuple(n for n in names if n not in taken)
    wanted = {name: tuple(chosen[axis] for axis in axes) for name, axes in kernel.axes.items()}
    wanted |= {name: (*wanted[name], by_expert) for name in kernel.experts if by_expert}
    for name, label in kernel.weights.items():
        kept = dict(enumerate(wanted[name]))
        if any(names and names != kept.get(axis) for axis, names in enumerate(splits[name])):
            raise ValueError(
                f"{label} is sharded as {_spec(splits[name])}, and XLA would gather it on every "
                f"call; use jax.shard_map, or reshard it to {_spec(wanted[name])}"
            )
    token_axes = tuple(name for name in by_expert if name in sum(chosen, ()))
    ranks = Ranks(by_expert, token_axes, tuple(n for n in chosen[-1] if n not in by_expert))
    results = (_spec((*chosen[:-1], by_expert if s else chosen[-1])) for s in kernel.summed)
    return {name: _spec(split) for name, split in wanted.items()}, tuple(results), ranks
