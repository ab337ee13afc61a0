"""Loads checkpoints into torch tensors, and saves them."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import torch
from twinmoe._checkpoints import by_name as _by_name
from twinmoe._checkpoints import loading as _loading
from twinmoe._checkpoints import saving as _saving
from twinmoe._checkpoints import spreading as _spreading
from twinmoe._checkpoints.chunks import CHUNK_BYTES
from twinmoe._checkpoints.files import locate
from twinmoe._checkpoints.targets import parse_device
from twinmoe._weights import Block, Weight
from twinmoe.torch._arguments import check_tensor, dtype_name
from twinmoe.torch._binding import call

Device = torch.device | str | int | None
Loaded = TypeVar("Loaded")


def _find_device(device: Device) -> torch.device:
    if device is None:
        device = torch.get_default_device()
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch.device, str or int, not {type(device).__name__}")
    kind, index = parse_device(str(device))
    if kind == "cpu":
        return torch.device("cpu")
    if (index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device {str(device)!r} is not available: torch sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


# torch does not know NumPy's bfloat16, so the data crosses as bytes.
def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    data = torch.from_numpy(np.atleast_1d(array).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).view(array.shape)


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return data.view(dtype_name(tensor.dtype)).reshape(tensor.shape)


class Target:
    """See `_checkpoints.targets.Target`."""

    chunk_factor = 1

    def __init__(self, device: Device) -> None:
        self.device = _find_device(device)

    def stage(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self.device.type == "cpu" or size > CHUNK_BYTES:  # torch keeps what it has pinned
            return np.empty(shape, dtype)
        with torch.cuda.device(self.device):  # or pinning would start a context on another GPU
            pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return pinned.numpy().view(dtype).reshape(shape)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        # Copied on the CPU too, since JAX shares only memory that is aligned as torch's own is.
        return from_numpy(array).to(self.device, copy=True)

    def allocate(
        self, like: list[torch.Tensor], shapes: list[tuple[int, ...]]
    ) -> list[torch.Tensor]:
        return [tensor.new_empty(shape) for tensor, shape in zip(like, shapes, strict=True)]

    def write(
        self, wholes: list[torch.Tensor], parts: list[torch.Tensor], start: tuple[int, ...]
    ) -> list[torch.Tensor]:
        for whole, part in zip(wholes, parts, strict=True):
            whole[start[:-1]][start[-1] : start[-1] + len(part)] = part
        return wholes


def load_to(device: Device, load: Callable[..., Loaded], *arguments: object) -> Loaded:
    target = Target(device)
    loaded = load(call, target, *arguments)
    if target.device.type == "cuda":
        torch.cuda.current_stream(target.device).synchronize()  # any stream may use the result
    return loaded


def load_block(
    path: str | os.PathLike[str],
    layer: int,
    device: Device = None,
    shard: tuple[int, int] | None = None,
    *,
    tensor_shard: tuple[int, int] | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Block[torch.Tensor]:
    """Loads one MoE layer of a safetensors checkpoint.

    Args:
        path: the checkpoint's folder, or its Hugging Face id if huggingface_hub is installed.
        layer: the index of the decoder layer.
        device: a torch.device, a name such as "cuda:1", or a GPU index. None is the default device.
        shard: (rank, world) loads only that rank's consecutive E / world experts. The router and
            the shared expert stay whole.
        tensor_shard: (rank, world) loads that rank's I / world channels of each expert, and of the
            shared one. The ranks' outputs sum to the whole layer's.
        quantize: a format of `quantize_experts`, for the routed experts of a plain checkpoint.
        group_size: goes with `quantize`, as in `quantize_experts`.
        revision, token, cache_dir: for a Hugging Face id, as in `hf_hub_download`.
    """
    path = locate(path, revision, token, cache_dir)
    options = shard, tensor_shard, quantize, group_size
    return load_to(device, _loading.load_block, path, layer, *options)


def load_blocks(
    path: str | os.PathLike[str],
    layers: Iterable[int] | None = None,
    device: Device = None,
    shard: tuple[int, int] | None = None,
    *,
    tensor_shard: tuple[int, int] | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Block[torch.Tensor]:
    """Loads MoE layers of one form as one block, whose tensors have the layer on a new axis 0.

    `layers` are their indices, or None for all. The rest is as in `load_block`.
    """
    path = locate(path, revision, token, cache_dir)
    options = shard, tensor_shard, quantize, group_size
    return load_to(device, _spreading.load_blocks, path, layers, *options)


def load_weight(
    path: str | os.PathLike[str],
    name: str | Sequence[str],
    device: Device = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Weight[torch.Tensor]:
    """Loads one dense layer, with its bias, for `linear`.

    `name` is the module's, such as "model.layers.0.self_attn.q_proj". A list of names gives a
    stack. The rest is as in `load_block`.
    """
    path = locate(path, revision, token, cache_dir)
    return load_to(device, _by_name.load_weight, path, name)


def load_tensor(
    path: str | os.PathLike[str],
    name: str | Sequence[str],
    device: Device = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> torch.Tensor:
    """Loads a tensor as it is stored, or a quantized module's ".weight" in float32.

    `name` is the tensor's, such as "model.norm.weight". The rest is as in `load_weight`.
    """
    tensors = _by_name.NamedTensors(locate(path, revision, token, cache_dir), name)
    tensor: torch.Tensor = load_to(device, lambda _, target: tensors.load(target))
    return tensor


def _download(name: str, tensor: torch.Tensor) -> NDArray[Any]:
    check_tensor(name, tensor)
    return to_numpy(tensor)


def save_block(block: Block[torch.Tensor], path: str | os.PathLike[str], layer: int = 0) -> None:
    """Writes `block` to a new or empty folder, as a compressed-tensors checkpoint of one layer.

    `load_block(path, layer)` reads it back.
    """
    _saving.save_block(_download, block, path, layer)
