"""Sums the outputs of a block's tensor shards. Every rank has the same tokens, as in Megatron."""

from dataclasses import replace
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from twinmoe._weights import Block, identity
from twinmoe._weights.trees import map_arrays
from twinmoe.torch._agreement import all_gather
from twinmoe.torch._group import GroupName
from twinmoe.torch._load import to_numpy

_COMPARED_SIGNS = 64


def check_shards(block: Block[Tensor], group: GroupName) -> None:
    """All ranks call it, and all raise."""
    own = block.experts._identity
    held: list[Any] = [None] * group.size()
    dist.all_gather_object(held, None if own.is_meta else to_numpy(own), group)
    identity.check_tensor_shards([each for each in held if each is not None], len(held))


def _add_up(part: Tensor, group: GroupName, in_order: bool) -> Tensor:
    """In float32. An all-reduce may add in an order that depends on the token's place."""
    if not in_order:
        total = part.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total.to(part.dtype)
    parts = part.new_empty(group.size() * part.numel())
    all_gather(parts, part.contiguous().flatten(), group=group)
    return reduce(torch.add, parts.float().view(group.size(), *part.shape).unbind()).to(part.dtype)


class _Enter(torch.autograd.Function):
    """For what every shard reads, and so has a share of the gradient of."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: GroupName, in_order: bool) -> Tensor:
        ctx.options = group, in_order
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _add_up(gradient, *ctx.options), None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: GroupName, in_order: bool) -> Tensor:
        return _add_up(part, group, in_order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def enter(
    x: Tensor, block: Block[Tensor], group: GroupName, in_order: bool
) -> tuple[Tensor, Block[Tensor]]:
    def each(tensor: Tensor) -> Any:
        return _Enter.apply(tensor, group, in_order) if tensor.requires_grad else tensor  # type: ignore[no-untyped-call]

    if not torch.is_grad_enabled():
        return x, block
    router, shared_gate = map_arrays(each, (block.router, block.shared_gate))
    return each(x), replace(block, router=router, shared_gate=shared_gate)


def leave(y: Tensor, x: Tensor, padding: Tensor | None, group: GroupName, in_order: bool) -> Tensor:
    """A row is NaN on every rank if they had different tokens there.

    Some of its signs travel with the sum, so nothing waits. A few may differ by rounding.
    """
    signs = (x[:, :_COMPARED_SIGNS] > 0).to(y.dtype)
    summed: Tensor = _Leave.apply(torch.cat([y, signs], 1), group, in_order)  # type: ignore[no-untyped-call]
    total, votes = summed[:, : y.shape[1]], summed[:, y.shape[1] :]
    differs = (votes.detach() % group.size() != 0).sum(1) > signs.shape[1] // 8
    if padding is not None:
        differs &= ~padding
    return total.masked_fill(differs[:, None], torch.nan)
