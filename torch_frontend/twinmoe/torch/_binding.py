"""Binds every declared op as `torch.ops.twinmoe.<name>`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from twinmoe import _ops  # noqa: F401 (fills OPS
from twinmoe._declare import OPS, Op
from twinmoe._weights.formats import OVERLOAD
from twinmoe.torch import _eager, _gradients, _launch, _private
from twinmoe.torch._arguments import OPTION_TYPES, Operands, Options, check_types, describe

_LIBRARY: Any = torch.library.Library("twinmoe", "FRAGMENT")  # type: ignore[no-untyped-call]
run = _eager.CACHE.run if _eager.CACHE else _launch.run


def list_parameters(op: Op) -> str:
    """As a schema has them."""
    arguments = [f"Tensor{'?' * optional} {name}" for name, optional in op.operands.items()]
    arguments += [f"{OPTION_TYPES[kind][0]} {name}" for name, kind in op.options.items()]
    return ", ".join(arguments)


def _schema(op: Op) -> str:
    return f"({list_parameters(op)}) -> ({', '.join('Tensor' for _ in op.results)})"


def _returned(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return results[0] if len(results) == 1 else tuple(results)


def _bind(op: Op) -> Any:
    name = f"{op.name}.{OVERLOAD}"
    _LIBRARY.define(name + _schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    overload = _gradients.find_overload(op)
    if _eager.CACHE:
        _eager.CACHE.serve(op, overload)  # first, as it changes the overload's hash
    count = len(op.operands)

    def fake(*args: Any) -> Any:
        if op.meets_ranks and not _private.EFFECTS:
            raise RuntimeError(
                f"this torch cannot keep twinmoe's {op.name} in order when compiling"
            )
        specs, device = describe(op, args[:count])
        results = op.rule(*specs, *args[count:])
        return _returned(
            [torch.empty(s.shape, dtype=getattr(torch, s.dtype), device=device) for s in results]
        )

    def kernel(*args: Any) -> Any:
        return _returned(run(op, args[:count], args[count:]))

    # For every device and layout, so that the checks refuse the wrong ones by name.
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _gradients.register(call, op, kernel, _LIBRARY)
    torch.library.register_fake(overload, fake, lib=_LIBRARY)
    if op.meets_ranks and _private.EFFECTS:
        _private.EFFECTS.mark_ordered(overload, _LIBRARY)
    return overload


def call(op: Op, operands: Operands, options: Options, /) -> tuple[Tensor, ...]:
    if not is_dynamo_compiling():
        if _eager.CACHE and (cached := _eager.CACHE.skip_dispatcher(op, operands, options)):
            return cached
        if not _private.AUTOGRAD:
            _gradients.refuse_tangents(op, operands)
    check_types(op, operands, options)
    results = _OVERLOADS[op.name](*operands, *options)
    return results if isinstance(results, tuple) else (results,)


_OVERLOADS = {name: _bind(op) for name, op in OPS.items()}
