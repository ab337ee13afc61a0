"""Binds every declared op as `torch.ops.twinmoe.<name>`."""

from typing import Any

import torch
from torch import Tensor

from twinmoe import _ops  # noqa: F401
from twinmoe._declare import OPS, Op, Option
from twinmoe._specs import Spec, check_type

_LIBRARY = torch.library.Library("twinmoe", "DEF")
_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str", int | None: "int?"}


def spec_of(name: str, tensor: Tensor) -> Spec:
    check_type(name, tensor, Tensor)
    return Spec(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _bind(op: Op) -> Any:
    count = len(op.operands)

    def specs(args: Any) -> Any:
        return [t if t is None else spec_of(n, t) for n, t in zip(op.operands, args, strict=False)]

    def empty(like: Tensor, specs: Any) -> Any:
        return [like.new_empty(s.shape, dtype=getattr(torch, s.dtype)) for s in specs]

    def fake(*args: Any) -> Any:
        results = empty(args[0], op.rule(*specs(args), *args[count:]))
        return results[0] if len(results) == 1 else tuple(results)

    def run(*args: Any) -> Any:
        plan = op.plan(specs(args), args[count:])
        given = [t.contiguous() for t in args[:count] if t is not None]
        results = empty(args[0], (*plan.results, plan.scratch))
        plan.native.run([t.data_ptr() for t in given + results], -1, 0)
        return results[0] if len(results) == 2 else tuple(results[:-1])

    arguments = [f"Tensor{'?' * optional} {name}" for name, optional in op.operands.items()]
    arguments += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in op.options.items()]
    _LIBRARY.define(
        f"{op.name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(op.results))})"
    )
    _LIBRARY.impl(op.name, run, "CPU")
    torch.library.register_fake(f"twinmoe::{op.name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.twinmoe, op.name).default


_BOUND = {name: _bind(op) for name, op in OPS.items()}


def call(
    op: Op, operands: tuple[Tensor | None, ...], options: tuple[Option, ...], /
) -> tuple[Tensor, ...]:
    results = _BOUND[op.name](*operands, *options)
    return results if isinstance(results, tuple) else (results,)
