"""Encodes and decodes twinmoe's NVFP4 and FP8 activations, and its weights, in a Pallas kernel.

The codecs take a block's values, not its references, and group along the last axis. They follow
csrc/formats/quantize_activations.h to the bit. `backend` is the kernel's, "triton" or "mosaic_gpu",
and changes no bit.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

import jax
import jax.numpy as jnp
from twinmoe._functional.activations import split_scale
from twinmoe._ops.activations import FP8_GROUP, FP8_GROUPS, NVFP4_GROUP, check_global_scale
from twinmoe._specs import E4M3, FLOAT_DTYPES, Spec, check_array, check_choice, check_type
from twinmoe.jax._arguments import spec_of
from twinmoe.jax._float_bits import (
    E4M3_NAN,
    FRACTION,
    INFINITY,
    MAGNITUDE,
    NAN,
    decode_e2m1,
    decode_e4m3,
    divide,
    encode_e4m3,
    from_bits,
    to_bits,
)
from twinmoe.jax._pallas_groups import DEFAULT_BACKEND, find_groups
from twinmoe.jax._pallas_tiles import decode_tile

__all__ = [
    "decode_fp8",
    "decode_nvfp4",
    "decode_tile",
    "encode_fp8",
    "encode_nvfp4",
    "load_rows",
    "store_rows",
]

_E2M1_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0


def encode_nvfp4(
    x: jax.Array, global_scale: jax.Array | float | None = None, *, backend: str = DEFAULT_BACKEND
) -> tuple[jax.Array, jax.Array]:
    """`nvfp4_quantize` of a block `x` [..., W].

    Returns:
        codes: uint8 [..., W/2], the even element in the low nibble.
        scales: float8_e4m3fn [..., W/16].
    """
    _check_block("x", x, FLOAT_DTYPES, NVFP4_GROUP)
    factor, groups, bits = _read_global_scale(global_scale), find_groups(backend), to_bits(x)
    nonzero, largest = bits & MAGNITUDE > 0, groups.largest(bits & MAGNITUDE, NVFP4_GROUP)
    if factor is not None:
        bits = to_bits(from_bits(bits) * factor)
        largest = to_bits(from_bits(largest) * factor) & MAGNITUDE
    scales = jnp.maximum(encode_e4m3(to_bits(from_bits(largest) * (1 / 6)) & MAGNITUDE), 1)

    # A midpoint times a scale is exact, so comparing with it rounds as the quotient would.
    magnitude, step = bits & MAGNITUDE, groups.repeat(decode_e4m3(scales), NVFP4_GROUP)
    codes = ((bits < 0) & nonzero).astype(jnp.int32) << 3
    for code, midpoint in enumerate(_E2M1_MIDPOINTS):
        codes += (magnitude > to_bits(step * midpoint) - code % 2).astype(jnp.int32)  # ties to even
    packed = groups.join_nibbles(jnp.where(to_bits(step) == NAN, 0, codes))
    return packed.astype(jnp.uint8), _as_e4m3(scales)


def decode_nvfp4(
    codes: jax.Array,
    scales: jax.Array,
    global_scale: jax.Array | float | None = None,
    *,
    backend: str = DEFAULT_BACKEND,
) -> jax.Array:
    """`nvfp4_dequantize` of `codes` [..., W/2] and `scales` [..., W/16]: float32 [..., W]."""
    *leading, width = _check_block("codes", codes, ("uint8",), NVFP4_GROUP // 2)
    shape = *leading, 2 * width // NVFP4_GROUP
    check_array("scales", _describe("scales", scales), shape, (E4M3, "uint8"))
    factor, groups = _read_global_scale(global_scale), find_groups(backend)
    x = decode_e2m1(groups.split_nibbles(_as_integers(codes)))
    x *= groups.repeat(decode_e4m3(_as_integers(scales)), NVFP4_GROUP)
    return x if factor is None else divide(x, jnp.broadcast_to(factor, x.shape))


def encode_fp8(
    x: jax.Array,
    group_size: int | None = FP8_GROUP,
    *,
    power_of_two_scales: bool = False,
    backend: str = DEFAULT_BACKEND,
) -> tuple[jax.Array, jax.Array]:
    """`masked_quant` of a block `x` [..., W]. A `group_size` of None means W.

    Returns:
        codes: float8_e4m3fn [..., W].
        scales: float32 [..., W / group_size].
    """
    check_choice("group_size", group_size, FP8_GROUPS)
    check_type("power_of_two_scales", power_of_two_scales, bool)
    *_, width = _check_block("x", x, FLOAT_DTYPES, group_size or 1)
    size, groups, bits = group_size or width, find_groups(backend), to_bits(x)
    least = int(np.float32(1e-10).view(np.int32))
    largest = jnp.maximum(groups.largest(bits & MAGNITUDE, size), least)
    scales = to_bits(divide(from_bits(largest), jnp.full(largest.shape, 448, jnp.float32)))
    if power_of_two_scales:
        scales = scales + FRACTION & ~FRACTION
    scales = jnp.where(largest > INFINITY, NAN, scales)

    spread = groups.repeat(scales, size)
    steps = divide(from_bits(bits), from_bits(spread))
    codes = encode_e4m3(to_bits(steps) & MAGNITUDE) | bits >> 24 & 0x80
    return _as_e4m3(jnp.where(spread >= INFINITY, E4M3_NAN, codes)), from_bits(scales)


def decode_fp8(codes: jax.Array, scales: jax.Array, *, backend: str = DEFAULT_BACKEND) -> jax.Array:
    """Blocks `codes` [..., W] times their `scales` [..., groups]: float32 [..., W]."""
    *leading, width = _check_block("codes", codes, (E4M3,), 1)
    check_array("scales", _describe("scales", scales), (*leading, "groups"), ("float32",))
    groups = scales.shape[-1]
    if not groups or width % groups:
        raise ValueError(f"the width of scales must divide that of codes, {width}, but is {groups}")
    return decode_e4m3(_as_integers(codes)) * find_groups(backend).repeat(scales, width // groups)


def load_rows(ref: Any) -> jax.Array:
    """On Mosaic GPU, a block of 128 rows in the layout that the codecs need: one to a thread."""
    from twinmoe.jax import _mosaic

    return _mosaic.load_rows(ref)


def store_rows(ref: Any, block: jax.Array) -> None:
    """On Mosaic GPU, writes a block in the layout of `load_rows` to global memory."""
    from twinmoe.jax import _mosaic

    _mosaic.store_rows(ref, block)


def _describe(name: str, block: jax.Array) -> Spec:
    if isinstance(block, jax.Ref):
        raise TypeError(f"{name} must be a block's values, not its reference; pass ref[...]")
    return spec_of(name, block)


def _check_block(
    name: str, block: jax.Array, dtypes: Collection[str], multiple: int
) -> tuple[int, ...]:
    spec = _describe(name, block)
    check_array(name, spec, (*spec.shape[:-1], "width"), dtypes)
    width = spec.shape[-1]
    if not width or width % multiple:
        raise ValueError(
            f"the width of {name} must be a positive multiple of {multiple}, not {width}"
        )
    return spec.shape


def _read_global_scale(global_scale: jax.Array | float | None) -> jax.Array | None:
    array, constant = split_scale(global_scale)
    check_global_scale(None if array is None else _describe("global_scale", array), constant)
    return None if global_scale is None else jnp.asarray(global_scale, jnp.float32)


def _as_integers(codes: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(codes, jnp.uint8).astype(jnp.int32)


def _as_e4m3(codes: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e4m3fn)
