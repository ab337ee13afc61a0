"""Runs ops on NumPy arrays, through the CPU back end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmoe._declare import Op, Option
from twinmoe._specs import Spec

Host = NDArray[Any]

_ALIGNMENT = 16


def spec_of(array: Host) -> Spec:
    return Spec(array.shape, array.dtype.name)


def _readable(array: Host) -> Host:
    return (
        array if array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0 else array.copy()
    )


def call(
    op: Op, operands: tuple[Host | None, ...], options: tuple[Option, ...], /
) -> tuple[Host, ...]:
    plan = op.plan([None if array is None else spec_of(array) for array in operands], options)
    given = [_readable(array) for array in operands if array is not None]
    made = [np.empty(*spec) for spec in (*plan.results, plan.scratch)]
    plan.native.run([array.ctypes.data for array in given + made], -1, 0)
    return tuple(made[:-1])


class Target:
    """The host's memory, for `_checkpoints.loading`."""

    chunk_factor = 1

    def stage(self, shape: tuple[int, ...], dtype: str) -> Host:
        return np.empty(shape, dtype)

    def upload(self, array: Host) -> Host:
        return array

    def allocate(self, like: list[Host], shapes: list[tuple[int, ...]]) -> list[Host]:
        return [np.empty(shape, array.dtype) for array, shape in zip(like, shapes, strict=True)]

    def write(self, wholes: list[Host], parts: list[Host], start: tuple[int, ...]) -> list[Host]:
        for whole, part in zip(wholes, parts, strict=True):
            whole[start[:-1]][start[-1] : start[-1] + len(part)] = part
        return wholes
