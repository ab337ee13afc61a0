"""Routing, the expert layer, the whole block and the dense layer, over a frontend's `call`."""

from twinmoe import _ops
from twinmoe._declare import Call
from twinmoe._specs import FLOAT_DTYPES, Spec, check_array, check_type
from twinmoe._weights import Array, Block, Experts, Router, Weight


def route(call: Call[Array], x: Array, router: Router[Array]) -> tuple[Array, Array]:
    check_type("router", router, Router)
    ids, weights = call(
        _ops.route,
        (x, router.weight, router.bias, router.selection_bias),
        (
            router.top_k,
            router.scoring,
            router.num_groups,
            router.top_groups,
            router.group_scoring,
            router.renormalize,
            router.scaling_factor,
        ),
    )
    return ids, weights


def _run_experts(
    call: Call[Array],
    x: Array,
    experts: Experts[Array],
    ids: Array | None,
    weights: Array | None,
    addend: Array | None,
    batch_invariant: bool,
) -> Array:
    gate_up, down = experts._gate_up, experts._down
    return call(
        _ops.moe,
        (x, ids, weights, addend, *gate_up.arrays(), *down.arrays()),
        (
            experts.format,
            gate_up.group_size,
            down.group_size,
            experts.hidden_size,
            experts.intermediate_size,
            experts.hidden_act,
            experts.clamp,
            experts.weight_inputs,
            batch_invariant,
        ),
    )[0]


def _check_activations(activations: str | None) -> None:
    if activations is not None:
        raise ValueError(f"activations must be None, which keeps x's dtype, not {activations!r}")


def moe(
    call: Call[Array],
    x: Array,
    experts: Experts[Array],
    ids: Array,
    weights: Array,
    activations: str | None,
    batch_invariant: bool,
) -> Array:
    check_type("experts", experts, Experts)
    _check_activations(activations)
    if ids is None or weights is None:
        raise TypeError("ids and weights must be arrays, not None")
    return _run_experts(call, x, experts, ids, weights, None, batch_invariant)


def moe_block(
    call: Call[Array], x: Array, block: Block[Array], activations: str | None, batch_invariant: bool
) -> Array:
    _check_activations(activations)
    _check_block(block)
    ids, weights = route(call, x, block.router)
    shared = None
    if block.shared is not None:
        routing: tuple[Array | None, Array | None] = None, None
        if block.shared_gate is not None:
            gate = Router(weight=block.shared_gate, top_k=1, scoring="sigmoid", renormalize=False)
            routing = route(call, x, gate)
        shared = _run_experts(call, x, block.shared, *routing, None, batch_invariant)
    # The op adds the shared output, since each compiler would round a separate add its own way.
    return _run_experts(call, x, block.experts, ids, weights, shared, batch_invariant)


def linear(call: Call[Array], x: Array, weight: Weight[Array], batch_invariant: bool) -> Array:
    check_type("weight", weight, Weight)
    packed = weight._packed
    options = weight.format, packed.group_size, weight.out_features, weight.in_features
    return call(_ops.linear, (x, *packed.arrays()), (*options, batch_invariant))[0]


def _check_block(block: Block[Array]) -> None:
    check_type("block", block, Block)
    check_type("block.router", block.router, Router)
    check_type("block.experts", block.experts, Experts)
    shape: tuple[int, ...] = getattr(block.router.weight, "shape", ())
    if len(shape) != 2:
        return  # `route` names what is wrong with it
    if shape[0] != block.experts.num_experts:
        raise ValueError(
            f"block.experts holds {block.experts.num_experts} experts but block.router chooses "
            f"among {shape[0]}; run a shard with route and moe"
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
