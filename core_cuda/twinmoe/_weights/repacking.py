"""`pack_experts` and `unpack_experts`: between `Experts` and codes and scales in memory."""

from dataclasses import replace
from typing import Any

from twinmoe._specs import check_type
from twinmoe._weights import Array, Experts, layouts, packing, unpacking
from twinmoe._weights.formats import FORMATS
from twinmoe._weights.frontend import Frontend
from twinmoe._weights.matrices import (
    LAYOUTS,
    QuantizedMatrix,
    byte_dtype,
    check_matrices,
    choose_scheme,
    scheme_of,
)
from twinmoe._weights.packing import Stored
from twinmoe._weights.quantizing import check_gate, check_options, with_bias
from twinmoe._weights.scales import check_zeros, store_scales


def _check_order(frontend: Frontend, name: str, order: Any) -> None:
    """A g_idx has the same shape and dtype, so only its values tell it from an order."""
    if order is None:
        return
    misplaced = frontend.xp.argsort(frontend.xp.argsort(order)) != order
    if frontend.is_concrete(misplaced) and misplaced.any():
        raise ValueError(f"{name}.order must list each input once, as argsort(g_idx) does")


def _to_stored(xp: Any, matrix: QuantizedMatrix[Any], format: str, rows: int) -> Stored[Any]:
    """All but the order."""
    codes = matrix.codes
    if FORMATS[format].scale_dtypes and codes.dtype != xp.int32:
        codes = codes.reshape((len(codes), -1)).view(xp.int32).reshape((len(codes), rows, -1))
    return with_bias(store_scales(xp, matrix, format, rows)._replace(codes=codes), matrix.bias)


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
        check_zeros(frontend, name, matrix.zeros, schemes[name].format)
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
