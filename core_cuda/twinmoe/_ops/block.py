"""The router, and the whole block."""

import math
from typing import NamedTuple

from twinmoe._declare import declare
from twinmoe._ops.layer import EXPERT_LABELS, MAX_TOP_K, ExpertArrays, ExpertOptions, check_experts
from twinmoe._specs import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    INDEX_DTYPES,
    Spec,
    check_array,
    check_choice,
    check_range,
)
from twinmoe._weights.formats import MAX_EXPERTS, check_width


class RouterArrays(NamedTuple):
    weight: Spec
    bias: Spec | None
    selection_bias: Spec | None
    expert_scales: Spec | None
    table: Spec | None
    token_ids: Spec | None


class RouterOptions(NamedTuple):
    top_k: int
    scoring: str
    num_groups: int
    top_groups: int
    group_scoring: str
    renormalize: bool
    scaling_factor: float


_ROUTER_LABELS = {name: f"router.{name}" for name in RouterArrays._fields + RouterOptions._fields}
_ROUTER_LABELS["token_ids"] = "token_ids"
SCORINGS = "softmax", "sigmoid", "sqrt_softplus"


def check_router(x: Spec, arrays: RouterArrays, options: RouterOptions) -> None:
    weight, _, selection_bias, _, table, token_ids = arrays
    top_k, scoring, num_groups, top_groups, group_scoring, _, scaling_factor = options
    check_array("router.weight", weight, ("E", "H"), FLOAT_DTYPES)
    experts, hidden = weight.shape
    check_range("the number of experts in router.weight", experts, 1, MAX_EXPERTS)
    check_width("the width of router.weight", hidden)
    check_array("x", x, ("T", hidden), ACTIVATION_DTYPES)
    for name in "bias", "selection_bias", "expert_scales":
        if (spec := getattr(arrays, name)) is not None:
            check_array(f"router.{name}", spec, (experts,), FLOAT_DTYPES)
    check_choice("router.scoring", scoring, SCORINGS)
    check_choice("router.group_scoring", group_scoring, ("top2", "max"))
    if num_groups < 1 or experts % num_groups:
        raise ValueError(f"router.num_groups must divide the {experts} experts, not {num_groups}")
    check_range("router.top_groups", top_groups, 1, num_groups)
    check_range("router.top_k", top_k, 1, min(experts // num_groups * top_groups, MAX_TOP_K))
    if not -math.inf < scaling_factor < math.inf:
        raise ValueError(f"router.scaling_factor must be finite, not {scaling_factor}")
    if table is not None:
        if selection_bias is not None or num_groups != 1:
            raise ValueError("router.table chooses alone, without selection_bias or num_groups")
        check_array("router.table", table, ("vocabulary", top_k), INDEX_DTYPES)
        check_range("the length of router.table", table.shape[0], 1, 2**31 - 1)
        if token_ids is None:
            raise ValueError("this router chooses experts by a table, and so needs token_ids")
        check_array("token_ids", token_ids, x.shape[:1], INDEX_DTYPES)


@declare(results=("ids", "weights"), mapped=("x", "token_ids"), labels=_ROUTER_LABELS)
def route(x: Spec, arrays: RouterArrays, options: RouterOptions) -> tuple[Spec, Spec]:
    """Each token's experts, best first, and their weights."""
    check_router(x, arrays, options)
    shape = x.shape[0], options.top_k
    return Spec(shape, "int32"), Spec(shape, "float32")


_BLOCK_LABELS = {
    **{f"router_{name}": label for name, label in _ROUTER_LABELS.items()},
    **EXPERT_LABELS,
    **{f"shared_{name}": "block.shared" for name in ExpertArrays._fields},
    **{f"shared_{name}": f"block.shared's {name}" for name in ExpertOptions._fields},
    "shared_gate": "block.shared_gate",
}


def _check_shared(x: Spec, arrays: ExpertArrays, gate: Spec | None, options: ExpertOptions) -> None:
    check_range("the number of shared experts", check_experts(arrays, options), 1, 1)
    check_array("x", x, ("T", options.hidden_size), ACTIVATION_DTYPES)
    if gate is not None:
        check_array("block.shared_gate", gate, (1, options.hidden_size), FLOAT_DTYPES)


@declare(results=("y",), mapped=("x", "router_token_ids"), labels=_BLOCK_LABELS)
def moe_block(
    x: Spec,
    router_arrays: RouterArrays,
    arrays: ExpertArrays,
    shared_arrays: ExpertArrays | None,
    shared_gate: Spec | None,
    router_options: RouterOptions,
    options: ExpertOptions,
    shared_options: ExpertOptions,
) -> tuple[Spec]:
    """`moe` as the router directs, plus any shared expert. Without one its options are ignored.

    It has 63 arguments, of the 64 that torch allows.
    """
    check_router(x, router_arrays, router_options)
    routed = check_experts(arrays, options)
    check_array("router.weight", router_arrays.weight, (routed, options.hidden_size), FLOAT_DTYPES)
    if shared_arrays is not None:
        _check_shared(x, shared_arrays, shared_gate, shared_options)
    elif shared_gate is not None:
        raise ValueError("shared_gate needs a shared expert")
    return (x,)


@declare(results=("ids", "weights", "y"), mapped=("x", "router_token_ids"), labels=_BLOCK_LABELS)
def block_front(
    x: Spec,
    router_arrays: RouterArrays,
    shared_arrays: ExpertArrays,
    shared_gate: Spec | None,
    router_options: RouterOptions,
    shared_options: ExpertOptions,
) -> tuple[Spec, ...]:
    """`route`, and the shared expert's output, for a block whose routed experts take other ops.

    As one op it has one gradient for x. A framework then adds only two, which all round alike.
    """
    routing = route.rule(x, *router_arrays, *router_options)
    _check_shared(x, shared_arrays, shared_gate, shared_options)
    return *routing, x
