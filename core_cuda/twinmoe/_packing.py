"""Into and out of the packed layout, over a frontend's `call`."""

from collections.abc import Callable
from typing import Generic, NamedTuple

from twinmoe import _ops
from twinmoe._declare import Call
from twinmoe._formats import FORMATS, MAX_EXPERTS, check_width, find_format
from twinmoe._specs import FLOAT_DTYPES, Spec, check_array, check_choice, check_range, check_type
from twinmoe._weights import Array, Experts, Packed


class Stored(NamedTuple, Generic[Array]):
    """One projection of some experts in stored form: see `_formats`."""

    codes: Array
    scales: Array | None


def pack_experts(
    call: Call[Array],
    gate: Stored[Array],
    up: Stored[Array],
    down: Stored[Array],
    *,
    format: str,
    group_size: int | None,
    hidden_size: int,
    intermediate_size: int,
) -> Experts[Array]:
    def pack(even: Stored[Array], odd: Stored[Array] | None, columns: int) -> Packed[Array]:
        odd_codes, odd_scales = odd or (None, None)
        (codes,) = call(_ops.pack_codes, (even.codes, odd_codes), (format,))
        if even.scales is None:
            return Packed(codes, None)
        (scales,) = call(_ops.pack_scales, (even.scales, odd_scales), (columns, group_size))
        return Packed(codes, scales)

    return Experts(
        # Alternating rows put each gate and its up in one thread, so SwiGLU fuses into the GEMM.
        _gate_up=pack(gate, up, hidden_size),
        _down=pack(down, None, intermediate_size),
        format=format,
        group_size=group_size,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
    )


def quantize_experts(
    call: Call[Array],
    spec_of: Callable[[str, Array], Spec],
    gate: Array,
    up: Array,
    down: Array,
    format: str,
    group_size: int | None,
) -> Experts[Array]:
    """`spec_of(name, array)` describes an argument, or refuses what is not an array."""
    check_choice("format", format, [name for name, kind in FORMATS.items() if kind.quantized])
    find_format(format, group_size)
    spec = spec_of("gate", gate)
    check_array("gate", spec, ("E", "I", "H"), FLOAT_DTYPES)
    experts, intermediate, hidden = spec.shape
    check_range("the number of experts in gate", experts, 1, MAX_EXPERTS)
    check_width("I, axis 1 of gate,", intermediate)
    check_width("H, axis 2 of gate,", hidden)
    check_array("up", spec_of("up", up), spec.shape, (spec.dtype,))
    check_array("down", spec_of("down", down), (experts, hidden, intermediate), FLOAT_DTYPES)

    def quantize(weight: Array) -> "Stored[Array]":  # quoted, as torch.compile cannot evaluate it
        return Stored(*call(_ops.quantize, (weight,), (format, group_size)))

    return pack_experts(
        call,
        quantize(gate),
        quantize(up),
        quantize(down),
        format=format,
        group_size=group_size,
        hidden_size=hidden,
        intermediate_size=intermediate,
    )


def dequantize(call: Call[Array], experts: Experts[Array]) -> tuple[Array, Array, Array]:
    check_type("experts", experts, Experts)
    hidden, intermediate = experts.hidden_size, experts.intermediate_size

    def unpack(packed: Packed[Array], rows: int, columns: int, first: int, step: int) -> Array:
        options = experts.format, experts.group_size, rows, columns, first, step
        return call(_ops.dequantize, (packed.codes, packed.scales), options)[0]

    return (
        unpack(experts._gate_up, intermediate, hidden, 0, 2),
        unpack(experts._gate_up, intermediate, hidden, 1, 2),
        unpack(experts._down, hidden, intermediate, 0, 1),
    )
