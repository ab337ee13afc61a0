"""The collectives of expert parallelism, over a process group."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from twinmoe import _native
from twinmoe._expert_parallel import Terms
from twinmoe._expert_parallel.lockstep import Lockstep
from twinmoe._expert_parallel.terms import Options, Tokens, state_terms
from twinmoe._weights import Experts
from twinmoe.torch import _agreement, _gradients, _private, _terms
from twinmoe.torch._arguments import describe_all

Function = TypeVar("Function")
GroupName = Any  # a ProcessGroup, which a torch without `distributed` lacks, or None

_CURRENT_GPU = torch.device("cuda")


# Raising while tracing would leave the other ranks waiting for this one's collectives.
@torch.library.custom_op("twinmoe::_refuse_after", mutates_args=())
def _refuse_after(answers: Tensor, tokens: int, message: str) -> Tensor:
    raise ValueError(message)


@_refuse_after.register_fake
def _(answers: Tensor, tokens: int, message: str) -> Tensor:
    return answers.new_empty(tokens, answers.shape[1])


def eager_if(ragged: bool, function: Function) -> Function:
    """A ragged exchange's sizes come from the data, so torch.compile leaves it out of its graph."""
    if ragged and torch.compiler.is_compiling():
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return function


def _find_direct(rows: Tensor) -> _private.Collectives | None:
    """None where a compiler, a mode or a subclass must see the public function."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function_unary(rows):
        return None
    return _private.COLLECTIVES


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
        self.size, self.rank = group.size(), group.rank()
        self.gpu = x.device if isinstance(x, Tensor) and x.is_cuda else _CURRENT_GPU
        self.device = -1 if self.gpu.index is None else self.gpu.index
        self.link = _agreement.Link(group, self.size, self.gpu)
        self.unchecked: Terms | None = None

    @property
    def identity(self) -> object:
        return self.group.group_name

    @property
    def lockstep(self) -> Lockstep:
        """Not for code that is being compiled."""
        return _agreement.find_lockstep(self.group)

    def records(self) -> bool:
        return torch.compiler.is_compiling() or _agreement.is_capturing()

    def state_terms(self, own: Tokens, experts: Experts[Tensor], options: Options) -> Terms:
        if torch.compiler.is_compiling():
            return state_terms(describe_all, own, experts, options)
        return _terms.recall_terms(own, experts, options)

    def agree(self, state: Callable[[], Terms]) -> tuple[Terms, int | None]:
        if not torch.compiler.is_compiling():
            return _agreement.agree(self.lockstep, self.link, state, self.device)
        try:
            self.unchecked = terms = state()
        except Exception:
            self.note_error()
            raise
        return terms, terms.max_tokens

    def monitor(self) -> int | None:
        if self.device < 0:
            return None
        if not torch.compiler.is_compiling():
            return self.lockstep.monitor
        from twinmoe.torch import _tracing

        monitor: int = _tracing.find_monitor(self.group.group_name)
        return monitor

    def excuse(self, terms: Terms, capacity: int | None) -> None:
        if capacity is None or self.records():
            return self.note_error()
        self.lockstep.excuse(self.link, terms, capacity, self.device)

    def note_error(self, buffer: int | None = None) -> None:
        if torch.compiler.is_compiling():
            from twinmoe.torch import _tracing

            _tracing.note_error(self.group.group_name, self.rank, buffer)
        elif not self.records():  # a capture that fails has run nothing
            self.lockstep.raised = True

    def confirm(self) -> None:
        if torch.compiler.is_compiling() or self.device < 0:
            return
        if (lockstep := self.lockstep).unconfirmed and not self.records():
            lockstep.confirm(self.link)

    def empty(self, device: int) -> Tensor:
        return torch.empty(0, device=_agreement.find_device(device))

    def refuse(self, answers: Tensor, ids: Tensor, message: str) -> Tensor:
        refused: Tensor = _refuse_after(answers, ids.shape[0], message)
        return refused

    def detach(self, array: Tensor) -> Tensor:
        return array.detach() if array.requires_grad else array

    def take(self, values: Tensor, places: Tensor, like: Tensor) -> Tensor:
        return torch.nn.functional.pad(values, (0, 1))[places].to(like.dtype)

    def all_gather(self, rows: Tensor) -> Tensor:
        """The modes that compile start with this, so here compiled code compares the terms."""
        if self.unchecked is not None:
            _agreement.agree_before(rows, self.group, self.unchecked)
            self.unchecked = None
        gathered = rows.new_empty((self.size * rows.shape[0], rows.shape[1]))
        if direct := _find_direct(rows):
            direct.all_gather(self.group, gathered, rows)
        else:
            _agreement.all_gather(gathered, rows, group=self.group)
        return gathered

    def all_to_all(self, rows: Tensor) -> Tensor:
        swapped = torch.empty_like(rows, memory_format=torch.contiguous_format)
        if direct := _find_direct(rows):
            direct.all_to_all(self.group, swapped, rows.contiguous(), [], [])
        else:
            dist.all_to_all_single(swapped, rows.contiguous(), group=self.group)
        return swapped

    def gather_sizes(self, counts: Tensor) -> Tensor:
        gathered = self.all_gather(counts[None]).cpu()
        _native.judge_counts(gathered.data_ptr(), self.rank, self.size, self.device)
        return gathered

    def exchange(self, rows: Tensor, sizes: Tensor, limit: int) -> Tensor:
        table = sizes.numpy()[: self.size, : self.size]  # which is quicker to index
        sent, received = table[self.rank].tolist(), table[:, self.rank].tolist()
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        rows = (rows if rows.shape[0] == sum(sent) else rows[: sum(sent)]).contiguous()
        if direct := _find_direct(rows):
            direct.all_to_all(self.group, arrived, rows, received, sent)
        else:
            dist.all_to_all_single(arrived, rows, received, sent, self.group)
        return arrived
