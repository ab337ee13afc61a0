"""Memory that the ranks of one machine can all address, where the framework has none."""

import mmap
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from twinmoe import _native

CPU = -1

_IMPORT = uuid.uuid4().hex
_MAPPED: list[object] = []  # for good, as the library keeps the addresses


class Region(NamedTuple):
    """`handle` is a CUDA IPC handle in hex, or on the CPU a file's name."""

    process: str
    device: int
    address: int
    handle: str


def _this_process() -> str:
    return f"{_IMPORT}-{os.getpid()}"


def _map(path: str) -> int:
    with open(path, "r+b") as file:
        view = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    _MAPPED.append(view)
    return view.ctypes.data


@contextmanager
def allocate(device: int, size: int) -> Iterator[Region]:
    """Other processes can `reach` the region until the context ends, and use it for good."""
    if device != CPU:
        address, handle = _native.allocate(device, size)
        yield Region(_this_process(), device, address, handle.hex())
        return
    folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.NamedTemporaryFile(prefix="twinmoe-", dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size)  # or a full folder would end in a bus error
        yield Region(_this_process(), device, _map(file.name), file.name)


def reach(device: int, region: Region) -> int:
    """The region's address for `device`."""
    if (device == CPU) != (region.device == CPU):
        raise ValueError("one is on the CPU and the other on a GPU")
    if region.process != _this_process():
        if device == CPU:
            return _map(region.handle)
        return _native.open(device, bytes.fromhex(region.handle))
    if device != CPU:
        _native.allow_access(device, region.device)
    return region.address
