"""Every op, declared once as its shape rule.

A rule's signature gives the torch schema. Its body is the eager check, the torch fake and the JAX
result shapes, so it never branches on the token count: that would recompile for each count.
"""

import math

from twinmoe._declare import declare
from twinmoe._formats import (
    FORMATS,
    MAX_EXPERTS,
    check_width,
    count_groups,
    find_format,
    packed_codes_shape,
    packed_scales_shape,
)
from twinmoe._specs import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    Spec,
    check_array,
    check_choice,
    check_range,
)

MAX_TOP_K = 1024


def _check_packed(
    name: str,
    codes: Spec,
    scales: Spec | None,
    format: str,
    group_size: int | None,
    shape: tuple[int, int, int],
) -> None:
    """`shape` is the [E, N, K] that the arrays must hold."""
    kind = find_format(format, group_size)
    check_array(f"{name} codes", codes, packed_codes_shape(kind, *shape), kind.code_dtypes)
    if (scales is not None) != kind.quantized:
        raise ValueError(f"{name} must have {'' if kind.quantized else 'no '}scales in {format}")
    if scales is not None:
        check_array(f"{name} scales", scales, packed_scales_shape(*shape, group_size), FLOAT_DTYPES)


def _count_experts(codes: Spec) -> int:
    if len(codes.shape) != 4:
        raise ValueError(
            f"experts must hold one layer, with the expert on axis 0; its codes have shape "
            f"{list(codes.shape)}"
        )
    check_range("the number of experts", codes.shape[0], 1, MAX_EXPERTS)
    return codes.shape[0]


@declare(
    results=("y",),
    mapped=("x", "ids", "weights", "addend"),
    labels=dict.fromkeys(
        ("gate_up_codes", "gate_up_scales", "down_codes", "down_scales"), "experts"
    ),
)
def moe(
    x: Spec,
    ids: Spec | None,
    weights: Spec | None,
    addend: Spec | None,
    gate_up_codes: Spec,
    gate_up_scales: Spec | None,
    down_codes: Spec,
    down_scales: Spec | None,
    format: str,
    group_size: int | None,
    hidden_size: int,
    intermediate_size: int,
    batch_invariant: bool,
) -> tuple[Spec]:
    """y = addend + the weighted sum of each token's experts. Without routing, expert 0 alone."""
    check_width("experts.hidden_size", hidden_size)
    check_width("experts.intermediate_size", intermediate_size)
    experts = _count_experts(gate_up_codes)
    gate_up = experts, 2 * intermediate_size, hidden_size
    down = experts, hidden_size, intermediate_size
    _check_packed(
        "experts' gate and up", gate_up_codes, gate_up_scales, format, group_size, gate_up
    )
    _check_packed("experts' down", down_codes, down_scales, format, group_size, down)
    check_array("x", x, ("T", hidden_size), ACTIVATION_DTYPES)
    if ids is not None and weights is not None:
        check_array("ids", ids, (x.shape[0], "k"), ("int32", "int64"))
        check_range("the width of ids", ids.shape[1], 1, MAX_TOP_K)
        check_array("weights", weights, ids.shape, FLOAT_DTYPES)
    elif ids is not None or weights is not None:
        raise ValueError("ids and weights must be given together")
    if addend is not None:
        check_array("addend", addend, x.shape, (x.dtype,))
    return (x,)


