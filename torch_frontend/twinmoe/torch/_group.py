"""The collectives of expert parallelism, over a process group."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from twinmoe._expert_parallel import Options, Terms
from twinmoe.torch import _agreement, _gradients
from twinmoe.torch._arguments import describe_all

Function = TypeVar("Function")
GroupName = Any  # a ProcessGroup, which a torch without `distributed` lacks, or None


# Raising while tracing would leave the other ranks waiting for this one's collectives.
@torch.library.custom_op("twinmoe::_refuse_after", mutates_args=())
def _refuse_after(answers: Tensor, tokens: int, message: str) -> Tensor:
    raise ValueError(
        f"{message}. The other ranks have gone on, so make the step's later expert-parallel calls "
        "or stop them all: a rank that skips any gives wrong results on every rank"
    )


@_refuse_after.register_fake
def _(answers: Tensor, tokens: int, message: str) -> Tensor:
    return answers.new_empty(tokens, answers.shape[1])


def eager_if(ragged: bool, function: Function) -> Function:
    """A ragged exchange's sizes come from the data, so torch.compile leaves it out of its graph."""
    if ragged and torch.compiler.is_compiling():
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return function


class Group:
    """See `_expert_parallel.Group`."""

    exact = True
    describe = staticmethod(describe_all)
    tie = staticmethod(_gradients.tie)

    def __init__(self, group: GroupName, x: object) -> None:
        if group is None:
            group = dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a ProcessGroup that includes this rank, or None after "
                f"init_process_group, not {group!r}"
            )
        self.group = group
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)
        self.gpu = x.device if isinstance(x, Tensor) and x.is_cuda else torch.device("cuda")
        self.unchecked: Terms | None = None

    @property
    def identity(self) -> object:
        return self.group.group_name

    def records(self) -> bool:
        return torch.compiler.is_compiling() or _agreement.is_capturing()

    def agree(self, state: Callable[[], Terms], options: Options) -> tuple[Terms, int | None]:
        if not torch.compiler.is_compiling():
            return _agreement.agree(self.group, self.gpu, state, options)
        self.unchecked = terms = state()
        return terms, terms.max_tokens

    def refuse(self, answers: Tensor, ids: Tensor, message: str) -> Tensor:
        refused: Tensor = _refuse_after(answers, ids.shape[0], message)
        return refused

    def all_gather(self, rows: Tensor) -> Tensor:
        """The modes that compile start with this, so here compiled code compares the terms."""
        if self.unchecked is not None:
            _agreement.agree_before(rows, self.group, self.unchecked)
            self.unchecked = None
        gathered = rows.new_empty((self.size * rows.shape[0], rows.shape[1]))
        _agreement.all_gather(gathered, rows, group=self.group)
        return gathered

    def all_to_all(self, rows: Tensor) -> Tensor:
        swapped = rows.new_empty(rows.shape)
        dist.all_to_all_single(swapped, rows.detach().contiguous(), group=self.group)
        return swapped

    def gather_sizes(self, counts: Tensor) -> Tensor:
        return self.all_gather(counts[None]).cpu()

    def exchange(self, rows: Tensor, sizes: Tensor, limit: int) -> Tensor:
        sent, received = sizes[self.rank].tolist(), sizes[:, self.rank].tolist()
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        dist.all_to_all_single(
            arrived, rows[: sum(sent)].detach().contiguous(), received, sent, self.group
        )
        return arrived
