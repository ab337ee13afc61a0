"""Binds every declared op as `torch.ops.twinmoe.<name>`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch._library.effects import EffectType
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function
from twinmoe import _ops  # noqa: F401 (fills OPS)
from twinmoe._declare import OPS, Op
from twinmoe.torch import _gradients, _launch
from twinmoe.torch._arguments import OPTION_TYPES, Operands, Options, check_types, describe

_LIBRARY: Any = torch.library.Library("twinmoe", "FRAGMENT")  # type: ignore[no-untyped-call]


def _schema(op: Op) -> str:
    arguments = [f"Tensor{'?' * optional} {name}" for name, optional in op.operands.items()]
    arguments += [f"{OPTION_TYPES[kind][0]} {name}" for name, kind in op.options.items()]
    return f"{op.name}({', '.join(arguments)}) -> ({', '.join('Tensor' for _ in op.results)})"


def _returned(results: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return results[0] if len(results) == 1 else tuple(results)


def _bind(op: Op) -> Callable[..., Any]:
    _LIBRARY.define(_schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    overload: torch._ops.OpOverload = getattr(torch.ops.twinmoe, op.name).default
    count = len(op.operands)

    def fake(*args: Any) -> Any:
        specs, device = describe(op, args[:count])
        results = op.rule(*specs, *args[count:])
        return _returned(
            [torch.empty(s.shape, dtype=getattr(torch, s.dtype), device=device) for s in results]
        )

    def kernel(*args: Any) -> Any:
        return _returned(_launch.run(op, args[:count], args[count:]))

    def autograd(keys: Any, *args: Any) -> Any:
        def redispatch() -> Any:
            with _C._AutoDispatchBelowAutograd():
                return overload.redispatch(keys & _C._after_autograd_keyset, *args)

        if _gradients.may_be_asked(_C._any_requires_grad(*args)):
            return _gradients.forward_only(op.name, redispatch, args[:count])
        # Each pass through the dispatcher costs about as much as the kernel's own Python.
        return kernel(*args) if _launch.are_plain(keys) else redispatch()

    # For every device and layout, so that the checks refuse the wrong ones by name.
    _LIBRARY.impl(op.name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(op.name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(overload, fake, lib=_LIBRARY)
    if op.meets_ranks:
        torch.library._register_effectful_op(overload, EffectType.ORDERED, lib=_LIBRARY)
    return overload


_OVERLOADS = {name: _bind(op) for name, op in OPS.items()}


def call(op: Op, operands: Operands, options: Options, /) -> tuple[Tensor, ...]:
    # A repeated call skips the dispatcher when nothing there would change or record it.
    if not (
        is_dynamo_compiling()
        or profiler._is_profiler_enabled
        or has_torch_function(operands)
        or _gradients.may_be_asked(requires_grad=False)
    ):
        unwanted = _launch.NOT_PLAIN | _launch.REQUIRES_GRAD * torch.is_grad_enabled()
        if repeated := _launch.repeat(op, operands, options, unwanted):
            return repeated
    check_types(op, operands, options)
    results = _OVERLOADS[op.name](*operands, *options)
    return results if isinstance(results, tuple) else (results,)
