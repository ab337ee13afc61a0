"""Binds the ops' derivatives to JAX. Any other gradient that is asked for raises."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero
from twinmoe._declare import Call, Op, Option
from twinmoe._functional.gradients import DERIVATIVES, explain_refusal
from twinmoe.jax._kernel import Operands, Results


def _refuse(op: Op, operand: str | None) -> NoReturn:
    why = explain_refusal(op, operand)
    raise NotImplementedError(f"{why}; pass the array through jax.lax.stop_gradient")


def _varies(primal: Any) -> bool:
    """Integers count as perturbed too, if they came from something that is."""
    return bool(primal.perturbed and jax.numpy.issubdtype(primal.value.dtype, jax.numpy.floating))


def _without_derivative(op: Op, run: Callable[[Operands], Results], arrays: Operands) -> Results:
    function = jax.custom_jvp(run)

    def rule(primals: tuple[Operands], tangents: tuple[dict[str, Any]]) -> tuple[Results, Any]:
        # A router's ids count as perturbed, though an integer's tangent holds nothing.
        for tangent in tangents[0].values():
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0:
                _refuse(op, None)
        results = function(*primals)
        return results, tuple(SymbolicZero(jax.typeof(r).to_tangent_aval()) for r in results)

    function.defjvp(rule, symbolic_zeros=True)
    results: Results = function(arrays)
    return results


def vary_alike(arrays: Any, others: Any) -> Any:
    """Has each of `arrays` vary over all the `shard_map` axes that any of `others` does.

    Where that makes a replicated one vary, JAX sums its gradient over the devices.
    """
    axes = {
        a for other in jax.tree.leaves(others) for a in jax.typeof(other).manual_axis_type.varying
    }

    def vary(array: jax.Array) -> Any:
        missing = axes - jax.typeof(array).manual_axis_type.varying
        return jax.lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array

    return jax.tree.map(vary, arrays)


def differentiate(
    call: Call[jax.Array],
    op: Op,
    options: tuple[Option, ...],
    run: Callable[[Operands], Results],
    arrays: Operands,
) -> Results:
    """`run(arrays)`. JAX calls a rule only if an operand depends on what is differentiated."""
    if (derivative := DERIVATIVES.get(op)) is None:
        return _without_derivative(op, run, arrays)

    arrays = arrays | vary_alike({n: arrays[n] for n in derivative.operands if n in arrays}, arrays)
    shardings = {name: jax.typeof(array).sharding for name, array in arrays.items()}
    named = dict(zip(op.options, options, strict=True))

    def forward(primals: dict[str, Any]) -> tuple[Results, Any]:
        wanted = {name: None for name, primal in primals.items() if _varies(primal)}
        for name in sorted(wanted.keys() - derivative.operands):
            _refuse(op, name)
        results, saved = derivative.forward(call, {n: p.value for n, p in primals.items()} | named)
        return results, (saved, wanted)  # whose names are part of the tree, and so static

    def backward(kept: Any, grads: Any) -> tuple[dict[str, Any]]:
        (saved, wanted), found = kept, {}
        arrived = tuple(i for i, grad in enumerate(grads) if not isinstance(grad, SymbolicZero))
        if set(arrived) >= set(derivative.results):
            own = (grads[index] for index in derivative.results)
            found = derivative.backward(call, saved | named, wanted, *own)
        elif set(arrived) & set(derivative.results):
            _refuse(op, next(iter(wanted)))
        found = {name: found[name] for name in wanted if name in found}
        for name, sharding in shardings.items():
            if name in found and sharding.mesh.explicit_axes:
                found[name] = jax.reshard(found[name], sharding)
        return ({name: found.get(name) for name in shardings},)

    function = jax.custom_vjp(run)
    function.defvjp(forward, backward, symbolic_zeros=True)
    results: Results = function(arrays)
    return results


def tie(results: Results, sources: Results, pull: Any, kept: tuple[Any, ...]) -> Results:
    """See `_expert_parallel.Group`."""
    function = jax.custom_vjp(lambda results, sources, kept: results)
    function.defvjp(
        lambda results, sources, kept: (results, kept),
        lambda kept, grads: (None, tuple(pull(kept, *grads)), None),
    )
    tied: Results = function(results, vary_alike(sources, results), kept)
    return tied
