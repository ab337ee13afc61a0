"""Routing, the expert layer, the whole block and the dense layer, over a frontend's `call`."""

from collections.abc import Sequence
from typing import Any

from twinmoe import _ops
from twinmoe._declare import Call, Op, Option
from twinmoe._specs import FLOAT_DTYPES, Spec, check_array, check_choice, check_type
from twinmoe._weights import Array, Block, Experts, Lora, MixedExperts, Router, Weight
from twinmoe._weights.formats import ceil_div
from twinmoe._weights.mixed import list_parts, spoil_unless_intact, take_part

Arguments = tuple[tuple[Array | None, ...], tuple[Option, ...]]
# Those of `_ops.layer.Hints`, in a plain tuple, which is quicker to unpack.
Hints = tuple[bool, float | None]
NO_HINTS: Hints = False, None
ACTIVATIONS = None, "fp8", "fp8_token", "nvfp4", "nvfp4_dynamic"


def router_arguments(router: Router[Array], token_ids: Array | None) -> Arguments[Array]:
    """Those of `_ops.block.RouterArrays` and `RouterOptions`."""
    check_type("router", router, Router)
    looked_up = None if router.table is None else token_ids
    by_expert = router.bias, router.selection_bias, router.expert_scales
    return (router.weight, *by_expert, router.table, looked_up), (
        router.top_k,
        router.scoring,
        router.num_groups,
        router.top_groups,
        router.group_scoring,
        router.renormalize,
        router.scaling_factor,
    )


def flatten_per_token(name: str, array: Any, x_shape: Sequence[int]) -> Any:
    """For modules, whose x is [..., H]. In another shape, values would go to the wrong tokens."""
    if (shape := list(array.shape)) != (wanted := list(x_shape[:-1])):
        raise ValueError(f"{name} must have shape {wanted}, not {shape}")
    return array.reshape(-1)


def route(
    call: Call[Array], x: Array, router: Router[Array], token_ids: Array | None = None
) -> tuple[Array, Array]:
    arrays, options = router_arguments(router, token_ids)
    ids, weights = call(_ops.route, (x, *arrays), options)
    return ids, weights


def expert_arguments(
    experts: Experts[Array], activations: str | None, batch_invariant: bool
) -> Arguments[Array]:
    """Those of `_ops.layer.ExpertArrays` and `ExpertOptions`."""
    if type(experts) is not Experts:  # which spares the usual call a Python frame
        check_type("experts", experts, Experts)
    recipe, input_scales = (
        (None, None) if activations is None else find_recipe(experts, activations)
    )
    up, down = experts._gate_up, experts._down
    return (*up.arrays(), *down.arrays(), input_scales), (
        experts.format,
        up.group_size,
        experts.down_format,
        down.group_size,
        experts.hidden_size,
        experts.intermediate_size,
        experts.hidden_act,
        experts.clamp,
        experts.weight_inputs,
        batch_invariant,
        recipe,
    )


def find_recipe(
    experts: Experts[Array], activations: str | None
) -> tuple[str | None, Array | None]:
    """How the ops call `activations`, and the calibrated scales that go with it."""
    check_choice("activations", activations, ACTIVATIONS)
    if activations == "nvfp4_dynamic":
        return "nvfp4", None
    if activations == "nvfp4" and experts._input_scales_unread:
        raise ValueError(
            "activations='nvfp4' needs the input scales of all the layer's experts, but a file "
            "that holds some was missing or unreadable; load it too, or use 'nvfp4_dynamic'"
        )
    return activations, experts._input_scales if activations == "nvfp4" else None


def moe(
    call: Call[Array],
    x: Array,
    experts: Experts[Array],
    ids: Array,
    weights: Array,
    activations: str | None,
    batch_invariant: bool,
    addend: Array | None = None,
    expert_map: Array | None = None,
    x_scales: Array | None = None,
    dtype: str | None = None,
    hints: Hints = NO_HINTS,
    lora: Lora[Array] | None = None,
) -> Array:
    if ids is None or weights is None:
        raise TypeError("ids and weights must be arrays, not None")
    if isinstance(experts, MixedExperts) and expert_map is None:
        same = ids, weights, activations, batch_invariant
        for part in list_parts(experts):
            own: Any = part.expert_map, x_scales, dtype, hints, lora and take_part(lora, part)
            addend = moe(call, x, part.experts, *same, addend, *own)
        summed: Array = spoil_unless_intact(experts, addend)
        return summed
    arrays, options = expert_arguments(experts, activations, batch_invariant)
    operands = x, x_scales, ids, weights, addend, expert_map, *arrays
    if lora is not None:
        return _adapt(call, _ops.moe_forward, operands, (*options, dtype, *hints), lora)
    return call(_ops.moe, operands, (*options, dtype, *hints))[0]


