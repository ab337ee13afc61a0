"""Loads checkpoints into JAX arrays, and saves them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jax
import jax.numpy as jnp
from twinmoe._checkpoints import by_name as _by_name
from twinmoe._checkpoints import loading as _loading
from twinmoe._checkpoints import saving as _saving
from twinmoe._checkpoints import spreading as _spreading
from twinmoe._checkpoints.files import Location, locate
from twinmoe._checkpoints.routed import Ranks
from twinmoe._checkpoints.targets import parse_device
from twinmoe._weights import Block, Weight
from twinmoe.jax._arguments import spec_of
from twinmoe.jax._binding import call
from twinmoe.jax._meshes import Grid, join_slices, list_slices


def _find_device(device: Any) -> Any:
    if device is None or isinstance(device, jax.Device):
        return device
    if isinstance(device, jax.sharding.Sharding):
        only, *others = device.device_set
        if others:
            raise ValueError("device must be a NamedSharding if it spans several devices")
        return only
    if isinstance(device, bool) or not isinstance(device, str | int):
        raise TypeError(
            f"device must be a jax.Device, NamedSharding, str or int, not {type(device).__name__}"
        )
    kind, index = parse_device(str(device))
    try:
        devices = jax.local_devices(backend=kind)
    except RuntimeError:
        devices = []
    if (index or 0) >= len(devices):
        raise ValueError(
            f"device {str(device)!r} is not available: JAX sees {len(devices)} {kind} devices"
        )
    return devices[index or 0]


@partial(jax.jit, static_argnums=1, keep_unused=True)  # so that it runs where `like` is
def _allocate(like: list[jax.Array], shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    return [jnp.zeros(shape, array.dtype) for array, shape in zip(like, shapes, strict=True)]


def _put(whole: jax.Array, part: jax.Array, start: tuple[int, ...]) -> jax.Array:
    corner = *start, *[0] * (part.ndim - 1)
    return jax.lax.dynamic_update_slice(whole, part[(None,) * (len(start) - 1)], corner)


def _put_bits(whole: jax.Array, part: jax.Array, start: tuple[int, ...]) -> jax.Array:
    """XLA's CPU back end widens bfloat16 to update it, which is a pass over all of `whole`."""
    return _put(whole.view(jnp.uint16), part.view(jnp.uint16), start).view(whole.dtype)


@partial(jax.jit, donate_argnums=0, static_argnums=3)
def _update(wholes: Any, parts: Any, start: tuple[int, ...], on_cpu: bool) -> Any:
    def update(whole: jax.Array, part: jax.Array) -> jax.Array:
        return (_put_bits if on_cpu and whole.dtype == jnp.bfloat16 else _put)(whole, part, start)

    return jax.tree.map(update, wholes, parts)


class Target:
    """See `targets.Target`. Without a device, arrays stay uncommitted, like JAX's own."""

    chunk_factor = 2  # each chunk costs JAX milliseconds of dispatching

    def __init__(self, device: Any) -> None:
        self.device = _find_device(device)

    def stage(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def upload(self, array: NDArray[Any]) -> jax.Array:
        uploaded: jax.Array = jax.device_put(array, self.device)
        return uploaded

    def allocate(self, like: list[jax.Array], shapes: list[tuple[int, ...]]) -> list[jax.Array]:
        made: list[jax.Array] = _allocate(like, tuple(shapes))
        return made

    def write(
        self, wholes: list[jax.Array], parts: list[jax.Array], start: tuple[int, ...]
    ) -> list[jax.Array]:
        on_cpu = next(iter(wholes[0].devices())).platform == "cpu"
        return [array.block_until_ready() for array in _update(wholes, parts, start, on_cpu)]


@contextmanager
def _eagerly() -> Iterator[None]:
    """Loading reuses its host buffers, so it must run now even if the caller is being traced."""
    with jax.core.eval_context(), ExitStack() as stack:
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))  # under a mesh, packing would span its devices
        yield


def _takes_mesh(device: Any, shard: object, tensor_shard: object) -> bool:
    if not isinstance(device, jax.NamedSharding) or (shard is None and tensor_shard is None):
        return isinstance(device, jax.NamedSharding)
    if device.num_devices > 1:
        name = "tensor_shard" if shard is None else "shard"
        raise ValueError(f"{name} must be None if device spans several devices")
    return False


def _load_over_mesh(
    sharding: jax.NamedSharding, path: Location, layers: Any, stacked: bool, *options: Any
) -> Block[jax.Array]:
    grid = Grid(sharding, stacked, ("the experts", "their channels"))
    targets = {place: Target(device) for place, device in grid.devices.items()}
    slices = "the number of slices in device's spec"
    ranks = Ranks(sorted({rank for rank, _ in targets}), grid.sizes[0], slices)
    spread = _spreading.Spread(targets, ranks, grid.sizes[1], slices, stacked, grid.sizes[1] > 1)
    experts, shared, router, shared_gate, extents = spread.load(call, path, layers, *options)
    shards, join = {(0, cut): each for cut, each in shared.items()}, partial(grid.join, "channels")
    return Block(
        router=grid.replicate(router),
        experts=join(extents[0], experts, *grid.axes),
        shared=join(extents[1], shards, (), grid.axes[1]) if shared else None,
        shared_gate=grid.replicate(shared_gate),
    )


