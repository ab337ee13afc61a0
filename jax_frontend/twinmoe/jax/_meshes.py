"""Where a `NamedSharding` puts each slice, and how the loaded slices become one array."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import math
from collections.abc import Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding
from twinmoe._weights import TensorShards
from twinmoe._weights.cuts import Extent

Axes = tuple[str, ...]
Spans = tuple[range, ...]  # a slice of an array, along each axis


def name_axes(entry: Any) -> Axes:
    """Of one entry of a PartitionSpec."""
    return entry if isinstance(entry, tuple) else (entry,) if entry else ()


def find_sharding(array: Any) -> Any:
    """None if it is unknown. `eval_shape` leaves a mesh without its devices or its Auto axes."""
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
        return sharding
    if not sharding.mesh.explicit_axes:
        return None
    if (mesh := jax.sharding.get_mesh()).abstract_mesh != sharding.mesh:
        raise ValueError(
            f"model lies on an abstract mesh of {dict(sharding.mesh.shape)}; give it its devices "
            "by calling this within jax.set_mesh"
        )
    return sharding.update(mesh=mesh)


def _check(sharding: NamedSharding) -> None:
    spec = sharding.spec
    if not isinstance(sharding.mesh, Mesh):
        raise ValueError("device's mesh must hold devices, not be abstract")
    if spec.unreduced or spec.reduced or PartitionSpec.UNCONSTRAINED in tuple(spec):
        raise ValueError(f"device's spec must be plainly sharded or replicated, not {spec}")
    if not sharding.addressable_devices:
        raise ValueError(f"device's mesh has no device of this process, {jax.process_index()}")


def _find_spans(sharding: NamedSharding, shape: tuple[int, ...]) -> dict[Any, Spans]:
    indices: Any = sharding.addressable_devices_indices_map(shape)
    return {
        device: tuple(range(size)[span] for size, span in zip(shape, index, strict=True))
        for device, index in indices.items()
    }


def list_slices(sharding: NamedSharding, shape: tuple[int, ...], label: str) -> dict[Spans, Any]:
    """For each slice of an array that this process holds, one device that holds it."""
    _check(sharding)
    counts = [math.prod(sharding.mesh.shape[n] for n in name_axes(e)) for e in sharding.spec]
    if len(counts) > len(shape) or any(size % n for size, n in zip(shape, counts, strict=False)):
        raise ValueError(f"device's spec cuts {counts} ways, but {label} has shape {list(shape)}")
    devices: dict[Spans, Any] = {}
    for device, spans in _find_spans(sharding, shape).items():
        devices.setdefault(spans, device)
    return devices


def join_slices(
    sharding: NamedSharding, shape: tuple[int, ...], parts: Mapping[Spans, jax.Array]
) -> jax.Array:
    """Only further holders of a slice get a copy, and nothing passes between processes."""
    on = partial(make_single_device_sharding, memory_kind=sharding.memory_kind)
    placed = [
        jax.device_put(parts[spans], on(device))
        for device, spans in _find_spans(sharding, shape).items()
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)


class Grid:
    """How a sharding cuts two axes of packed weights, which follow the layers if they are stacked.

    Attributes:
        axes, sizes: for each of the two, the mesh axes that cut it and into how many slices.
        devices: by place along the two, for each part that this process holds, a device that does.
    """

    def __init__(self, sharding: NamedSharding, stacked: bool, names: tuple[str, str]) -> None:
        _check(sharding)
        self._sharding, self._lead = sharding, int(stacked)
        entries = [*map(name_axes, sharding.spec), (), (), ()]
        if any(entries[: self._lead] + entries[self._lead + 2 :]):
            raise ValueError(
                f"device's spec may shard only axis {self._lead}, {names[0]}, and axis "
                f"{self._lead + 1}, {names[1]}, not {sharding.spec}"
            )
        self.axes = entries[self._lead], entries[self._lead + 1]
        self.sizes = tuple(map(self._count, self.axes))
        slices = list_slices(self._place(*self.axes), self.sizes, "")
        self.devices = {(rows[0], columns[0]): each for (rows, columns), each in slices.items()}

    def _count(self, axes: Axes) -> int:
        return math.prod(self._sharding.mesh.shape[name] for name in axes)

    def _place(self, *entries: Axes) -> NamedSharding:
        while entries and not entries[-1]:  # so that the spec fits arrays of any rank
            entries = entries[:-1]
        return self._sharding.update(spec=PartitionSpec(*(axes or None for axes in entries)))

    def _join_arrays(self, parts: Mapping[tuple[int, int], Any], runs: Axes, cuts: Axes) -> Any:
        lead, count = self._lead, self._count(cuts)

        def arrange(layers: Any, run: Any, shard: Any) -> tuple[Any, ...]:
            """The leading axes in their order."""
            return (layers,) * lead + (shard,) * (count > 1) + (run,)

        sharding = self._place(*arrange((), runs, cuts))

        def join(*arrays: jax.Array) -> jax.Array:
            own = arrays[0].shape
            counts = arrange(1, self._count(runs), count)
            shape = tuple(map(math.prod, zip_longest(own, counts, fillvalue=1)))
            corners = (zip_longest(own, arrange(0, *place), fillvalue=0) for place in parts)
            spans = [tuple(range(i * n, (i + 1) * n) for n, i in corner) for corner in corners]
            return join_slices(sharding, shape, dict(zip(spans, arrays, strict=True)))

        return jax.tree.map(join, *parts.values())

    def join(
        self, cut: str, extent: Extent, parts: Mapping[tuple[int, int], Any], runs: Axes, cuts: Axes
    ) -> Any:
        """One tree, from those of each run along axis 0 and each tensor shard."""
        tree, count = self._join_arrays(parts, runs, cuts), self._count(cuts)
        if count == 1:
            return tree
        return TensorShards(_shards=tree, _extent=extent, count=count, cut=cut, mesh_axes=cuts)

    def replicate(self, tree: Any) -> Any:
        """`jax.device_put` would send the arrays between processes, to see that they agree."""
        return self._join_arrays({(0, 0): tree}, (), ())
