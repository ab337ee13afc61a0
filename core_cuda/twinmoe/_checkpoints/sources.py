"""Arrays that are described but not yet read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.safetensors import Tensor, keeping_files_open
from twinmoe._specs import E4M3, Spec

E8M0 = "float8_e8m0fnu"
_BAND_BYTES = 2**20  # a strided copy from this much stays in the cache
_RECODED_BYTES = 2**18  # and so do the passes over a few times this much

# By dtype: the size in bytes, and the lowest bit pattern that is not finite.
_NOT_FINITE = {
    "float32": (4, 0x7F800000),
    "bfloat16": (2, 0x7F80),
    "float16": (2, 0x7C00),
    E4M3: (1, 0x7F),
    E8M0: (1, 0xFF),
}


class Source(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def spec(self) -> Spec: ...

    def read_into(self, out: NDArray[Any]) -> None:
        """Fills a contiguous array of `spec`. Called from several threads."""


def read(source: Source) -> NDArray[Any]:
    out = np.empty(*source.spec)
    source.read_into(out)
    return out


def _is_finite(array: NDArray[Any], holds: str) -> bool:
    """np.isfinite on narrow floats is slower than the read; two integer maxima are not."""
    if holds not in _NOT_FINITE:
        return True
    size, lowest = _NOT_FINITE[holds]
    flat, sign = array.reshape(-1), 1 << (8 * size - 1)
    positive, negative = (int(flat.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return positive < lowest and negative < (sign | lowest)


def check_finite(label: str, array: NDArray[Any], holds: str) -> None:
    if not _is_finite(array, holds):
        raise ValueError(f"{label} holds NaN or Inf")


@lru_cache
def _find_strides(spec: Spec) -> tuple[int, ...]:
    size = np.dtype(spec.dtype).itemsize
    return tuple(size * math.prod(spec.shape[axis + 1 :]) for axis in range(len(spec.shape)))


@dataclass(slots=True)  # not frozen, which would triple the time to make a model's 100,000
class View:
    """Part of a tensor on disk, as a NumPy view is of an array. `offset` and `strides` are bytes.

    `holds` is what its bytes mean, whatever dtype they are handed over in. If that is a float,
    NaN and Inf are errors.
    """

    tensor: Tensor
    spec: Spec
    offset: int
    strides: tuple[int, ...]
    holds: str

    @staticmethod
    def of(tensor: Tensor) -> "View":
        return View(tensor, tensor.spec, 0, _find_strides(tensor.spec), tensor.spec.dtype)

    @property
    def label(self) -> str:
        return self.tensor.label

    def reshape(self, shape: tuple[int, ...], dtype: str | None = None) -> "View":
        """The same bytes, which must be contiguous, in another shape and dtype."""
        spec = Spec(shape, dtype or self.spec.dtype)
        return View(self.tensor, spec, self.offset, _find_strides(spec), self.holds)

    def entry(self, index: int) -> "View":
        spec = Spec(self.spec.shape[1:], self.spec.dtype)
        offset = self.offset + index * self.strides[0]
        return View(self.tensor, spec, offset, self.strides[1:], self.holds)

    def window(self, axis: int, span: slice) -> "View":
        shape, strides = list(self.spec.shape), list(self.strides)
        taken = range(shape[axis])[span]
        offset = self.offset + taken.start * strides[axis]
        shape[axis], strides[axis] = len(taken), strides[axis] * taken.step
        spec = Spec(tuple(shape), self.spec.dtype)
        return View(self.tensor, spec, offset, tuple(strides), self.holds)

    def transpose(self) -> "View":
        spec = Spec(self.spec.shape[::-1], self.spec.dtype)
        return replace(self, spec=spec, strides=self.strides[::-1])

    def read_into(self, out: NDArray[Any]) -> None:
        self.read_unchecked(out)
        if self.holds in _NOT_FINITE:
            check_finite(self.label, out, self.holds)

    def read_unchecked(self, out: NDArray[Any]) -> None:
        if self.strides == out.strides or out.size <= 1:
            self.tensor.read_bytes(self.offset, out.reshape(-1).view(np.uint8))
        else:
            self._gather(out.view(f"u{out.itemsize}"))

    def _gather(self, out: NDArray[Any]) -> None:
        strides = self.strides
        if strides[0] < strides[-1]:
            out, strides = out.T, strides[::-1]  # so that bands follow the file's order
        step = max(_BAND_BYTES // strides[0], 1)
        for start in range(0, len(out), step):
            band = out[start : start + step]
            last = sum((n - 1) * stride for n, stride in zip(band.shape, strides, strict=True))
            data = np.empty(last + out.itemsize, np.uint8)
            self.tensor.read_bytes(self.offset + start * strides[0], data)
            band[...] = np.ndarray(band.shape, out.dtype, data, strides=strides)


@dataclass(frozen=True)
class Computed:
    """A small array that NumPy makes. What `compute` returns is broadcast and cast to `spec`."""

    label: str
    spec: Spec
    compute: Callable[[], Any]

    def read_into(self, out: NDArray[Any]) -> None:
        out[...] = self.compute()


@dataclass(frozen=True)
class Recoded:
    """Some `rows` of a matrix that `recode` makes from a stored one, band by band.

    It makes `made` rows from each `taken` rows, and keeps the columns apart.
    """

    stored: View
    recode: Callable[[NDArray[Any]], NDArray[Any]]
    taken: int
    made: int
    rows: range

    @staticmethod
    def of(
        stored: View, recode: Callable[[NDArray[Any]], NDArray[Any]], taken: int = 1, made: int = 1
    ) -> "Recoded":
        return Recoded(stored, recode, taken, made, range(stored.spec.shape[0] // taken * made))

    @property
    def label(self) -> str:
        return self.stored.label

    @property
    def spec(self) -> Spec:
        return Spec((len(self.rows), self.stored.spec.shape[1]), self.stored.spec.dtype)

    def window(self, axis: int, span: slice) -> "Recoded":
        if axis == 0:
            return replace(self, rows=self.rows[span])
        return replace(self, stored=self.stored.window(axis, span))

    def read_into(self, out: NDArray[Any]) -> None:
        step = max(_RECODED_BYTES // out.strides[0], 1) * self.made
        for start in range(0, len(out), step):
            rows = self.rows[start : start + step]
            first, skipped = divmod(rows[0], self.made)
            span = slice(first * self.taken, (rows[-1] // self.made + 1) * self.taken)
            band = self.recode(read(self.stored.window(0, span))).view(out.dtype)
            out[start : start + step] = band[skipped :: rows.step][: len(rows)]


def read_stack(sources: Sequence[Source], out: NDArray[Any]) -> None:
    """Into `out`, along axis 0. One check for all spares the threads their turns at the GIL."""
    views = [each for each in sources if isinstance(each, View)]
    with keeping_files_open():
        if len(views) == len(sources) and len({each.holds for each in views}) == 1:
            for view, slot in zip(views, out, strict=True):
                view.read_unchecked(slot)
            if _is_finite(out, views[0].holds):
                return
        for source, slot in zip(sources, out, strict=True):  # which names one that is not
            source.read_into(slot)


def take(source: Source, axis: int, indices: NDArray[Any]) -> Source:
    shape = (*source.spec.shape[:axis], len(indices), *source.spec.shape[axis + 1 :])
    spec = Spec(shape, source.spec.dtype)
    return Computed(source.label, spec, lambda: read(source).take(indices, axis))


def window(source: Source, axis: int, span: slice) -> Source:
    if isinstance(source, View | Recoded):
        return source.window(axis, span)
    return take(source, axis, np.arange(source.spec.shape[axis])[span])
