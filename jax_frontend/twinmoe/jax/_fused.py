"""The fused mode's buffer, in memory that is shared by peer access and by CUDA IPC."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import math

import numpy as np

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from twinmoe._expert_parallel import FusedBuffer, buffer
from twinmoe._expert_parallel.regions import CPU
from twinmoe._specs import check_type
from twinmoe._weights import Experts
from twinmoe.jax._group import GroupName

_TEXT_BYTES = 1 << 14


def _gather_text(text: str) -> list[str]:
    if jax.process_count() == 1:
        return [text]
    own = np.frombuffer(text.encode().ljust(_TEXT_BYTES), np.uint8)
    with jax.set_mesh(None):
        return [row.tobytes().decode() for row in multihost_utils.process_allgather(own)]


def _find_mesh(experts: Experts[jax.Array]) -> Mesh:
    check_type("experts", experts, Experts)
    codes = experts._down.codes
    concrete = isinstance(codes, jax.Array) and not isinstance(codes, jax.core.Tracer)
    mesh = getattr(codes.sharding, "mesh", None) if concrete else None
    if not isinstance(mesh, Mesh):
        raise ValueError("experts must lie on a mesh, and fused_buffer be called outside any jit")
    return mesh


def _find_seats(mesh: Mesh, axes: tuple[str, ...], world: int) -> list[buffer.Seat]:
    others = [name for name in mesh.axis_names if name not in axes]
    order = [mesh.axis_names.index(name) for name in (*others, *axes)]
    devices = mesh.devices.transpose(order).reshape(-1, world)
    if devices[0, 0].platform == "cpu" and len(devices) > 1:
        raise ValueError(f"on the CPU the group must span the whole mesh, and {others} too")
    return [
        buffer.Seat(row, rank, CPU if device.platform == "cpu" else device.local_hardware_id)
        for (row, rank), device in np.ndenumerate(devices)
        if device.process_index == jax.process_index()
    ]


def fused_buffer(
    group: GroupName,
    experts: Experts[jax.Array],
    top_k: int,
    max_tokens: int,
    *,
    timeout: float = buffer.DEFAULT_TIMEOUT,
) -> FusedBuffer:
    """Makes the buffer of `mode="fused"`, for every layer of this shape.

    Every process must call it, outside `jit` and `shard_map`.

    Args:
        group: the name of an axis of the experts' mesh, or a tuple of them.
        experts: all those of any such layer, placed on the mesh.
        max_tokens: the most that a rank will bring to a call.
        timeout: the seconds that a call waits for another rank.
    """
    axes = group if isinstance(group, tuple) else (group,)

    def request() -> buffer.Request:
        mesh = _find_mesh(experts)
        names = tuple(str(name) for name in axes if name in mesh.axis_names)
        if not names or len(set(names)) != len(axes):
            raise ValueError(
                f"group must name axes of the mesh {list(mesh.axis_names)}, not {group!r}"
            )
        world = math.prod(mesh.shape[name] for name in names)
        shape = buffer.state_shape(world, experts, top_k, max_tokens, each=world)
        return buffer.Request(
            (names, mesh.shape_tuple), shape, _find_seats(mesh, names, world), timeout
        )

    return buffer.make_buffer(
        buffer.Processes(_gather_text, "process"), request, buffer.connect_regions
    )
