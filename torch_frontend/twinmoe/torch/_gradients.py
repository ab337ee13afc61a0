"""Binds the ops' derivatives to autograd. Any other gradient that is asked for raises."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from twinmoe._declare import Call, Op
from twinmoe._functional.gradients import DERIVATIVES, Named, explain_refusal
from twinmoe._weights.formats import OVERLOAD
from twinmoe.torch import _private
from twinmoe.torch._arguments import Operands, Options


# torch.compile traces the backward with the forward, wanted or not. Raising from inside an op puts
# the error off until the backward runs, and taking `grad` keeps that op out of the forward.
@torch.library.custom_op("twinmoe::_refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, why: str) -> Tensor:
    raise RuntimeError(f"{why}. Detach the tensor, or call it under torch.no_grad()")


@_refuse_gradient.register_fake
def _(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, why: str) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def find_overload(op: Op) -> Any:
    return getattr(getattr(torch.ops.twinmoe, op.name), OVERLOAD)


def _note_call(ctx: Any, op: Op, args: Sequence[Any]) -> Named:
    """Returns the arguments by name."""
    ctx.set_materialize_grads(False)
    operands, options = args[: len(op.operands)], args[len(op.operands) :]
    ctx.likes = [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in operands]
    ctx.options = dict(zip(op.options, options, strict=True))
    return dict(zip((*op.operands, *op.options), args, strict=True))


def _save(ctx: Any, tensors: Named) -> None:
    ctx.names = tuple(tensors)
    ctx.save_for_backward(*tensors.values())


def _saved(ctx: Any) -> Named:
    named: Named = dict(zip(ctx.names, ctx.saved_tensors, strict=True)) | ctx.options
    return named


def _backward(
    call: Call[Tensor],
    op: Op,
    ctx: Any,
    needs: Sequence[bool],
    saved: Callable[[], Named],
    grads: Operands,
) -> tuple[Tensor | None, ...]:
    """Gives a gradient for each operand."""
    wanted = [name for name, needed in zip(op.operands, needs, strict=False) if needed]
    derivative, found, refused = DERIVATIVES.get(op), {}, wanted
    arrived = [index for index, grad in enumerate(grads) if grad is not None]
    if derivative and arrived == [*derivative.results]:
        found = derivative.backward(call, saved(), wanted, *(grads[index] for index in arrived))
        refused = [name for name in wanted if name not in derivative.operands]
    likes = dict(zip(op.operands, ctx.likes, strict=True))
    for name in refused if arrived else ():
        why = explain_refusal(op, name)
        found[name] = torch.ops.twinmoe._refuse_gradient(grads[arrived[0]], *likes[name], why)
    return tuple(found.get(name) if name in wanted else None for name in op.operands)


def _autograd_kernel(
    call: Call[Tensor], op: Op, kernel: Callable[..., Any], private: _private.Autograd
) -> Callable[..., Any]:
    """Unlike `register_autograd`, this may run other ops in the forward pass, which save more. It
    also refuses forward mode, and works under torch.func."""
    derivative, overload = DERIVATIVES.get(op), find_overload(op)

    def call_below(keys: Any, op: Op, operands: Operands, options: Options) -> tuple[Tensor, ...]:
        results = private.redispatch(find_overload(op), keys, (*operands, *options))
        return results if isinstance(results, tuple) else (results,)

    # Single-level because it is applied inside the dispatcher, once per torch.func transform.
    class Function(private.single_level_function):  # type: ignore[misc, name-defined]
        @staticmethod
        def forward(
            ctx: Any, hidden: Callable[[], tuple[Any, Any]], *operands: Tensor | None
        ) -> Any:
            keys, args = hidden()
            given = _note_call(ctx, op, args)
            # Autograd switched these off, which would hide the op from outer transforms.
            with torch.enable_grad(), private.set_forward_grad_enabled(True):
                if not derivative:
                    return private.redispatch(overload, keys, args)
                results, saved = derivative.forward(partial(call_below, keys), given)
            _save(ctx, saved)
            return results[0] if len(results) == 1 else results

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, *_backward(
                call, op, ctx, ctx.needs_input_grad[1:], partial(_saved, ctx), grads
            )

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
            raise RuntimeError(explain_refusal(op, None))

    def autograd(keys: Any, *args: Any) -> Any:
        if private.may_be_differentiated(args):
            with private.allow_single_level():
                return Function.apply(lambda: (keys, args), *args[: len(op.operands)])
        # Each pass through the dispatcher costs about as much as the kernel's own Python.
        if private.keys.are_plain(keys):
            return kernel(*args)
        return private.redispatch(overload, keys, args)

    return autograd


def register(call: Call[Tensor], op: Op, kernel: Callable[..., Any], library: Any) -> None:
    if _private.AUTOGRAD:
        autograd = _autograd_kernel(call, op, kernel, _private.AUTOGRAD)
        library.impl(find_overload(op), autograd, "Autograd", with_keyset=True)
        return

    # The public way sees only the op's own results, so its backward pass runs the forward again.
    def note(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        given = _note_call(ctx, op, inputs)
        _save(ctx, {name: given[name] for name in op.operands if op in DERIVATIVES})

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        def saved() -> Named:
            again: Named = DERIVATIVES[op].forward(call, _saved(ctx))[1] | ctx.options
            return again

        found = _backward(call, op, ctx, ctx.needs_input_grad, saved, grads)
        return *found, *(None for _ in op.options)

    torch.library.register_autograd(find_overload(op), backward, setup_context=note, lib=library)


def refuse_tangents(op: Op, operands: Sequence[Tensor | None]) -> None:
    """Goes with `register_autograd`, which would drop a tangent without a word."""
    unpack_dual: Any = forward_ad.unpack_dual
    for tensor in operands:
        if isinstance(tensor, Tensor) and unpack_dual(tensor).tangent is not None:
            raise RuntimeError(explain_refusal(op, None))


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pull: Any, results: int, sources: int, *tensors: Any
    ) -> tuple[Tensor, ...]:
        ctx.pull, ctx.counts = pull, (results, len(tensors) - results - sources)
        ctx.save_for_backward(*tensors[results + sources :])
        return tuple(tensor.view_as(tensor) for tensor in tensors[:results])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        results, kept = ctx.counts
        return *[None] * (3 + results), *ctx.pull(ctx.saved_tensors, *grads), *[None] * kept


def tie(
    results: tuple[Tensor, ...], sources: tuple[Tensor, ...], pull: Any, kept: tuple[Any, ...]
) -> tuple[Tensor, ...]:
    """See `_expert_parallel.Group`."""
    if not torch.is_grad_enabled() or not any(source.requires_grad for source in sources):
        return results
    tied: tuple[Tensor, ...] = _Tie.apply(
        pull, len(results), len(sources), *results, *sources, *kept
    )  # type: ignore[no-untyped-call]
    return tied
