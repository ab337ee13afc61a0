"""The ops that run on tokens."""

import math
from typing import NamedTuple

from twinmoe._declare import declare
from twinmoe._ops.activations import FP8_GROUP
from twinmoe._specs import (
    ACTIVATION_DTYPES,
    E4M3,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Spec,
    check_array,
    check_choice,
    check_range,
)
from twinmoe._weights import PACKED_ARRAYS
from twinmoe._weights.formats import HIDDEN_ACTS, ceil_div, check_packed, check_width, count_experts

MAX_TOP_K = 1024
MAX_IDS = 2**20
LINEAR_RECIPES = None, "fp8", "fp8_token"
RECIPES = *LINEAR_RECIPES, "nvfp4"


def check_routing(tokens: int | str, ids: Spec, weights: Spec | None) -> None:
    check_array("ids", ids, (tokens, "k"), INDEX_DTYPES)
    check_range("the width of ids", ids.shape[1], 1, MAX_TOP_K)
    if weights is not None:
        check_array("weights", weights, ids.shape, FLOAT_DTYPES)


def check_activation(hidden_act: str, clamp: float | None) -> None:
    check_choice("hidden_act", hidden_act, HIDDEN_ACTS)
    if clamp is None:
        return
    if not HIDDEN_ACTS[hidden_act]:
        raise ValueError(f"clamp must be None for {hidden_act}, which has no gate")
    if not 0 < clamp < math.inf:
        raise ValueError(f"clamp must be None or a positive number, not {clamp}")


class ExpertArrays(NamedTuple):
    """The `up_` arrays hold the gate too, where there is one."""

    up_codes: Spec
    up_scales: Spec | None
    up_zeros: Spec | None
    up_global_scales: Spec | None
    up_bias: Spec | None
    up_order: Spec | None
    down_codes: Spec
    down_scales: Spec | None
    down_zeros: Spec | None
    down_global_scales: Spec | None
    down_bias: Spec | None
    down_order: Spec | None
    input_scales: Spec | None


class ExpertOptions(NamedTuple):
    up_format: str
    up_group_size: int | None
    down_format: str
    down_group_size: int | None
    hidden_size: int
    intermediate_size: int
    hidden_act: str
    clamp: float | None
    weight_inputs: bool
    batch_invariant: bool
    activations: str | None


class Hints(NamedTuple):
    """What is known of the rows that experts are given.

    Attributes:
        x_quantized: `activations` has been applied to a 16-bit x already.
        fill: the share of the slots or rows that are likely to be in use, which chooses the tiles.
    """

    x_quantized: bool
    fill: float | None


EXPERT_LABELS = dict.fromkeys(ExpertArrays._fields, "experts")


def check_experts(arrays: ExpertArrays, options: ExpertOptions) -> int:
    """Returns how many there are."""
    hidden, intermediate = options.hidden_size, options.intermediate_size
    check_width("experts.hidden_size", hidden)
    check_width("experts.intermediate_size", intermediate)
    check_activation(options.hidden_act, options.clamp)
    check_choice("activations", options.activations, RECIPES)
    experts = count_experts("experts", arrays.up_codes)
    up, down = arrays[:6], arrays[6:12]
    up_shape = experts, 1 + HIDDEN_ACTS[options.hidden_act], intermediate, hidden
    check_packed("experts' gate and up", up, options.up_format, options.up_group_size, up_shape)
    down_shape = experts, 1, hidden, intermediate
    check_packed("experts' down", down, options.down_format, options.down_group_size, down_shape)
    if options.down_format == options.up_format:
        codes = arrays.down_codes
        check_array("experts' down codes", codes, codes.shape, (arrays.up_codes.dtype,))
    if arrays.input_scales is not None:
        check_array("experts' input scales", arrays.input_scales, (experts, 2), ("float32",))
        if (options.up_format, options.down_format, options.activations) != ("nvfp4",) * 3:
            raise ValueError("experts may have input scales only where all is in nvfp4")
    return experts


