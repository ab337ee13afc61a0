"""The ops' derivatives, composed of other ops over a frontend's `call`.

The frontends bind them to torch's autograd and to `jax.custom_vjp`. Where an array has several
gradients, an op adds them, since each framework would round a sum its own way.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from twinmoe import _ops
from twinmoe._declare import Call, Op
from twinmoe._ops.training import LORA_OPERANDS

Named = dict[str, Any]  # an op's operands, options or results. Those that are None may be missing.
Forward = Callable[[Call[Any], Named], tuple[tuple[Any, ...], Named]]
Wanted = Collection[str]


class Derivative(NamedTuple):
    """How an op is differentiated.

    Attributes:
        operands: those that have a gradient. Asking for another's raises.
        forward: takes the operands and options. Gives the op's results, and the arrays to save.
        backward: takes those arrays and the options, the operands that want a gradient, and those
            of the `results`. Gives the operands' by name, leaving out any that are zero.
        results: the numbers of those that have a derivative.
    """

    operands: tuple[str, ...]
    forward: Forward
    backward: Callable[..., Named]
    results: tuple[int, ...] = (0,)


def explain_refusal(op: Op, operand: str | None) -> str:
    """For a gradient that `op` lacks, or with None for forward mode."""
    if op.name.endswith("_backward"):
        return f"twinmoe's {op.name} has no gradient: there are no second derivatives"
    if op not in DERIVATIVES:
        return f"twinmoe's {op.name} has no gradient"
    if operand is None:
        return f"twinmoe's {op.name} has no gradient in forward mode"
    return (
        f"twinmoe's {op.name} has no gradient for {op.label(operand)}: packed weights and "
        "quantized inputs are frozen"
    )


def run_named(call: Call[Any], op: Op, given: Named) -> Named:
    results = call(op, tuple(map(given.get, op.operands)), tuple(map(given.get, op.options)))
    return dict(zip(op.results, results, strict=True))


def _needed_by(op: Op, given: Named) -> Named:
    return {name: given[name] for name in op.operands if given.get(name) is not None}


def within(scope: str, given: Named) -> Named:
    return {name.removeprefix(scope): v for name, v in given.items() if name.startswith(scope)}


def _scoped(scope: str, given: Named) -> Named:
    return {scope + name: value for name, value in given.items()}


_NO_LORA = {"lora_scale": 1.0}


def _save_layer(forward: Op, backward: Op, call: Call[Any], given: Named) -> tuple[Named, Named]:
    made = run_named(call, forward, _NO_LORA | {"x_quantized": False} | given)
    unneeded = ["addend", "x" * (given.get("x_scales") is not None)]
    unneeded += ["ranked"] * (made["ranked"].shape[-1] == 0)
    return made, _needed_by(backward, given | made | dict.fromkeys(unneeded))


def _layer(op: Op, forward: Op, backward: Op) -> Derivative:
    def run(call: Call[Any], given: Named) -> tuple[tuple[Any, ...], Named]:
        made, saved = _save_layer(forward, backward, call, given)
        return tuple(made[name] for name in op.results), saved

    def differentiate(call: Call[Any], saved: Named, wanted: Wanted, dy: Any) -> Named:
        if "x" in wanted and "x" not in saved:  # it is in FP8
            raise NotImplementedError(explain_refusal(op, "x"))
        made = run_named(call, backward, _NO_LORA | saved | {"dy": dy})
        lora = {name: made[name.replace("lora_", "d_")] for name in LORA_OPERANDS}
        return {"x": made["dx"], "weights": made["d_weights"], "addend": dy, **lora}

    return Derivative(("x", "weights", "addend", *LORA_OPERANDS), run, differentiate)


def _run_and_save(op: Op, backward: Op, call: Call[Any], given: Named) -> tuple[Any, Named]:
    made = run_named(call, op, given)
    return tuple(made.values()), _needed_by(backward, given | made)


def _linear(op: Op, backward: Op) -> Derivative:
    def differentiate(call: Call[Any], saved: Named, wanted: Wanted, dy: Any) -> Named:
        return {"x": run_named(call, backward, saved | {"dy": dy})["dx"]}

    return Derivative(("x",), partial(_run_and_save, op, backward), differentiate)


_ROUTER_PARAMETERS = "weight", "bias", "expert_scales"
_ROUTER = *_ROUTER_PARAMETERS, "selection_bias"  # which only chooses, so that its gradient is zero
_route = partial(_run_and_save, _ops.route, _ops.route_backward)


def _route_backward(call: Call[Any], saved: Named, wanted: Wanted, d_weights: Any) -> Named:
    more = {"d_weights": d_weights, "of_parameters": any(n in wanted for n in _ROUTER_PARAMETERS)}
    made = run_named(call, _ops.route_backward, saved | more)
    return {"x": made["dx"], **within("d_", made)}


# The shared expert's gate is a router of one expert.
_GATE = {"top_k": 1, "scoring": "sigmoid", "num_groups": 1, "top_groups": 1}
_GATE |= {"group_scoring": "max", "renormalize": False, "scaling_factor": 1.0}
_save_moe = partial(_save_layer, _ops.moe_forward, _ops.moe_backward)


def _front(call: Call[Any], given: Named) -> tuple[tuple[Any, ...], Named]:
    """Also for a block without a shared expert."""
    x, y = {"x": given["x"]}, None
    routing, router = _route(call, within("router_", given) | x)
    saved = _scoped("router_", router)
    if (shared := within("shared_", given) | x).get("up_codes") is not None:
        if (gate := shared.get("gate")) is not None:
            (_, shared["weights"]), kept = _route(call, _GATE | x | {"weight": gate})
            saved |= _scoped("gate_", kept)
        made, kept = _save_moe(call, shared)
        y, saved = made["y"], saved | _scoped("shared_", kept)
    return (*routing, y), saved


def _shared_backward(call: Call[Any], saved: Named, dy: Any) -> Named:
    if "shared_up_codes" not in saved:
        return {}
    return run_named(call, _ops.moe_backward, _NO_LORA | within("shared_", saved) | {"dy": dy})


def _routers_backward(
    call: Call[Any], saved: Named, wanted: Wanted, routed: Named, shared: Named
) -> Named:
    """Takes the gradients of both routings, and adds to the routed experts' dx."""
    router = within("router_", saved) | {"addend": routed["dx"]}
    asked = within("router_", dict.fromkeys(wanted))
    made = _route_backward(call, router, asked, routed["d_weights"])
    gradients = _scoped("router_", made) | {"x": made["x"]}
    if "gate_ids" in saved:
        gate = _GATE | within("gate_", saved) | {"addend": made["x"]}
        made = _route_backward(
            call, gate, ["weight"] * ("shared_gate" in wanted), shared["d_weights"]
        )
        gradients |= {"x": made["x"], "shared_gate": made["weight"]}
    return gradients


