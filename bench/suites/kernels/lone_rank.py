"""A stand-in for a group of ranks, so that one rank's kernels run without any collective."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from twinmoe._expert_parallel import Group, Terms
from twinmoe.torch._arguments import describe_all


class LoneRank(Group[Tensor]):
    """A group whose collectives hand back `arrivals` in turn.

    Attributes:
        sent: what each collective was given.
        wire_bytes: how much of the tokens and the answers was for other ranks.
    """

    exact, identity, rank = True, None, 0
    describe = staticmethod(describe_all)

    def __init__(self, rank: int, size: int, arrivals: Iterable[Tensor]) -> None:
        self.rank, self.size, self._arrivals = rank, size, iter(arrivals)
        self.sent: list[Tensor] = []
        self.wire_bytes = 0

    def _swap(self, rows: Tensor, leaving: int) -> Tensor:
        self.sent.append(rows)
        self.wire_bytes += leaving * rows.shape[-1] * rows.itemsize
        return next(self._arrivals)

    def records(self) -> bool:
        return False

    def agree(self, state: Callable[[], Terms]) -> tuple[Terms, int | None]:
        terms = state()
        return terms, terms.tokens

    def empty(self, device: int) -> Tensor:
        return torch.empty(0, device="cpu" if device < 0 else device)

    def refuse(self, answers: Tensor, ids: Tensor, message: str) -> Tensor:
        raise ValueError(message)

    def take(self, values: Tensor, places: Tensor, like: Tensor) -> Tensor:
        raise NotImplementedError("a lone rank has no backward pass")

    def all_gather(self, rows: Tensor) -> Tensor:
        return self._swap(rows, len(rows) * (self.size - 1))

    def all_to_all(self, rows: Tensor) -> Tensor:
        return self._swap(rows, len(rows) // self.size * (self.size - 1))

    def gather_sizes(self, counts: Tensor) -> Tensor:
        return self._swap(counts, 0)

    def exchange(self, rows: Tensor, sizes: Tensor, limit: int) -> Tensor:
        own = sizes[self.rank, : self.size].tolist()
        return self._swap(rows, sum(own) - own[self.rank])
