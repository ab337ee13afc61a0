"""What a frontend supplies."""

from collections.abc import Callable
from typing import Any, Protocol

from twinmoe._expert_parallel.terms import Options, Terms, Tokens, state_terms
from twinmoe._specs import Spec
from twinmoe._weights import Array, Experts


class Group(Protocol[Array]):
    """The ranks of one call. Collectives act along axis 0.

    The methods that have a body are right for ranks that run one program, and so raise alike, and
    for arrays without gradients.

    Attributes:
        exact: whether the host reads the sizes of an `exchange`, which then gives just the rows
            that arrived.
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
        """See `_weights.frontend.Describe`."""

    def state_terms(self, own: Tokens, experts: Experts[Array], options: Options) -> Terms:
        """Checks this rank's arguments."""
        return state_terms(self.describe, own, experts, options)

    def agree(self, state: Callable[[], Terms]) -> tuple[Terms, int | None]:
        """Compares the ranks' terms. Gives this one's, and the capacity; None means T.

        `state` raises for bad arguments, which the other ranks should hear of.
        """

    def monitor(self) -> int | None:
        """Where the device reports a failed call, or None to have the ops raise; see `lockstep`."""
        return None

    def excuse(self, terms: Terms, capacity: int | None) -> None:
        """Tells the other ranks of an error between `agree` and the first collective."""
        return

    def note_error(self, buffer: int | None = None) -> None:
        """Has the next call tell them of a later error, or of one while tracing."""
        return

    def confirm(self) -> None:
        """Comes after a call's last collective, and may raise for it."""
        return

    def empty(self, device: int) -> Array:
        """Any array on that GPU, or with -1 on the CPU."""

    def refuse(self, answers: Array, ids: Array, message: str) -> Array:
        """Raises ValueError once `answers` have arrived, in place of the result for `ids`."""

    def detach(self, array: Array) -> Array:
        """The same values, which take no gradient."""
        return array

    def tie(
        self,
        results: tuple[Array, ...],
        sources: tuple[Array, ...],
        pull: Any,
        kept: tuple[Any, ...],
    ) -> tuple[Array, ...]:
        """For `results` that came from detached `sources`, and are returned as they are.

        The sources' gradients are `pull(kept, *gradients of the results)`.
        """
        return results

    def take(self, values: Array, places: Array, like: Array) -> Array:
        """`values[places]`, with zeros where those are -1, in the dtype of `like`."""

    def all_gather(self, rows: Array) -> Array: ...

    def all_to_all(self, rows: Array) -> Array: ...

    def gather_sizes(self, counts: Array) -> Array:
        """Each rank's row of counts and its statement. If `exact`, raises unless those fit."""

    def exchange(self, rows: Array, sizes: Array, limit: int) -> Array:
        """A ragged all-to-all. Unless `exact`, zeros fill the result up to `limit` rows.

        Rank i sends `sizes[i, j]` rows to rank j. The table may be larger than the group.
        """


def split_rank(group: Group[Array]) -> tuple[Array | None, int]:
    """The rank as an operand where it is traced, and as an option where it is known."""
    rank = group.rank
    return (None, rank) if isinstance(rank, int) else (rank, 0)
