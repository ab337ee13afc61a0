"""`out=`: twins of the ops that write their result into the caller's tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from twinmoe import _ops
from twinmoe._declare import Call, Op
from twinmoe._specs import check_type
from twinmoe._weights import Experts
from twinmoe._weights.formats import OVERLOAD
from twinmoe.torch import _binding, _eager, _gradients, _launch
from twinmoe.torch._arguments import Operands, Options, check_types, describe


def _is_apart(out: Tensor, op: Op, operands: Operands) -> bool:
    """The kernels use their result as scratch, so it must not overlap what they read."""
    start = out.data_ptr()
    for tensor in operands[: len(op.operands) - len(_ops.layer.ExpertArrays._fields)]:
        if tensor is not None and -tensor.nbytes < tensor.data_ptr() - start < out.nbytes:
            return False
    return True


def _bind(op: Op) -> tuple[Op, Any]:
    into, count = op.into(), len(op.operands)

    def check(out: Tensor, *args: Any) -> None:
        into.rule(*describe(into, (*args[:count], out))[0], *args[count:])

    def kernel(out: Tensor, *args: Any) -> None:
        operands, options = args[:count], args[count:]
        if _launch.is_readable(out) and _is_apart(out, op, operands):
            _binding.run(into, (*operands, out), options)
        else:
            check(out, *args)
            out.copy_(_binding.run(op, operands, options)[0])

    schema = f"(Tensor(a!) out, {_binding.list_parameters(op)}) -> ()"
    bound = torch.library.custom_op(
        f"twinmoe::{op.name}_out.{OVERLOAD}", kernel, mutates_args=("out",), schema=schema
    )
    bound.register_fake(check)
    return into, bound


_TWINS = {op.name: _bind(op) for op in (_ops.moe, _ops.moe_batched)}


def call_into(out: Tensor, experts: Experts[Tensor]) -> Call[Tensor]:
    check_type("experts with out", experts, Experts)  # mixed formats take several ops

    def call(op: Op, operands: Operands, options: Options, /) -> tuple[Tensor, ...]:
        if op.name not in _TWINS:
            raise ValueError("out must be None with lora")
        (into, bound), both = _TWINS[op.name], (*operands, out)
        if not is_dynamo_compiling() and _skip_dispatcher(op, into, both, options):
            return (out,)
        check_types(into, both, options)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in both):
            raise RuntimeError("out= has no gradient, but an argument requires one")
        if not is_dynamo_compiling():
            _gradients.refuse_tangents(op, both)
        bound(out, *operands, *options)
        return (out,)

    return call


def _skip_dispatcher(op: Op, into: Op, operands: Any, options: Options) -> bool:
    out = operands[-1]
    try:
        apart = type(out) is Tensor and _is_apart(out, op, operands)
    except (AttributeError, RuntimeError):  # not all are dense tensors, which the checks will say
        return False
    if (
        not (apart and _eager.CACHE)
        or _eager.CACHE.skip_dispatcher(into, operands, options) is None
    ):
        return False
    increment_version(out)
    return True
