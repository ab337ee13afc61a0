"""Binds every declared op, under each of JAX's transformations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from twinmoe import _ops  # noqa: F401  (fills OPS
from twinmoe._declare import OPS, Op, Option
from twinmoe._expert_parallel import Dispatched, FusedBuffer
from twinmoe._ops.training import LORA_OPERANDS, NOTHING
from twinmoe._weights import PYTREES, tree_fields
from twinmoe._weights.matrices import QuantizedMatrix
from twinmoe.jax import _ffi
from twinmoe.jax._arguments import read_operands, read_options
from twinmoe.jax._batching import batchable
from twinmoe.jax._gradients import differentiate
from twinmoe.jax._kernel import Kernel, Operands, Results
from twinmoe.jax._sharded_experts import list_expert_operands, run_on_ranks
from twinmoe.jax._sharding import run_sharded

# Small enough to be gathered: LoRA, as under FSDP, and a table, which replayed ids become.
_GATHERED = *LORA_OPERANDS, "table", "router_table"

_ffi.register(list(OPS.values()))
for _pytree in (*PYTREES, Dispatched, QuantizedMatrix):
    jax.tree_util.register_dataclass(_pytree, *tree_fields(_pytree))
jax.tree_util.register_static(FusedBuffer)


def _check_traced(op: Op, options: tuple[Option, ...], arrays: Operands) -> None:
    for name, array in arrays.items():
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            raise ValueError(f"{op.label(name)} must have a static shape, not {array.shape}")
        if jax.typeof(array).manual_axis_type.unreduced:
            raise ValueError(f"{op.label(name)} is an unreduced sum; apply jax.lax.psum first")
    op.rule(*_ffi.specs(op, arrays), *options)  # before sharding, so that errors give whole shapes


class _Live:
    """An op's results, less the sums that it was not asked for, which have no place on a mesh."""

    def __init__(self, op: Op, options: tuple[Option, ...], arrays: Operands) -> None:
        specs = op.rule(*_ffi.specs(op, arrays), *options)
        sums = [name in op.summed for name in op.results]
        self._absent = [
            summed and spec == NOTHING for summed, spec in zip(sums, specs, strict=True)
        ]
        self.summed = self._drop(sums)

    def _drop(self, each: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(item for item, absent in zip(each, self._absent, strict=True) if not absent)

    def only(self, run: Callable[..., Results]) -> Callable[..., Results]:
        return lambda *arguments: self._drop(run(*arguments))

    def restore(self, results: Results) -> Results:
        rest = iter(results)
        return tuple(jax.numpy.zeros(*NOTHING) if absent else next(rest) for absent in self._absent)


def _run(op: Op, options: tuple[Option, ...], arrays: Operands) -> Results:
    if op.meets_ranks:
        return _ffi.run(op, options, arrays)
    mapped, live = frozenset(op.mapped).intersection(arrays), _Live(op, options, arrays)
    weights = [n for n in arrays if (op.converts or n not in mapped) and n not in _GATHERED]
    kernel = Kernel(
        run=batchable(live.only(partial(_ffi.run, op, options)), mapped, any(live.summed)),
        axes={name: (0,) if name in mapped else () for name in op.operands if name in arrays},
        weights={name: op.label(name) for name in weights},
        experts=list_expert_operands(op, arrays),
        run_on_ranks=live.only(partial(run_on_ranks, op, options)),
        summed=live.summed,
    )
    return live.restore(run_sharded(kernel, arrays))


def _trace(op: Op, options: tuple[Option, ...], arrays: Operands) -> Results:
    _check_traced(op, options, arrays)
    return differentiate(call, op, options, partial(_run, op, options), arrays)


def _compile(op: Op) -> jax.stages.Wrapped:
    traced = partial(_trace, op)
    traced.__name__ = op.name  # type: ignore[attr-defined]
    return jax.jit(traced, static_argnums=0)


_COMPILED = {op: _compile(op) for op in OPS.values()}


def call(op: Op, operands: tuple[jax.Array | None, ...], options: tuple[Option, ...], /) -> Results:
    with jax.disable_jit(False):  # the sharding rules hold only in a compiled program
        results: Results = _COMPILED[op](read_options(op, options), read_operands(op, operands))
    return results
