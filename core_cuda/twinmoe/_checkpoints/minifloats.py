"""FP8 and FP4 matrices, which the dialects store alike under different names."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.config import Config
from twinmoe._checkpoints.matrix import (
    Block,
    Matrix,
    Shape,
    claim_codes,
    claim_grid,
    spread_rows,
)
from twinmoe._checkpoints.sources import E8M0, Computed, Source, View, read
from twinmoe._checkpoints.tensors import Tensors
from twinmoe._specs import E4M3, FLOAT_DTYPES, Spec
from twinmoe._weights.formats import GROUP_STEP, MAX_WIDTH, ceil_div
from twinmoe._weights.packing import Stored

# A calibrated global scale is the largest weight over 2688. Far above this, three projections in
# a row overflow float32.
MAX_GLOBAL_SCALE = 2.0**16


def read_block(settings: Config, key: str) -> Block:
    match settings.values.get(key):
        case [int() | float() as rows, int() | float() as columns] if (
            all(0 < size <= MAX_WIDTH for size in (rows, columns))
            and rows % 1 == columns % GROUP_STEP == 0
        ):
            return int(rows), int(columns)
    raise ValueError(
        f"{settings.label(key)} must be [rows, columns], the columns a multiple of {GROUP_STEP}, "
        f"not {settings.values.get(key)!r:.60}"
    )


def as_e8m0(scales: View) -> View:
    return replace(scales, spec=Spec(scales.spec.shape, "uint8"), holds=E8M0)


def _invert(label: str, stored: NDArray[Any]) -> NDArray[Any]:
    divisors = stored.astype(np.float32)
    if (too_small := np.abs(divisors) < 1 / MAX_GLOBAL_SCALE).any():
        raise ValueError(
            f"{label} holds {divisors[too_small][0]:g}, which would divide the weights out of range"
        )
    return 1 / divisors


def find_fp8(
    tensors: Tensors,
    module: str,
    shape: Shape | None,
    scale: str,
    block: Block,
    e8m0: bool = False,
    divides: bool = False,
) -> Matrix:
    """With `e8m0`, scales may also be stored as exponent bytes. One that `divides` is inverted."""
    codes, shape = claim_codes(tensors, f"{module}.weight", shape, (E4M3,))
    dtypes = (*FLOAT_DTYPES, E8M0, *(["uint8"] if e8m0 else []))
    grid = claim_grid(tensors, f"{module}.{scale}", shape, block, dtypes)
    dtype = grid.spec.dtype
    if dtype not in FLOAT_DTYPES:
        grid, dtype = as_e8m0(grid).reshape(grid.spec.shape, E8M0), "float32"
    if divides:
        scales = spread_rows(grid, shape, block, partial(_invert, grid.label), "float32")
    else:
        scales = spread_rows(grid, shape, block, dtype=dtype)
    format = "fp8_tensor" if block[0] is None else "fp8" if block[0] == 1 else "fp8_block"
    return Matrix(format, block[1], shape, Stored[Source](codes, scales))


def find_mxfp8(tensors: Tensors, module: str, shape: Shape | None) -> Matrix:
    return find_fp8(tensors, module, shape, "weight_scale", (1, 32), e8m0=True)


def _global_scales(stored: View, divides: bool) -> Source:
    def pair() -> tuple[float, float]:
        value = float(read(stored)[0, 0])
        multiplier, divisor = (1.0, value) if divides else (value, 1.0)
        if abs(multiplier) > MAX_GLOBAL_SCALE * abs(divisor):
            raise ValueError(
                f"{stored.label} is {value:g}, which would {'divide' if divides else 'multiply'} "
                "the weights out of range; was this module calibrated?"
            )
        return multiplier, divisor

    return Computed(stored.label, Spec((1, 2), "float32"), pair)


def find_nvfp4(
    tensors: Tensors, module: str, shape: Shape | None, weight: str, scale: str, divides: bool
) -> Matrix:
    """`scale` names the global scale, which `divides` or else multiplies."""
    codes, shape = claim_codes(tensors, f"{module}.{weight}", shape, ("uint8",), 4)
    grid = shape[0], shape[1] // 16
    scales = tensors.claim(f"{module}.weight_scale", grid, (E4M3,)).reshape(grid, "uint8")
    overall = claim_grid(tensors, f"{module}.{scale}", shape, (None, None), FLOAT_DTYPES)
    return Matrix("nvfp4", 16, shape, Stored(codes, scales, None, _global_scales(overall, divides)))


def find_mxfp4(
    tensors: Tensors, module: str, shape: Shape | None, weight: str, scale: str = "weight_scale"
) -> Matrix:
    codes, shape = claim_codes(tensors, f"{module}.{weight}", shape, ("uint8", "int8"), 4)
    grid = shape[0], ceil_div(shape[1], 32)
    scales = tensors.claim(f"{module}.{scale}", grid, ("uint8", E8M0))
    return Matrix("mxfp4", 32, shape, Stored(codes, as_e8m0(scales)))
