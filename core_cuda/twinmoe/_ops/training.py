"""The forward pass that takes LoRA and saves for the backward pass, and the backward passes.

`dy` is the gradient that arrives, and `d_name` that of an operand. What is absent comes back empty.
"""

import math
from typing import NamedTuple

from twinmoe._declare import declare
from twinmoe._ops import layer
from twinmoe._ops.block import RouterArrays, RouterOptions, check_router
from twinmoe._ops.exchange import sum_rows
from twinmoe._ops.layer import EXPERT_LABELS, ExpertArrays, ExpertOptions, Hints, check_experts
from twinmoe._specs import ACTIVATION_DTYPES, FLOAT_DTYPES, Spec, check_array, check_range
from twinmoe._weights import PACKED_ARRAYS
from twinmoe._weights.formats import HIDDEN_ACTS, ceil_div

MAX_RANK = 256
RANK_STEP = 8  # to which the kernels pad a rank
NOTHING = Spec((0,), "float32")


class LoraArrays(NamedTuple):
    gate_a: Spec | None
    gate_b: Spec | None
    up_a: Spec | None
    up_b: Spec | None
    down_a: Spec | None
    down_b: Spec | None


LORA_OPERANDS = tuple(f"lora_{name}" for name in LoraArrays._fields)
_LORA_GRADIENTS = tuple(f"d_{name}" for name in LoraArrays._fields)
_LABELS = EXPERT_LABELS | {
    name: name.replace("_", ".", 1) for name in (*LORA_OPERANDS, "lora_scale")
}
_SAVED = "preactivations", "ranked"
_NO_HINTS = Hints(x_quantized=False, fill=None)


def _check_lora(lora: LoraArrays, scale: float, experts: int, options: ExpertOptions) -> int:
    """Returns the sum of the padded ranks."""
    sizes = options.hidden_size, options.intermediate_size
    dtypes: tuple[str, ...] = FLOAT_DTYPES
    total = 0
    for name, (inputs, outputs) in ("gate", sizes), ("up", sizes), ("down", sizes[::-1]):
        a, b = getattr(lora, f"{name}_a"), getattr(lora, f"{name}_b")
        if a is None and b is None:
            continue
        if a is None or b is None:
            raise ValueError(f"lora.{name}_a and lora.{name}_b must be given together")
        if name == "gate" and not HIDDEN_ACTS[options.hidden_act]:
            raise ValueError(
                f"lora.gate_a must be None for {options.hidden_act}, which has no gate"
            )
        check_array(f"lora.{name}_a", a, (experts, "rank", inputs), dtypes)
        rank, dtypes = a.shape[1], (a.dtype,)
        check_range(f"the rank of lora.{name}_a", rank, 1, MAX_RANK)
        check_array(f"lora.{name}_b", b, (experts, outputs, rank), dtypes)
        total += ceil_div(rank, RANK_STEP) * RANK_STEP
    if not -math.inf < scale < math.inf:
        raise ValueError(f"lora.scale must be finite, not {scale}")
    return total


def _saved(
    slots: tuple[int, ...],
    dtype: str,
    lora: LoraArrays,
    scale: float,
    arrays: ExpertArrays,
    options: ExpertOptions,
) -> tuple[Spec, Spec]:
    """For each slot: its values before the activation, and LoRA's inputs times A."""
    ranks = _check_lora(lora, scale, check_experts(arrays, options), options)
    width = (1 + HIDDEN_ACTS[options.hidden_act]) * options.intermediate_size
    return Spec((*slots, width), dtype), Spec((*slots, ranks), "bfloat16")


def _check_plain_x(
    x_scales: Spec | None,
    lora: LoraArrays,
    arrays: ExpertArrays,
    options: ExpertOptions,
    hints: Hints,
) -> None:
    """These need the values of x, which only the GEMM can undo a quantized one's scales for."""
    if x_scales is None and not (hints.x_quantized and arrays.input_scales is not None):
        return
    given = "x_scales" if x_scales is not None else "activations='nvfp4' across ranks"
    if lora.gate_a is not None or lora.up_a is not None:
        raise ValueError(f"lora on gate or up cannot go with {given}")
    if options.weight_inputs:
        raise ValueError(f"experts with weight_inputs have no gradient and no lora with {given}")