def moe_batched(
    call: Call[Array],
    x: Array,
    experts: Experts[Array],
    counts: Array,
    activations: str | None,
    batch_invariant: bool,
    weights: Array | None,
    expected_count: float | None,
    x_scales: Array | None = None,
    dtype: str | None = None,
    hints: Hints = NO_HINTS,
    lora: Lora[Array] | None = None,
) -> Array:
    arrays, options = expert_arguments(experts, activations, batch_invariant)
    operands = x, x_scales, counts, weights, *arrays
    options = *options, dtype, *hints, expected_count
    if lora is not None:
        return _adapt(call, _ops.moe_batched_forward, operands, options, lora)
    return call(_ops.moe_batched, operands, options)[0]


def _adapt(
    call: Call[Array],
    op: Op,
    operands: tuple[Array | None, ...],
    options: tuple[Option, ...],
    lora: Lora[Array],
) -> Array:
    check_type("lora", lora, Lora)
    return call(op, (*operands, *lora.arrays()), (*options, lora.scale))[0]


def _shared_arguments(
    shared: Experts[Array], activations: str | None, batch_invariant: bool
) -> Arguments[Array]:
    quantized = shared.format != "unquantized"
    return expert_arguments(shared, activations if quantized else None, batch_invariant)


def begin_block(
    call: Call[Array],
    x: Array,
    block: Block[Array],
    activations: str | None,
    batch_invariant: bool,
    token_ids: Array | None,
) -> tuple[Array, Array, Array | None]:
    """The routing, and any shared expert's output, which is for a later op to add.

    Each compiler would round a sum its own way.
    """
    if block.shared is None:
        return *route(call, x, block.router, token_ids), None
    router, router_options = router_arguments(block.router, token_ids)
    shared, options = _shared_arguments(block.shared, activations, batch_invariant)
    operands = x, *router, *shared, block.shared_gate
    ids, weights, y = call(_ops.block_front, operands, (*router_options, *options))
    return ids, weights, y


def moe_block(
    call: Call[Array],
    x: Array,
    block: Block[Array],
    activations: str | None,
    batch_invariant: bool,
    token_ids: Array | None = None,
    lora: Lora[Array] | None = None,
) -> Array:
    check_block(block)
    if lora is not None or isinstance(block.experts, MixedExperts):
        ids, weights, addend = begin_block(call, x, block, activations, batch_invariant, token_ids)
        return moe(
            call, x, block.experts, ids, weights, activations, batch_invariant, addend, lora=lora
        )
    router, router_options = router_arguments(block.router, token_ids)
    arrays, options = expert_arguments(block.experts, activations, batch_invariant)
    shared, shared_options = (
        ((None,) * len(arrays), options)
        if block.shared is None
        else _shared_arguments(block.shared, activations, batch_invariant)
    )
    operands = x, *router, *arrays, *shared, block.shared_gate
    return call(_ops.moe_block, operands, (*router_options, *options, *shared_options))[0]


def linear(
    call: Call[Array],
    x: Array,
    weight: Weight[Array],
    batch_invariant: bool,
    activations: str | None = None,
) -> Array:
    check_type("weight", weight, Weight)
    packed = weight._packed
    options = weight.format, packed.group_size, weight.out_features, weight.in_features
    return call(_ops.linear, (x, *packed.arrays()), (*options, batch_invariant, activations))[0]


def check_routed(name: str, experts: object) -> None:
    """For the functions that take mixed formats too."""
    if not isinstance(experts, MixedExperts):
        check_type(name, experts, Experts)


def check_block(block: Block[Array], world: int = 1) -> None:
    """`world` ranks hold the experts between them, and the last may have some to spare."""
    usual = type(block) is Block and type(block.router) is Router and type(block.experts) is Experts
    if not usual:  # which spares the usual call four Python frames
        check_type("block", block, Block)
        check_type("block.router", block.router, Router)
        check_routed("block.experts", block.experts)
    shape: tuple[int, ...] = getattr(block.router.weight, "shape", ())
    if len(shape) != 2:
        return  # `route` names what is wrong with it
    if ceil_div(shape[0], world) != block.experts.num_experts:
        each = "" if world == 1 else f" on each of {world} ranks"
        raise ValueError(
            f"block.experts holds {block.experts.num_experts} experts{each} but block.router "
            f"chooses among {shape[0]}; a shard needs the group of ranks that hold the rest"
        )
    if block.shared is not None:
        check_type("block.shared", block.shared, Experts)
        if block.shared.num_experts != 1:
            raise ValueError(f"block.shared must hold 1 expert, not {block.shared.num_experts}")
    for name, experts in (("experts", block.experts), ("shared", block.shared)):
        if experts is not None and experts.hidden_size != shape[1]:
            raise ValueError(
                f"block.{name} takes {experts.hidden_size} inputs but block.router {shape[1]}"
            )
    if block.shared_gate is not None:
        # It runs as a router, whose checks would give it the router's name.
        gate = block.shared_gate
        if block.shared is None or tuple(getattr(gate, "shape", ())) != (1, shape[1]):
            raise ValueError(f"block.shared_gate must be [1, {shape[1]}], and needs block.shared")
        dtype = str(getattr(gate, "dtype", None)).removeprefix("torch.")
        check_array("block.shared_gate", Spec((), dtype), (), FLOAT_DTYPES)