def load_block(
    path: str | os.PathLike[str],
    layer: int,
    device: Any = None,
    shard: tuple[int, int] | None = None,
    *,
    tensor_shard: tuple[int, int] | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Block[jax.Array]:
    """Loads one MoE layer of a safetensors checkpoint.

    Args:
        path: the checkpoint's folder, or its Hugging Face id if huggingface_hub is installed.
        layer: the index of the decoder layer.
        device: a jax.Device, a name such as "cuda:1", or a GPU index. None is the default device.
            A NamedSharding such as that of P("ep") loads each slice of the routed experts straight
            onto its devices, and replicates the rest over the mesh. P("ep", "tp") also cuts the
            experts' channels.
        shard: (rank, world) loads only that rank's consecutive E / world experts. The router and
            the shared expert stay whole.
        tensor_shard: (rank, world) loads that rank's I / world channels of each expert, and of the
            shared one. The ranks' outputs sum to the whole layer's.
        quantize: a format of `quantize_experts`, for the routed experts of a plain checkpoint.
        group_size: goes with `quantize`, as in `quantize_experts`.
        revision, token, cache_dir: for a Hugging Face id, as in `hf_hub_download`.
    """
    path = locate(path, revision, token, cache_dir)
    with _eagerly():
        if _takes_mesh(device, shard, tensor_shard):
            layers = [_loading.read_integer("layer", layer)]
            return _load_over_mesh(device, path, layers, False, quantize, group_size)
        options = shard, tensor_shard, quantize, group_size
        return _loading.load_block(call, Target(device), path, layer, *options)


def load_blocks(
    path: str | os.PathLike[str],
    layers: Iterable[int] | None = None,
    device: Any = None,
    shard: tuple[int, int] | None = None,
    *,
    tensor_shard: tuple[int, int] | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Block[jax.Array]:
    """Loads MoE layers of one form as one block for `scan`, with the layer on a new axis 0.

    `layers` are their indices, or None for all. A NamedSharding as `device` is the stack's, such as
    that of P(None, "ep"). The rest is as in `load_block`.
    """
    path = locate(path, revision, token, cache_dir)
    with _eagerly():
        if _takes_mesh(device, shard, tensor_shard):
            return _load_over_mesh(device, path, layers, True, quantize, group_size)
        options = shard, tensor_shard, quantize, group_size
        return _spreading.load_blocks(call, Target(device), path, layers, *options)


def load_weight(
    path: str | os.PathLike[str],
    name: str | Sequence[str],
    device: Any = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Weight[jax.Array]:
    """Loads one dense layer, with its bias, for `linear`.

    `name` is the module's, such as "model.layers.0.self_attn.q_proj". A list of names gives a
    stack. A NamedSharding as `device` may cut the [N, K] matrix by rows, as P("tp") does, or by
    columns, as P(None, "tp") does. The rest is as in `load_block`.
    """
    path = locate(path, revision, token, cache_dir)
    with _eagerly():
        if not isinstance(device, jax.NamedSharding):
            return _by_name.load_weight(call, Target(device), path, name)
        grid = Grid(device, not isinstance(name, str), ("the rows", "the columns"))
        if min(grid.sizes) > 1:
            raise ValueError(f"device's spec may cut rows or columns, not both as {device.spec}")
        side = int(grid.sizes[1] > 1)
        targets = {place[side]: Target(each) for place, each in grid.devices.items()}
        shards, extent = _by_name.load_weight_shards(
            call, targets, path, name, side, grid.sizes[side]
        )
        placed = {(0, cut): shard for cut, shard in shards.items()}
        weight: Weight[jax.Array] = grid.join(
            ("rows", "columns")[side], extent, placed, (), grid.axes[side]
        )
        return weight


def load_tensor(
    path: str | os.PathLike[str],
    name: str | Sequence[str],
    device: Any = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> jax.Array:
    """Loads a tensor as it is stored, or a quantized module's ".weight" in float32.

    `name` is the tensor's, such as "model.norm.weight". A NamedSharding as `device` may cut any
    axes, and each process reads only its own devices' slices. The rest is as in `load_weight`.
    """
    tensors = _by_name.NamedTensors(locate(path, revision, token, cache_dir), name)
    if jax.dtypes.canonicalize_dtype(dtype := tensors.spec.dtype) != dtype:
        raise TypeError(f"{tensors.label} is {dtype}, which JAX would narrow unless x64 is on")
    with _eagerly():
        if not isinstance(device, jax.NamedSharding):
            return tensors.load(Target(device))
        slices = list_slices(device, tensors.spec.shape, tensors.label)
        parts = {spans: tensors.load(Target(each), spans) for spans, each in slices.items()}
        return join_slices(device, tensors.spec.shape, parts)


def _download(name: str, array: jax.Array) -> NDArray[Any]:
    return np.asarray(array, spec_of(name, array).dtype)


def save_block(block: Block[jax.Array], path: str | os.PathLike[str], layer: int = 0) -> None:
    """Writes `block` to a new or empty folder, as a compressed-tensors checkpoint of one layer.

    `load_block(path, layer)` reads it back.
    """
    _saving.save_block(_download, block, path, layer)
