"""Quantizes and packs float weights, over a frontend's `call`."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from twinmoe import _ops
from twinmoe._declare import Call
from twinmoe._ops.layer import check_activation
from twinmoe._specs import FLOAT_DTYPES, check_array, check_choice, check_range, check_type
from twinmoe._weights import Array, Experts, Packed, Weight
from twinmoe._weights.formats import (
    FORMATS,
    HIDDEN_ACTS,
    MAX_EXPERTS,
    QUANTIZED_FORMATS,
    check_width,
    find_format,
)
from twinmoe._weights.frontend import Describe, Frontend
from twinmoe._weights.matrices import Scheme
from twinmoe._weights.packing import Form, Stored, identify, pack_matrices
from twinmoe._weights.scales import pair_with_scales
from twinmoe._weights.unpacking import unpack_matrices


def _given(arrays: dict[str, Array | None]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if array is not None}


def choose_group_size(format: str, group_size: int | None) -> int | None:
    """None asks for the format's default."""
    check_choice("format", format, QUANTIZED_FORMATS)
    if group_size is None:
        group_size = FORMATS[format].group_sizes[0]
    find_format(format, group_size)
    return group_size


def with_bias(stored: Stored[Any], bias: Any) -> Stored[Any]:
    """`bias` is [E, N] or None."""
    return stored if bias is None else stored._replace(bias=bias[..., None])


def quantize_matrices(
    call: Call[Array],
    even: Stored[Any],
    odd: Stored[Any] | None,
    form: Form,
    steps: float | None = None,
    old: Packed[Array] | None = None,
) -> Packed[Array]:
    """`pack_matrices` for float weights in the place of the codes.

    They are rounded against their scales if they have any, or those of `old` where it changes none.
    """
    others = even._replace(codes=None), None if odd is None else odd._replace(codes=None)
    packed = pack_matrices(call, *others, None, form, even.codes.shape[2])
    grid, kind = packed if old is None else old, FORMATS[form.format]
    weights = even.codes, None if odd is None else odd.codes
    codes, scales, zeros, global_scales = call(
        _ops.quantize,
        (*weights, grid.scales, grid.zeros, grid.global_scales),
        (form.format, form.group_size, steps, old is not None),
    )
    return replace(
        packed,
        codes=codes,
        scales=scales,
        zeros=zeros if kind.has_zeros else None,
        global_scales=global_scales if kind.has_global_scales else None,
    )


def quantize_together(
    call: Call[Array], given: Sequence[Stored[Any]], form: Form, steps: float | None = None
) -> list[Stored[Array]]:
    """One matrix, or gate and up, for callers who pack them in an order of their own.

    Their biases and orders stay.
    """
    even, *odd = (each._replace(bias=None, order=None) for each in given)
    packed = quantize_matrices(call, even, odd[0] if odd else None, form, steps)
    made = unpack_matrices(call, packed, form.format, even.codes.shape[1:], len(given))
    return [
        new._replace(bias=old.bias, order=old.order) for old, new in zip(given, made, strict=True)
    ]


def check_options(hidden_act: str, clamp: float | None, weight_inputs: bool) -> None:
    check_type("weight_inputs", weight_inputs, bool)
    if isinstance(clamp, bool) or not isinstance(clamp, Real | None):
        raise TypeError(f"clamp must be a number or None, not {type(clamp).__name__}")
    check_activation(hidden_act, clamp)


def check_gate(gate: object, hidden_act: str) -> None:
    if (gate is not None) != HIDDEN_ACTS[hidden_act]:
        need = "given" if gate is None else "None"
        raise ValueError(f"gate must be {need} for hidden_act {hidden_act!r}")


def check_weights(
    describe: Describe[Array],
    hidden_act: str,
    gate: Array | None,
    up: Array,
    down: Array,
    gate_bias: Array | None,
    up_bias: Array | None,
    down_bias: Array | None,
) -> tuple[int, int, int]:
    """Returns E, I and H."""
    check_gate(gate, hidden_act)
    if (gate_bias is not None) != (gate is not None and up_bias is not None):
        raise ValueError("gate_bias must be given if gate and up_bias are, and not otherwise")

    required = {"up": up, "down": down}
    biases = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    specs = describe(_given({"gate": gate}) | required | _given(biases))
    first = "up" if gate is None else "gate"
    spec = specs[first]
    check_array(first, spec, ("E", "I", "H"), FLOAT_DTYPES)
    experts, intermediate, hidden = spec.shape
    check_range(f"the number of experts in {first}", experts, 1, MAX_EXPERTS)
    check_width(f"I, axis 1 of {first},", intermediate)
    check_width(f"H, axis 2 of {first},", hidden)
    check_array("up", specs["up"], spec.shape, (spec.dtype,))
    check_array("down", specs["down"], (experts, hidden, intermediate), FLOAT_DTYPES)
    if up_bias is not None:
        like = specs["up_bias"]
        check_array("up_bias", like, (experts, intermediate), FLOAT_DTYPES)
        if gate_bias is not None:
            check_array("gate_bias", specs["gate_bias"], like.shape, (like.dtype,))
    if down_bias is not None:
        check_array("down_bias", specs["down_bias"], (experts, hidden), FLOAT_DTYPES)
    return experts, intermediate, hidden


def quantize_experts(
    frontend: Frontend,
    gate: Array | None,
    up: Array,
    down: Array,
    format: str,
    group_size: int | None = None,
    *,
    scales: Any = None,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    hidden_act: str = "silu",
    clamp: float | None = None,
    weight_inputs: bool = False,
) -> Experts[Array]:
    group_size = choose_group_size(format, group_size)
    check_options(hidden_act, clamp, weight_inputs)
    biases = gate_bias, up_bias, down_bias
    _, intermediate, hidden = check_weights(frontend.describe, hidden_act, gate, up, down, *biases)
    call, form, scheme = frontend.call, Form(format, group_size), Scheme(format, group_size)
    paired, steps = pair_with_scales(frontend, (gate, up, down), scales, scheme, scheme)
    first, second, last = (with_bias(*pair) for pair in zip(paired, biases, strict=True))

    even, odd = (second, None) if gate is None else (first, second)
    gate_up = quantize_matrices(call, even, odd, form, steps)
    packed_down = quantize_matrices(call, last, None, form, steps)
    return Experts(
        _gate_up=gate_up,
        _down=packed_down,
        _identity=identify(call, gate_up, packed_down),
        format=format,
        down_format=format,
        hidden_size=hidden,
        intermediate_size=intermediate,
        hidden_act=hidden_act,
        clamp=None if clamp is None else float(clamp),
        weight_inputs=weight_inputs,
    )


def quantize_weight(
    frontend: Frontend,
    weight: Any,
    format: str,
    group_size: int | None = None,
    *,
    bias: Any = None,
) -> Weight[Any]:
    group_size = choose_group_size(format, group_size)
    specs = frontend.describe({"weight": weight} | _given({"bias": bias}))
    spec = specs["weight"]
    check_array("weight", spec, ("N", "K"), FLOAT_DTYPES)
    rows, columns = spec.shape
    check_width("N, axis 0 of weight,", rows)
    check_width("K, axis 1 of weight,", columns)
    if bias is not None:
        check_array("bias", specs["bias"], (rows,), FLOAT_DTYPES)
    given = with_bias(Stored(weight[None]), None if bias is None else bias[None])
    packed = quantize_matrices(frontend.call, given, None, Form(format, group_size))
    return Weight(_packed=packed, format=format, out_features=rows, in_features=columns)
