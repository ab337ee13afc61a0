"""The device that weights are loaded to, and writing a tree to it piece by piece."""

import re
from collections.abc import Iterable
from typing import Any, Generic, Protocol

from numpy.typing import NDArray

from twinmoe._weights import Array
from twinmoe._weights.trees import map_arrays


class Target(Protocol[Array]):
    """One device of one framework."""

    chunk_factor: int  # its chunks are so many times `CHUNK_BYTES`

    def stage(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """An empty host array of the kind that uploads fastest."""

    def upload(self, array: NDArray[Any]) -> Array:
        """The result may share the array's memory."""

    def allocate(self, like: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        """Arrays of the same dtypes. They come in lists, for each of which JAX compiles once."""

    def write(self, wholes: list[Array], parts: list[Array], start: tuple[int, ...]) -> list[Array]:
        """Updates each whole in place, from `start` on along the last axis that this indexes.

        On return, uploaded arrays may be overwritten.
        """


def parse_device(name: str) -> tuple[str, int | None]:
    """Gives "cpu" or "cuda", and the index if there is one. A bare number is a GPU's index."""
    match = re.fullmatch(r"(cpu|cuda|gpu)(?::(\d+))?|(\d+)", name.lower())
    if not match:
        raise ValueError(f"device must be the CPU or a CUDA GPU, such as 'cuda:0', not {name!r}")
    index = match[2] or match[3]
    return "cpu" if match[1] == "cpu" else "cuda", int(index) if index else None


class Pile(Generic[Array]):
    """A tree on one device that is written piece by piece, so that it never exists twice.

    Given `layers`, it is a stack of that many trees, which are added in turn. A `shard` has the
    axis of `TensorShards` next, with one entry.
    """

    def __init__(
        self, target: Target[Array], layers: int | None = None, shard: bool = False
    ) -> None:
        self._target = target
        self._stack = ((layers,) if layers else ()) + ((1,) if shard else ())
        self._arrays: list[Array] = []
        self._structure: Any = None
        self._added = 0

    @property
    def tree(self) -> Any:
        arrays = iter(self._arrays)
        return map_arrays(lambda _: next(arrays), self._structure)

    def add(self, parts: Iterable[Any], count: int | None = None) -> None:
        """`parts` join along axis 0 to `count` entries. Without it there is one, the whole tree."""
        layer, start = [min(self._added, size - 1) for size in self._stack], 0
        for part in parts:
            arrays: list[Any] = []
            map_arrays(arrays.append, part)
            self._structure = map_arrays(len, part)
            if not self._stack and count in (None, len(arrays[0])):
                self._arrays = arrays
                break
            if not self._arrays:
                shapes = [(*self._stack, count or len(a), *a.shape[1:]) for a in arrays]
                self._arrays = self._target.allocate(arrays, shapes)
            self._arrays = self._target.write(self._arrays, arrays, (*layer, start))
            start += len(arrays[0])
            del part, arrays  # before the next is made
        self._added += 1