def _front_backward(
    call: Call[Any], saved: Named, wanted: Wanted, d_weights: Any, dy: Any
) -> Named:
    shared = _shared_backward(call, saved, dy)
    return _routers_backward(call, saved, wanted, shared | {"d_weights": d_weights}, shared)


def _block(call: Call[Any], given: Named) -> tuple[tuple[Any, ...], Named]:
    (ids, weights, addend), saved = _front(call, given)
    made, kept = _save_moe(call, given | {"ids": ids, "weights": weights, "addend": addend})
    return (made["y"],), saved | kept


def _block_backward(call: Call[Any], saved: Named, wanted: Wanted, dy: Any) -> Named:
    shared = _shared_backward(call, saved, dy)
    given = _NO_LORA | saved | {"dy": dy, "addend": shared.get("dx")}
    return _routers_backward(call, saved, wanted, run_named(call, _ops.moe_backward, given), shared)


def _group(call: Call[Any], given: Named) -> tuple[tuple[Any, ...], Named]:
    made = run_named(call, _ops.group_tokens, given)
    return tuple(made.values()), {"rows": made["rows"]}


def _group_backward(call: Call[Any], saved: Named, wanted: Wanted, dy: Any) -> Named:
    return {"x": run_named(call, _ops.sum_rows, saved | {"values": dy, "skip_empty": False})["y"]}


def _sum(call: Call[Any], given: Named) -> tuple[tuple[Any, ...], Named]:
    results, saved = _run_and_save(_ops.sum_rows, _ops.sum_rows_backward, call, given)
    if "weights" not in saved:
        saved["values"] = -saved["values"][:, :0]  # a view would keep them alive
    return results, saved


def _sum_backward(call: Call[Any], saved: Named, wanted: Wanted, dy: Any) -> Named:
    made = within("d_", run_named(call, _ops.sum_rows_backward, saved | {"dy": dy}))
    return made if "padding" in saved else made | {"addend": dy}


_BLOCK = "x", "shared_gate", *(f"router_{name}" for name in _ROUTER)
_MOE = _ops.moe_forward, _ops.moe_backward
_BATCHED = _ops.moe_batched_forward, _ops.moe_batched_backward
DERIVATIVES: dict[Op, Derivative] = {
    **{op: _layer(op, *_MOE) for op in (_ops.moe, _ops.moe_forward)},
    **{op: _layer(op, *_BATCHED) for op in (_ops.moe_batched, _ops.moe_batched_forward)},
    _ops.linear: _linear(_ops.linear, _ops.linear_backward),
    _ops.grouped_matmul: _linear(_ops.grouped_matmul, _ops.grouped_matmul_backward),
    _ops.route: Derivative(("x", *_ROUTER), _route, _route_backward, results=(1,)),
    _ops.moe_block: Derivative(_BLOCK, _block, _block_backward),
    _ops.block_front: Derivative(_BLOCK, _front, _front_backward, results=(1, 2)),
    _ops.group_tokens: Derivative(("x",), _group, _group_backward),
    _ops.sum_rows: Derivative(("values", "weights", "addend"), _sum, _sum_backward),
}