def _check_moe(
    x: Spec,
    x_scales: Spec | None,
    ids: Spec | None,
    weights: Spec | None,
    addend: Spec | None,
    expert_map: Spec | None,
    lora: LoraArrays,
    arrays: ExpertArrays,
    options: ExpertOptions,
    dtype: str | None,
) -> tuple[Spec, tuple[int, ...]]:
    """Returns y, and the shape of the slots."""
    routing = ids, None if ids is None else weights, addend, expert_map
    (y,) = layer.moe.rule(x, x_scales, *routing, *arrays, *options, dtype, *_NO_HINTS)
    if ids is not None:
        return y, ids.shape
    if weights is not None:
        check_array("weights", weights, (x.shape[0], 1), ("float32",))
    if any(spec is not None for spec in lora):
        raise ValueError("lora needs ids")
    return y, (x.shape[0], 1)


@declare(results=("y", *_SAVED), mapped=layer.moe.mapped, labels=_LABELS)
def moe_forward(
    x: Spec,
    x_scales: Spec | None,
    ids: Spec | None,
    weights: Spec | None,
    addend: Spec | None,
    expert_map: Spec | None,
    arrays: ExpertArrays,
    lora_arrays: LoraArrays,
    options: ExpertOptions,
    dtype: str | None,
    hints: Hints,
    lora_scale: float,
) -> tuple[Spec, Spec, Spec]:
    """`moe`, with the same bits. Without ids, `weights` [T, 1] are those of a shared expert."""
    tokens = x, x_scales, ids, weights, addend, expert_map
    y, slots = _check_moe(*tokens, lora_arrays, arrays, options, dtype)
    _check_plain_x(x_scales, lora_arrays, arrays, options, hints)
    return y, *_saved(slots, y.dtype, lora_arrays, lora_scale, arrays, options)


@declare(results=("y", *_SAVED), mapped=(), labels=_LABELS)
def moe_batched_forward(
    x: Spec,
    x_scales: Spec | None,
    counts: Spec,
    weights: Spec | None,
    arrays: ExpertArrays,
    lora_arrays: LoraArrays,
    options: ExpertOptions,
    dtype: str | None,
    hints: Hints,
    expected_count: float | None,
    lora_scale: float,
) -> tuple[Spec, Spec, Spec]:
    """`moe_batched`, with the same bits."""
    settings = *options, dtype, *hints, expected_count
    (y,) = layer.moe_batched.rule(x, x_scales, counts, weights, *arrays, *settings)
    _check_plain_x(x_scales, lora_arrays, arrays, options, hints)
    return y, *_saved(x.shape[:2], y.dtype, lora_arrays, lora_scale, arrays, options)


def _layer_gradients(
    dy: Spec,
    x: Spec | None,
    weights: Spec | None,
    given: tuple[Spec, Spec | None],
    saved: tuple[Spec, Spec],
    lora: LoraArrays,
    options: ExpertOptions,
) -> tuple[Spec, ...]:
    check_array("preactivations", given[0], saved[0].shape, (saved[0].dtype,))
    if saved[1].shape[-1]:
        check_array("ranked", given[1] or NOTHING, saved[1].shape, (saved[1].dtype,))
    if x is not None or lora.gate_a or lora.up_a or options.weight_inputs:
        check_array("x", x or NOTHING, dy.shape, (dy.dtype,))
    return dy, weights or Spec((dy.shape[0], 0), "float32"), *(spec or NOTHING for spec in lora)


@declare(
    results=("dx", "d_weights", *_LORA_GRADIENTS),
    mapped=("dy", "x", "ids", "weights", "addend", *_SAVED),
    summed=_LORA_GRADIENTS,
    labels=_LABELS,
)
def moe_backward(
    dy: Spec,
    x: Spec | None,
    ids: Spec | None,
    weights: Spec | None,
    addend: Spec | None,
    preactivations: Spec,
    ranked: Spec | None,
    expert_map: Spec | None,
    arrays: ExpertArrays,
    lora_arrays: LoraArrays,
    options: ExpertOptions,
    lora_scale: float,
) -> tuple[Spec, ...]:
    """`addend` is added to dx. An x in FP8 is left out."""
    tokens = dy, None, ids, weights, addend, expert_map
    _, slots = _check_moe(*tokens, lora_arrays, arrays, options, None)
    saved = _saved(slots, dy.dtype, lora_arrays, lora_scale, arrays, options)
    return _layer_gradients(dy, x, weights, (preactivations, ranked), saved, lora_arrays, options)


