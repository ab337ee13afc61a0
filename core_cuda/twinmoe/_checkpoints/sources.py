"""What a dialect returns: arrays in stored form, described but not yet read."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmoe._packing import Stored
from twinmoe._specs import Spec


class Source(Protocol):
    """A tensor as it lies on disk, or a dialect's conversion of one."""

    @property
    def label(self) -> str: ...

    @property
    def spec(self) -> Spec: ...

    def read_into(self, out: NDArray[Any]) -> None:
        """Fills a contiguous array of `spec`. Called from several threads."""


class Matrix(NamedTuple):
    """One projection of one expert."""

    format: str
    group_size: int | None
    stored: Stored[Source]


@dataclass(frozen=True)
class Finite:
    """A source in which NaN and Inf are errors."""

    source: Source

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def spec(self) -> Spec:
        return self.source.spec

    def read_into(self, out: NDArray[Any]) -> None:
        self.source.read_into(out)
        # np.isfinite on 16-bit floats is slower than the read; testing the exponent bits is not.
        bits = f"u{out.itemsize}"
        exponent = np.array(np.inf, out.dtype).view(bits)
        if (out.view(bits) & exponent).max() == exponent:
            raise ValueError(f"{self.label} holds NaN or Inf")


def read(source: Source) -> NDArray[Any]:
    out = np.empty(*source.spec)
    source.read_into(out)
    return out
