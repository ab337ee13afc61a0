"""Scales as users give them: beside their codes, or to quantize with."""

import math
from numbers import Real
from typing import Any

from twinmoe._specs import Spec
from twinmoe._weights import layouts
from twinmoe._weights.formats import FORMATS, FP8_BLOCK_ROWS
from twinmoe._weights.frontend import Frontend
from twinmoe._weights.matrices import QuantizedMatrix, Scheme, check_matrix, scheme_of
from twinmoe._weights.packing import Stored

_GRID = "scales", "zeros", "global_scale", "global_divisor"


def check_zeros(frontend: Frontend, name: str, zeros: Any, format: str) -> None:
    """A byte has room for more than a code of 4 bits, such as a negative zero point."""
    if format != "int4_asym" or zeros.dtype != frontend.xp.uint8:
        return
    excessive = zeros > 15
    if frontend.is_concrete(excessive) and excessive.any():
        raise ValueError(f"{name}.zeros must be unsigned codes from 0 to 15 for {format}")


def store_scales(xp: Any, matrix: QuantizedMatrix[Any], format: str, rows: int) -> Stored[Any]:
    """Its scales, zero points and global scales. The codes are left as they are."""
    scales, zeros, layout, kind = matrix.scales, matrix.zeros, matrix.layout, FORMATS[format]
    if layout != "rows":
        scales, zeros = (None if array is None else array.mT for array in (scales, zeros))
    if scales is not None:
        if format == "nvfp4":
            scales = scales.view(xp.uint8)
        experts, height, groups = scales.shape
        if height != rows:
            shape = experts, height, FP8_BLOCK_ROWS if format == "fp8_block" else rows, groups
            spread = xp.broadcast_to(scales[:, :, None], shape)
            scales = spread.reshape((experts, -1, groups))[:, :rows]
    if zeros is not None and zeros.dtype == xp.int32:
        bits = 32 // kind.per_element
        fields = layouts.AWQ_FIELDS if layout == "awq" else ()
        add = layouts.gptq_offset(bits) if layout == "gptq" else 0
        zeros = layouts.split_zeros(xp, zeros, bits, fields, add)
    global_scales = None
    if kind.has_global_scales:
        pair = matrix.global_scale, matrix.global_divisor
        ones = xp.ones_like(pair[1] if pair[0] is None else pair[0])
        global_scales = xp.stack([ones if each is None else each for each in pair], 1)[:, None]
    return Stored(matrix.codes, scales, zeros, global_scales)


def read_steps(scales: Any, *formats: str) -> float | None:
    """What divides a group's largest magnitude, if `scales` is a number."""
    if isinstance(scales, bool) or not isinstance(scales, Real):
        return None
    if not 1 <= float(scales) < math.inf:
        raise ValueError(f"scales must be a finite number from 1 on, not {scales}")
    for format in formats:
        if format not in ("int4", "int8", "unquantized"):
            raise ValueError(f"scales can be a number only for int4 and int8, not for {format}")
    return float(scales)


def _read_grid(frontend: Frontend, name: str, given: Any, weight: Any, scheme: Scheme) -> Any:
    if (given is None) != (scheme.format == "unquantized"):
        need = "given" if given is None else "None"
        raise ValueError(f"{name} must be {need} for {scheme.format}")
    if given is None:
        return Stored(weight)
    matrix = given if isinstance(given, QuantizedMatrix) else QuantizedMatrix(None, given)
    if matrix.order is not None or matrix.layout != "rows":
        raise ValueError(f"{name} must have the layout 'rows', and no order")
    if scheme_of(name, matrix, scheme) != scheme:
        raise ValueError(f"{name} is {matrix.format}, but the weights are to be {scheme.format}")
    arrays = {key: getattr(matrix, key) for key in _GRID if getattr(matrix, key) is not None}
    specs = frontend.describe({"the weights": weight} | {f"{name}.{k}": arrays[k] for k in arrays})
    experts, rows, columns = weight.shape
    codes = Spec((experts, rows, columns // FORMATS[scheme.format].per_element), "int32")
    check_matrix(name, {"codes": codes} | {k: specs[f"{name}.{k}"] for k in arrays}, "rows", scheme)
    check_zeros(frontend, name, matrix.zeros, scheme.format)
    return store_scales(frontend.xp, matrix, scheme.format, rows)._replace(codes=weight)


def pair_with_scales(
    frontend: Frontend, weights: tuple[Any, Any, Any], scales: Any, up: Scheme, down: Scheme
) -> tuple[list[Any], float | None]:
    """Gate (or None), up and down as `Stored` with any given scales, and `read_steps`."""
    steps = read_steps(scales, up.format, down.format)
    if scales is None or steps is not None:
        return [None if weight is None else Stored(weight) for weight in weights], steps
    if not isinstance(scales, tuple | list) or len(scales) != len(weights):
        raise TypeError("scales must be a number, or a tuple of gate's, up's and down's")
    if weights[0] is None and scales[0] is not None:
        raise ValueError("scales[0] must be None, as there is no gate")
    paired: list[Any] = [
        None if weight is None else _read_grid(frontend, f"scales[{i}]", scales[i], weight, scheme)
        for i, (weight, scheme) in enumerate(zip(weights, (up, up, down), strict=True))
    ]
    if paired[0] is not None and up.format != "unquantized":
        dtypes = paired[0].scales.dtype, paired[1].scales.dtype
        if dtypes[0] != dtypes[1]:
            raise TypeError(f"scales[1] must have the dtype of scales[0], not {dtypes[1]}")
    return paired, None
