"""Decodes a tile of packed weights inside a Pallas kernel, following csrc/formats/layout.h.

Each element works out where its code lies and fetches it, so a tile can have any register layout.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from twinmoe._specs import Spec, check_choice
from twinmoe._weights import Experts, Packed, Weight
from twinmoe._weights.formats import ATOM, FORMATS, HIDDEN_ACTS, check_packed
from twinmoe._weights.trees import map_arrays
from twinmoe.jax._float_bits import decode_e2m1, decode_e4m3, divide, from_bits

Index = jax.Array | int


def _place(row: Any, column: Any, bits: int) -> tuple[jax.Array, jax.Array]:
    """`AtomLayout::place`: the word of an atom that holds a weight, and the field in it."""
    second, pair = column & 1, column >> 1 & 3
    if bits == 8:
        core = ((row >> 4) * 2 + (row & 1)) * 4 + (column >> 4)
        line = core * 8 + (row >> 1 & 7 ^ row >> 4 & 1)
        return line * 4 + pair, (column >> 3 & 1) * 2 + second
    register = (column >> 3) * 2 + (row & 1)
    if bits == 4:
        word, field = register >> 2, (register & 3) + second * 4
    else:
        word, field = register * 2 + second if bits == 32 else register, second
    lane = (row >> 3) * 4 + pair
    return (row >> 1 & 3) * 32 * bits + ((word >> 2) * 32 + lane) * 4 + (word & 3), field


def _choose_matrix(
    weights: object, projection: str | None
) -> tuple[Packed[Any], str, int, tuple[int, int, int]]:
    """The arrays and their format, the matrix's place among theirs, and [parts, rows, columns]."""
    if isinstance(weights, Weight):
        check_choice("projection", projection, (None,))
        return weights._packed, weights.format, 0, (1, weights.out_features, weights.in_features)
    if not isinstance(weights, Experts):
        raise TypeError(f"weights must be of type Experts or Weight, not {type(weights).__name__}")
    raised = ["gate", "up"][not HIDDEN_ACTS[weights.hidden_act] :]
    check_choice("projection", projection, (*raised, "down"))
    if weights._down.order is not None:  # which orders gate's and up's rows too
        raise ValueError("weights with act-order cannot be decoded by tile")
    sizes = weights.intermediate_size, weights.hidden_size
    if projection not in raised:
        return weights._down, weights.down_format, 0, (1, sizes[1], sizes[0])
    return weights._gate_up, weights.format, raised.index(projection), (len(raised), *sizes)


def _index(ref: Any, *indices: jax.Array) -> jax.Array:
    values: jax.Array = ref[indices]
    return values


def decode_tile(
    weights: Experts[Any] | Weight[Any],
    corner: tuple[Index, Index],
    shape: tuple[int, int],
    *,
    expert: Index = 0,
    projection: str | None = None,
    layout: Any = None,
) -> jax.Array:
    """`dequantize` of a tile, as float32. What lies outside the matrix or the experts is zero.

    Args:
        weights: as a kernel is given them whole, with references in place of their arrays.
        corner: the tile's first row and column, which are an output and an input.
        projection: "gate", "up" or "down", for `Experts`.
        layout: on Mosaic GPU, the result's register layout, such as `plgpu.Layout.WGMMA`.
    """
    packed, format, part, (parts, height, width) = _choose_matrix(weights, projection)
    if packed.order is not None:
        raise ValueError("weights with act-order cannot be decoded by tile")
    count = packed.codes.shape[0]
    specs = map_arrays(lambda ref: Spec(ref.shape, ref.dtype.name), packed.arrays())
    check_packed("weights'", specs, format, packed.group_size, (count, parts, height, width))

    iota: Any = jax.lax.broadcasted_iota
    fetch: Any = _index
    if layout is not None:
        from twinmoe.jax import _mosaic  # which takes a second

        iota, fetch = partial(_mosaic.iota, layout), partial(_mosaic.gather, layout)
    rows, columns = (iota(jnp.int32, shape, axis) + corner[axis] for axis in (0, 1))
    wanted = (jnp.asarray(expert), count), (rows, height), (columns, width)
    inside = [(index >= 0) & (index < size) for index, size in wanted]
    own, rows, columns = (jnp.clip(index, 0, size - 1) for index, size in wanted)
    rows = rows * parts + part
    panels, row = rows >> 6, rows & ATOM - 1

    per_element = FORMATS[format].per_element
    bits = 8 * packed.codes.dtype.itemsize // per_element
    word, field = _place(row, columns & ATOM - 1, bits)
    element = word * 2 + field if bits == 16 else word
    values = fetch(packed.codes, own, panels, columns >> 6, element)
    if packed.scales is not None:
        codes = values >> field * bits & 2**bits - 1
        groups = columns >> (packed.group_size or 2**30).bit_length() - 1
        scales = fetch(packed.scales, own, panels, groups, row)
        zero = 2 ** (bits - 1)
        if packed.zeros is not None:
            zero = fetch(packed.zeros, own, panels, groups, row).astype(jnp.int32)
        values = _decode(format, codes, zero, scales)
    if packed.global_scales is not None:
        pair = [jnp.full(shape, packed.global_scales[own, 0, n, part]) for n in (0, 1)]
        values = divide(values * pair[0], pair[1])
    return jnp.where(inside[0] & inside[1] & inside[2], values.astype(jnp.float32), 0)


def _decode(format: str, codes: jax.Array, zero: Index, scales: jax.Array) -> jax.Array:
    if format == "nvfp4":
        return decode_e2m1(codes) * decode_e4m3(scales.astype(jnp.int32))
    if format == "mxfp4":
        return decode_e2m1(codes) * from_bits(jnp.maximum(scales.astype(jnp.int32) << 23, 1 << 22))
    values = decode_e4m3(codes) if format.startswith("fp8") else (codes - zero).astype(jnp.float32)
    return values * scales.astype(jnp.float32)