@declare(
    results=("ids", "weights"),
    mapped=("x",),
    labels={"weight": "router.weight", "selection_bias": "router.selection_bias"},
)
def route(
    x: Spec,
    weight: Spec,
    selection_bias: Spec | None,
    top_k: int,
    scoring: str,
    num_groups: int,
    top_groups: int,
    renormalize: bool,
    scaling_factor: float,
) -> tuple[Spec, Spec]:
    """Each token's experts, best first, and their weights."""
    check_array("router.weight", weight, ("E", "H"), FLOAT_DTYPES)
    experts, hidden = weight.shape
    check_range("the number of experts in router.weight", experts, 1, MAX_EXPERTS)
    check_width("the width of router.weight", hidden)
    check_array("x", x, ("T", hidden), ACTIVATION_DTYPES)
    if selection_bias is not None:
        check_array("router.selection_bias", selection_bias, (experts,), FLOAT_DTYPES)
    check_choice("router.scoring", scoring, ("softmax", "sigmoid"))
    if num_groups < 1 or experts % num_groups:
        raise ValueError(f"router.num_groups must divide the {experts} experts, not {num_groups}")
    check_range("router.top_groups", top_groups, 1, num_groups)
    check_range("router.top_k", top_k, 1, min(experts // num_groups * top_groups, MAX_TOP_K))
    if not -math.inf < scaling_factor < math.inf:
        raise ValueError(f"router.scaling_factor must be finite, not {scaling_factor}")
    shape = x.shape[0], top_k
    return Spec(shape, "int32"), Spec(shape, "float32")


@declare(results=("codes", "scales"), mapped=("weight",))
def quantize(weight: Spec, format: str, group_size: int | None) -> tuple[Spec, Spec]:
    """[E, N, K] weights to stored form."""
    check_choice("format", format, [name for name, kind in FORMATS.items() if kind.quantized])
    kind = find_format(format, group_size)
    check_array("weight", weight, ("E", "N", "K"), FLOAT_DTYPES)
    experts, rows, columns = weight.shape
    check_width("the width of weight", columns)
    # Codes are rounded against the narrowed scale, so a wider one would only cost bandwidth.
    scale_dtype = "float16" if weight.dtype == "float16" else "bfloat16"
    return (
        Spec((experts, rows, columns // kind.per_element), kind.code_dtypes[0]),
        Spec((experts, rows, count_groups(columns, group_size)), scale_dtype),
    )


def _interleaved_rows(even: Spec, odd: Spec | None) -> int:
    if odd is None:
        return even.shape[1]
    check_array("odd", odd, even.shape, (even.dtype,))
    return 2 * even.shape[1]


@declare(results=("packed",), mapped=("even", "odd"))
def pack_codes(even: Spec, odd: Spec | None, format: str) -> tuple[Spec]:
    """Stored codes to packed form. Given `odd`, the rows of the two matrices alternate."""
    kind = find_format(format)
    check_array("even", even, ("E", "N", "K"), kind.code_dtypes)
    rows, columns = _interleaved_rows(even, odd), even.shape[2] * kind.per_element
    check_width("the width of even", columns)
    return (Spec(packed_codes_shape(kind, even.shape[0], rows, columns), even.dtype),)


@declare(results=("packed",), mapped=("even", "odd"))
def pack_scales(even: Spec, odd: Spec | None, columns: int, group_size: int | None) -> tuple[Spec]:
    """The scales that go with `pack_codes`."""
    check_array("even", even, ("E", "N", count_groups(columns, group_size)), FLOAT_DTYPES)
    rows = _interleaved_rows(even, odd)
    return (Spec(packed_scales_shape(even.shape[0], rows, columns, group_size), even.dtype),)


@declare(
    results=("weight",),
    mapped=("codes", "scales"),
    labels=dict.fromkeys(("codes", "scales"), "experts"),
)
def dequantize(
    codes: Spec,
    scales: Spec | None,
    format: str,
    group_size: int | None,
    rows: int,
    columns: int,
    first_row: int,
    row_step: int,
) -> tuple[Spec]:
    """Rows first_row, first_row + row_step, ... of packed matrices, in float32."""
    check_range("row_step", row_step, 1, 2)
    check_range("first_row", first_row, 0, row_step - 1)
    experts = _count_experts(codes)
    _check_packed(
        "experts'", codes, scales, format, group_size, (experts, rows * row_step, columns)
    )
    return (Spec((experts, rows, columns), "float32"),)
