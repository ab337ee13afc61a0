"""`pack_experts` and `unpack_experts`: between `Experts` and codes and scales in memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from twinmoe._declare import Call
from twinmoe._specs import (
    check_type,
)
from twinmoe._weights import Array, Experts, layouts, packing, unpacking
from twinmoe._weights.formats import (
    FORMATS,
    FP8_BLOCK_ROWS,
)
from twinmoe._weights.matrices import (
    LAYOUTS,
    QuantizedMatrix,
    byte_dtype,
    check_matrices,
    choose_scheme,
    scheme_of,
)
from twinmoe._weights.packing import Stored
from twinmoe._weights.quantizing import Describe, check_gate, check_options


class Frontend(NamedTuple):
    """`xp` is torch or jax.numpy. `is_concrete` says whether an array's values can be read."""

    call: Call[Any]
    describe: Describe[Any]
    xp: Any
    is_concrete: Callable[[Any], bool]


def _check_order(frontend: Frontend, name: str, order: Any) -> None:
    """A g_idx has the same shape and dtype, so only its values tell it from an order."""
    if order is None:
        return
    misplaced = frontend.xp.argsort(frontend.xp.argsort(order)) != order
    if frontend.is_concrete(misplaced) and misplaced.any():
        raise ValueError(f"{name}.order must list each input once, as argsort(g_idx) does")


def _check_zeros(frontend: Frontend, name: str, zeros: Any, format: str) -> None:
    """A byte has room for more than a code of 4 bits, such as a negative zero point."""
    if format != "int4_asym" or zeros.dtype != frontend.xp.uint8:
        return
    excessive = zeros > 15
    if frontend.is_concrete(excessive) and excessive.any():
        raise ValueError(f"{name}.zeros must be unsigned codes from 0 to 15 for {format}")


def _to_stored(xp: Any, matrix: QuantizedMatrix[Any], format: str, rows: int) -> Stored[Any]:
    """All but the order."""
    codes, scales, zeros, layout = matrix.codes, matrix.scales, matrix.zeros, matrix.layout
    kind = FORMATS[format]
    if kind.scale_dtypes and codes.dtype != xp.int32:
        codes = codes.reshape((len(codes), -1)).view(xp.int32).reshape((len(codes), rows, -1))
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
    bias = None if matrix.bias is None else matrix.bias[..., None]
    return Stored(codes, scales, zeros, global_scales, bias)


def _stack_orders(xp: Any, matrices: list[QuantizedMatrix[Any]]) -> Any:
    orders = [matrix.order for matrix in matrices if matrix.order is not None]
    return xp.stack(orders, 1) if orders else None


def _settle_input_scales(frontend: Frontend, matrices: dict[str, QuantizedMatrix[Any]]) -> Any:
    given = [matrix.input_scale for matrix in matrices.values() if matrix.input_scale is not None]
    if not given:
        return None
    if len(given) != len(matrices):
        raise ValueError(f"input_scale must be given for all of {', '.join(matrices)}, or for none")
    scales = layouts.settle_input_scales(frontend.xp, frontend.xp.stack(given, 1))
    if frontend.is_concrete(scales) and not layouts.is_calibrated(scales).all():
        raise ValueError("input_scale must be from 2^-16 to 2^32 for at least one expert")
    return scales


def pack_experts(
    frontend: Frontend,
    gate: QuantizedMatrix[Array] | None,
    up: QuantizedMatrix[Array],
    down: QuantizedMatrix[Array],
    format: str,
    group_size: int | None,
    hidden_act: str,
    clamp: float | None,
    weight_inputs: bool,
) -> Experts[Array]:
    scheme = choose_scheme(format, group_size)
    check_options(hidden_act, clamp, weight_inputs)
    check_gate(gate, hidden_act)
    matrices = ({} if gate is None else {"gate": gate}) | {"up": up, "down": down}
    schemes = {name: scheme_of(name, matrix, scheme) for name, matrix in matrices.items()}
    intermediate, hidden = check_matrices(frontend.describe, matrices, schemes)
    for name, matrix in matrices.items():
        _check_order(frontend, name, matrix.order)
        _check_zeros(frontend, name, matrix.zeros, schemes[name].format)
    input_scales = _settle_input_scales(frontend, matrices)

    xp = frontend.xp
    stored = {
        name: _to_stored(
            xp, matrix, schemes[name].format, hidden if name == "down" else intermediate
        )
        for name, matrix in matrices.items()
    }
    first, raised = ("up", [up]) if gate is None else ("gate", [gate, up])
    stored[first] = stored[first]._replace(order=_stack_orders(xp, raised))
    packed = packing.pack_experts(
        frontend.call,
        stored.get("gate"),
        stored["up"],
        stored["down"]._replace(order=_stack_orders(xp, [down])),
        format=format,
        group_size=scheme.group_size,
        down_form=packing.Form(*schemes["down"], LAYOUTS[down.layout]),
        hidden_size=hidden,
        intermediate_size=intermediate,
        hidden_act=hidden_act,
        clamp=None if clamp is None else float(clamp),
        weight_inputs=weight_inputs,
        layout=LAYOUTS[up.layout],
    )
    return replace(packed, _input_scales=input_scales)


def unpack_experts(
    frontend: Frontend, experts: Experts[Array]
) -> tuple[QuantizedMatrix[Array] | None, QuantizedMatrix[Array], QuantizedMatrix[Array]]:
    check_type("experts", experts, Experts)
    xp, found = frontend.xp, {}
    stored: dict[str, Any] = unpacking.unpack(frontend.call, experts)

    def column(array: Any, index: int) -> Any:
        """A copy, so that writing to it leaves the experts as they are."""
        return array[:, index] + 0 if array is not None and index < array.shape[1] else None

    for index, (name, (codes, scales, zeros, pairs, bias, _)) in enumerate(stored.items()):
        is_down = name == "down"
        packed = experts._down if is_down else experts._gate_up
        format = experts.down_format if is_down else experts.format
        if format.startswith("fp8") or format.endswith("fp4"):
            codes = codes.view(getattr(xp, byte_dtype(format)))
        found[name] = QuantizedMatrix(
            codes,
            scales.view(xp.float8_e4m3fn) if format == "nvfp4" else scales,
            zeros=zeros,
            order=column(packed.order, 0 if is_down else index),
            bias=None if bias is None else bias[..., 0],
            global_scale=None if pairs is None else pairs[:, 0, 0],
            global_divisor=None if pairs is None else pairs[:, 0, 1],
            input_scale=column(experts._input_scales, int(is_down)),
            format=format,
            group_size=packed.group_size,
        )
    return found.get("gate"), found["up"], found["down"]
