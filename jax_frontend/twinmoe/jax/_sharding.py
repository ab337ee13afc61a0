"""Runs a kernel on each device's own rows. Left alone, XLA would gather every operand.

Manual mesh axes need nothing. Explicit ones are known while tracing, and become a shard_map. Auto
ones are known only to the compiler, which calls back; JAX emits no callback for a single device.
"""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from functools import partial
from typing import Any

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding
from twinmoe.jax._kernel import Kernel, Operands, Ranks, Results
from twinmoe.jax._splits import choose_specs, split_of_compiled, split_of_type


def run_sharded(kernel: Kernel, arrays: Operands) -> Results:
    def rule(
        size: int, batched: list[dict[str, bool]], arrays: Operands
    ) -> tuple[Results, tuple[bool, ...]]:
        # Split first and fold after: merging sharded axes would move data.
        results = run_sharded(kernel.vmap(batched[0]), arrays)
        return results, (True,) * len(results)

    run = jax.custom_batching.custom_vmap(lambda arrays: _over_mesh(kernel, arrays))
    run.def_vmap(rule)
    results: Results = run(arrays)
    return results


def _find_mesh(arrays: Operands) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in arrays.values()]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _over_mesh(kernel: Kernel, arrays: Operands) -> Results:
    mesh = _find_mesh(arrays)
    # Without a mesh, jit's in_shardings may still bring one.
    auto = mesh.empty or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    if not mesh.explicit_axes:
        return _over_auto_axes(kernel, arrays) if auto else kernel.run(arrays)
    specs, outs, ranks = choose_specs(kernel, {n: split_of_type(a) for n, a in arrays.items()})
    result, shardings = outs[0], tuple(NamedSharding(mesh, spec) for spec in outs)
    arrays = {n: jax.reshard(a, NamedSharding(mesh, specs[n])) for n, a in arrays.items()}
    # shard_map refuses a mesh axis that a vmap is using.
    if auto or any(result.partitions[:-1]):
        run = jax.sharding.auto_axes(
            partial(_over_auto_axes, kernel),
            axes=mesh.explicit_axes,
            out_sharding=shardings,
        )
    elif not any(result.partitions) and not any(ranks):
        # Nothing is split. shard_map needs a mesh axis, and an enclosing vmap may be using all.
        results: Results = jax.reshard(kernel.run(arrays), shardings)
        return results
    else:
        run = jax.shard_map(
            partial(kernel.run_locally, ranks), mesh=mesh, in_specs=(specs,), out_specs=outs
        )
    results = run(arrays)
    return results


def _factors(name: str, rank: int, axes: tuple[int, ...]) -> ArrayMapping:
    shared = [f"rows{axis}" for axis in axes]
    return ArrayMapping(*shared, *(f"{name}_{axis}" for axis in range(len(axes), rank)))


def _over_auto_axes(kernel: Kernel, arrays: Operands) -> Results:
    traced_mesh, names = _find_mesh(arrays), sorted(arrays)  # JAX flattens a dict in sorted order

    def sharding_rule(mesh: Any, operands: Any, results: Any) -> SdyShardingRule:
        leading = tuple(range(kernel.depth))
        return SdyShardingRule(
            tuple(
                _factors(n, t.rank, kernel.axes[n]) for n, t in zip(names, operands, strict=True)
            ),
            tuple(
                _factors(f"result{i}", t.rank, leading[: kernel.depth - kernel.summed[i]])
                for i, t in enumerate(results)
            ),
        )

    def run_locally(ranks: Ranks, arrays: Operands) -> Results:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # hides the caller's set_mesh
            return kernel.run_locally(ranks, arrays)

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        # Often only one of tracing and compiling has seen the mesh.
        flat = AbstractMesh((results[0].sharding.num_devices,), ("devices",))
        mesh = next(m for m in (traced_mesh, mesh.abstract_mesh, flat) if not m.empty)
        # Inside a shard_map, the compiler numbers the devices along the other axes alone.
        sizes = {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}
        mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
        splits = {name: split_of_compiled(array, mesh) for name, array in operands[0].items()}
        specs, outs, ranks = choose_specs(kernel, splits)
        if ranks.axes and traced_mesh.manual_axes:  # collectives would take those numbers
            raise ValueError(
                f"experts is sharded over {ranks.axes}; add it to the shard_map's axes"
            )
        if ranks.summed_axes and any(kernel.summed) and traced_mesh.manual_axes:
            raise ValueError(
                f"gradients are summed over {ranks.summed_axes}; add it to the shard_map's axes"
            )
        shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
        run = partial(run_locally, ranks)
        return mesh, run, tuple(NamedSharding(mesh, spec) for spec in outs), (shardings,)

    run = custom_partitioning(lambda arrays: kernel.run(arrays))
    run.def_partition(partition, sharding_rule=sharding_rule, decode_shardings=False)
    results: Results = run(arrays)
    return results