def _check_x(
    x: Spec,
    scales: Spec | None,
    rows: tuple[int | str, ...],
    options: ExpertOptions,
    dtype: str | None,
) -> Spec:
    """Returns the result, which is like x in 16 bits. `dtype` is its own, for an x in FP8."""
    if scales is None:
        if x.dtype == E4M3:
            raise TypeError(f"x in {E4M3} needs x_scales")
        check_array("x", x, (*rows, options.hidden_size), ACTIVATION_DTYPES)
        check_choice(f"dtype for an x in {x.dtype}", dtype, (None, x.dtype))
        return x
    check_array("x with x_scales", x, (*rows, options.hidden_size), (E4M3,))
    groups = ceil_div(options.hidden_size, FP8_GROUP)
    check_array("x_scales", scales, (*x.shape[:-1], groups), ("float32",))
    check_choice("activations with x_scales", options.activations, (None, "fp8"))
    check_choice("dtype", dtype, (None, *ACTIVATION_DTYPES))
    return Spec(x.shape, dtype or "bfloat16")


@declare(results=("y",), mapped=("x", "x_scales", "ids", "weights", "addend"), labels=EXPERT_LABELS)
def moe(
    x: Spec,
    x_scales: Spec | None,
    ids: Spec | None,
    weights: Spec | None,
    addend: Spec | None,
    expert_map: Spec | None,
    arrays: ExpertArrays,
    options: ExpertOptions,
    dtype: str | None,
    hints: Hints,
) -> tuple[Spec]:
    """y = addend + the weighted sum of each token's experts. Without routing, expert 0 alone."""
    check_experts(arrays, options)
    y = _check_x(x, x_scales, ("T",), options, dtype)
    if ids is not None and weights is not None:
        check_routing(x.shape[0], ids, weights)
    elif (ids, weights, addend, expert_map) != (None,) * 4:
        raise ValueError("ids and weights must be given together, and with addend or expert_map")
    if addend is not None:
        check_array("addend", addend, y.shape, (y.dtype,))
    if expert_map is not None:
        check_array("expert_map", expert_map, ("all experts",), ("int32",))
        check_range("the length of expert_map", expert_map.shape[0], 1, MAX_IDS)
    if hints.fill is not None and not 1e-6 <= hints.fill <= 1:
        raise ValueError(f"expected_share must be from 1e-6 to 1, not {hints.fill}")
    return (y,)


@declare(results=("y",), mapped=(), labels=EXPERT_LABELS)
def moe_batched(
    x: Spec,
    x_scales: Spec | None,
    counts: Spec,
    weights: Spec | None,
    arrays: ExpertArrays,
    options: ExpertOptions,
    dtype: str | None,
    hints: Hints,
    expected_count: float | None,
) -> tuple[Spec]:
    """Each expert on the first `counts` of its own rows."""
    experts = check_experts(arrays, options)
    y = _check_x(x, x_scales, (experts, "max_tokens"), options, dtype)
    check_array("counts", counts, (experts,), INDEX_DTYPES)
    if weights is not None:
        check_array("weights", weights, x.shape[:2], FLOAT_DTYPES)
    if expected_count is not None and not expected_count >= 0:
        raise ValueError(f"expected_count must be 0 or more, not {expected_count}")
    return (y,)


@declare(results=("y",), mapped=(), labels=EXPERT_LABELS)
def grouped_matmul(
    x: Spec, counts: Spec, arrays: ExpertArrays, options: ExpertOptions, projection: str
) -> tuple[Spec]:
    """One of the layer's two GEMMs, on rows that are sorted by expert."""
    experts = check_experts(arrays, options)
    check_choice("projection", projection, ("gate_up", "down"))
    hidden, intermediate = options.hidden_size, options.intermediate_size
    raised = (1 + HIDDEN_ACTS[options.hidden_act]) * intermediate
    inputs, outputs = (intermediate, hidden) if projection == "down" else (hidden, raised)
    check_array("x", x, ("rows", inputs), ACTIVATION_DTYPES)
    check_array("counts", counts, (experts,), INDEX_DTYPES)
    return (Spec((x.shape[0], outputs), x.dtype),)


@declare(results=("y",), mapped=("x",), labels=dict.fromkeys(PACKED_ARRAYS, "weight"))
def linear(
    x: Spec,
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
    activations: str | None,
) -> tuple[Spec]:
    """y = x @ weight.T + bias"""
    check_choice("activations", activations, LINEAR_RECIPES)
    check_width("weight.out_features", out_features)
    check_width("weight.in_features", in_features)
    arrays = (codes, scales, zeros, global_scales, bias, order)
    check_packed("weight's", arrays, format, group_size, (1, 1, out_features, in_features))
    check_array("x", x, ("T", in_features), ACTIVATION_DTYPES)
    return (Spec((x.shape[0], out_features), x.dtype),)
