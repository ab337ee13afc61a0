"""Where a safetensors file's tensors lie, and ranged reads of them.

The library parses and validates the file. It cannot read part of a tensor into a buffer of ours,
from several threads, so that is done here.
"""

import math
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from twinmoe._checkpoints.files import MAX_JSON_BYTES
from twinmoe._specs import Spec

_LENGTH_BYTES = 8
_MOST_OPEN = 4  # files of one thread
_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class _OpenFiles(threading.local):
    by_path: dict[Path, int] | None = None


_open_files = _OpenFiles()


@contextmanager
def keeping_files_open() -> Iterator[dict[Path, int]]:
    """For this thread's reads. In a sandboxed container an open costs more than a small read."""
    outer, opened = _open_files.by_path, dict[Path, int]()
    try:
        _open_files.by_path = opened
        yield opened
    finally:
        _open_files.by_path = outer
        for file in opened.values():
            os.close(file)


@dataclass(frozen=True)
class Tensor:
    """A tensor on disk. Its dtype is NumPy's name, or the file's if NumPy has none."""

    path: Path
    name: str
    spec: Spec
    start: int
    end: int

    @property
    def label(self) -> str:
        return f"{self.path}: {self.name}"

    def read_bytes(self, offset: int, out: NDArray[np.uint8]) -> None:
        """Not mapped, since a mapped file that shrinks ends the process."""
        if (opened := _open_files.by_path) is not None:
            return self._read(opened, offset, out)
        with keeping_files_open() as opened:
            return self._read(opened, offset, out)

    def _read(self, opened: dict[Path, int], offset: int, out: NDArray[np.uint8]) -> None:
        if (file := opened.get(self.path)) is None:
            if len(opened) == _MOST_OPEN:
                os.close(opened.popitem()[1])
            file = opened[self.path] = os.open(self.path, os.O_RDONLY)
        done = 0
        while done < len(out):
            if not (count := os.preadv(file, [out.data[done:]], self.start + offset + done)):
                raise ValueError(f"{self.path} is truncated: it ends within {self.name}")
            done += count


@cache
def _describe_dtype(code: str) -> tuple[str, int]:
    """`Tensor`'s name for it, and its bits: the first number in a code such as F6_E2M3."""
    bits = re.search(r"\d+", code)
    return _DTYPES[code].name if code in _DTYPES else code, int(bits[0]) if bits else 8


def open_file(path: Path, framework: str = "numpy", backend: str = "pread") -> Any:
    """The library's handle to a file that it has found whole."""
    try:
        return safe_open(path, framework, backend=backend)
    except SafetensorError as error:
        cause = f"is truncated or damaged, or is not a safetensors file: {error}"
    with path.open("rb") as file:
        if file.read(_LENGTH_BYTES) == b"version ":
            cause = "is a Git LFS pointer, not the weights; run `git lfs pull`"
    raise ValueError(f"{path} {cause}")


def read_header(path: Path) -> Mapping[str, Tensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        return _list_tensors(path, size, file.read(min(length, size, MAX_JSON_BYTES)))


# A shard may hold many layers, and take longer to parse than one of them to load. The key has the
# header's text and the file's size, which are all that is validated, so an entry is never stale.
@lru_cache(maxsize=4)
def _list_tensors(path: Path, size: int, text: bytes) -> Mapping[str, Tensor]:
    tensors, start = {}, _LENGTH_BYTES + len(text)
    with open_file(path) as file:
        # It gives no offsets, but has checked that the tensors fill the file without gaps.
        for name in file.offset_keys():
            entry = file.get_slice(name)
            shape, (dtype, bits) = tuple(entry.get_shape()), _describe_dtype(entry.get_dtype())
            end = start + math.prod(shape) * bits // 8
            tensors[name], start = Tensor(path, name, Spec(shape, dtype), start, end), end
    if start != size:
        raise ValueError(f"{path} changed while it was being read")
    return tensors
