"""What a frontend supplies."""

from collections.abc import Callable
from typing import Protocol

from twinmoe._expert_parallel.terms import Options, Terms
from twinmoe._specs import Spec
from twinmoe._weights import Array


class Group(Protocol[Array]):
    """The ranks of one call. Collectives act along axis 0.

    Attributes:
        exact: whether `exchange` gives just the rows that arrived.
    """

    size: int
    exact: bool

    @property
    def rank(self) -> int | Array: ...

    @property
    def identity(self) -> object:
        """Equal for the same ranks in the same order."""

    def records(self) -> bool:
        """Whether calls are being traced or captured, and not made."""

    def describe(self, arrays: dict[str, Array]) -> dict[str, Spec]:
        """See `_quantizing.Describe`."""

    def agree(self, state: Callable[[], Terms], options: Options) -> tuple[Terms, int | None]:
        """Compares the ranks' terms. Gives this one's, and the capacity; None means T.

        `state` raises for bad arguments, which the other ranks should hear of.
        """

    def refuse(self, answers: Array, ids: Array, message: str) -> Array:
        """Raises ValueError once `answers` have arrived, in place of the result for `ids`."""

    def tie(self, result: Array, *sources: Array) -> Array:
        """Makes a gradient through `result` raise if `sources` want one, though they travelled."""

    def all_gather(self, rows: Array) -> Array: ...

    def all_to_all(self, rows: Array) -> Array: ...

    def gather_sizes(self, counts: Array) -> Array:
        """[sender, receiver], from each rank's row, wherever `exchange` needs it."""

    def exchange(self, rows: Array, sizes: Array, limit: int) -> Array:
        """A ragged all-to-all. Unless `exact`, zeros fill the result up to `limit` rows."""


def split_rank(group: Group[Array]) -> tuple[Array | None, int]:
    """The rank as an operand where it is traced, and as an option where it is known."""
    rank = group.rank
    return (None, rank) if isinstance(rank, int) else (rank, 0)