@declare(results=("dx", "d_weights", *_LORA_GRADIENTS), mapped=(), labels=_LABELS)
def moe_batched_backward(
    dy: Spec,
    x: Spec | None,
    counts: Spec,
    weights: Spec | None,
    preactivations: Spec,
    ranked: Spec | None,
    arrays: ExpertArrays,
    lora_arrays: LoraArrays,
    options: ExpertOptions,
    lora_scale: float,
) -> tuple[Spec, ...]:
    """Rows past `counts` get zeros."""
    layer.moe_batched.rule(dy, None, counts, weights, *arrays, *options, None, *_NO_HINTS, None)
    saved = _saved(dy.shape[:2], dy.dtype, lora_arrays, lora_scale, arrays, options)
    return _layer_gradients(dy, x, weights, (preactivations, ranked), saved, lora_arrays, options)


@declare(results=("dx",), mapped=(), labels=EXPERT_LABELS)
def grouped_matmul_backward(
    dy: Spec, counts: Spec, arrays: ExpertArrays, options: ExpertOptions, projection: str
) -> tuple[Spec]:
    """Rows past the sum of `counts` get zeros."""
    check_array("dy", dy, ("rows", "outputs"), ACTIVATION_DTYPES)
    inputs = options.intermediate_size if projection == "down" else options.hidden_size
    dx = Spec((dy.shape[0], inputs), dy.dtype)
    (y,) = layer.grouped_matmul.rule(dx, counts, *arrays, *options, projection)
    check_array("dy", dy, y.shape, (y.dtype,))
    return (dx,)


@declare(results=("dx",), mapped=("dy",), labels=dict.fromkeys(PACKED_ARRAYS, "weight"))
def linear_backward(
    dy: Spec,
    codes: Spec,
    scales: Spec | None,
    zeros: Spec | None,
    global_scales: Spec | None,
    bias: Spec | None,
    order: Spec | None,
    format: str,
    group_size: int | None,
    out_features: int,
    in_features: int,
    batch_invariant: bool,
) -> tuple[Spec]:
    """dx = dy @ weight"""
    check_array("dy", dy, ("T", out_features), ACTIVATION_DTYPES)
    dx, arrays = (
        Spec((dy.shape[0], in_features), dy.dtype),
        (codes, scales, zeros, global_scales, bias, order),
    )
    options = format, group_size, out_features, in_features, batch_invariant
    layer.linear.rule(dx, *arrays, *options, None)
    return (dx,)


_ROUTER_GRADIENTS = "d_weight", "d_bias", "d_expert_scales"


@declare(
    results=("dx", *_ROUTER_GRADIENTS),
    mapped=("d_weights", "x", "ids", "addend"),
    summed=_ROUTER_GRADIENTS,
    labels={name: f"router.{name}" for name in RouterArrays._fields},
)
def route_backward(
    d_weights: Spec,
    x: Spec,
    ids: Spec,
    addend: Spec | None,
    weight: Spec,
    bias: Spec | None,
    expert_scales: Spec | None,
    scoring: str,
    renormalize: bool,
    scaling_factor: float,
    of_parameters: bool,
) -> tuple[Spec, ...]:
    """`addend` is added to dx. The router's own gradients are computed only if `of_parameters`."""
    check_array("ids", ids, (x.shape[0], "k"), ("int32",))
    options = RouterOptions(ids.shape[1], scoring, 1, 1, "max", renormalize, scaling_factor)
    check_router(x, RouterArrays(weight, bias, None, expert_scales, None, None), options)
    check_array("d_weights", d_weights, ids.shape, ("float32",))
    if addend is not None:
        check_array("addend", addend, x.shape, (x.dtype,))
    return x, *(
        spec if spec and of_parameters else NOTHING for spec in (weight, bias, expert_scales)
    )


@declare(
    results=("d_values", "d_weights", "d_addend"),
    mapped=("dy", "rows", "weights", "padding"),
    summed=("d_values",),
    labels={"values": "outputs"},
)
def sum_rows_backward(
    dy: Spec,
    values: Spec,
    rows: Spec,
    weights: Spec | None,
    padding: Spec | None,
    failed: Spec | None,
) -> tuple[Spec, Spec, Spec]:
    """Without `weights`, `values` need no columns. Without `padding`, the addend's is `dy`.

    If `failed` is set, the gradients of `values` and `weights` are NaN.
    """
    check_array("dy", dy, ("T", "H"), ACTIVATION_DTYPES)
    check_array("outputs", values, ("rows", dy.shape[1] if weights else "H"), (dy.dtype,))
    d_values = Spec((values.shape[0], dy.shape[1]), dy.dtype)
    sum_rows.rule(d_values, rows, weights, dy, padding, failed, False)
    none = Spec((dy.shape[0], 0), "float32")
    return d_values, weights or none, dy if padding else none
