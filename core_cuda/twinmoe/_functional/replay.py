"""Routing as another call did, so that a trainer takes the experts that its sampler took."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple

from twinmoe._declare import Call
from twinmoe._functional.layer import route
from twinmoe._specs import INDEX_DTYPES, check_array, check_type
from twinmoe._weights import Array, Block, Router
from twinmoe._weights.frontend import Describe


class Replayer(NamedTuple, Generic[Array]):
    """A frontend's part.

    Attributes:
        make_table: gives its argument as `Router.table` must lie, and each of its rows' indices.
    """

    call: Call[Array]
    describe: Describe[Array]
    where: Callable[[Any, Any, Any], Array]
    make_table: Callable[[Array], tuple[Array, Array]]

    def choose(self, x: Array, router: Router[Array], token_ids: Array | None, ids: Any) -> Array:
        """`ids` if there are any, but the router's own for a token whose first is negative."""
        own, _ = route(self.call, x, router, token_ids)
        if ids is None:
            return own
        specs = self.describe({"x": x, "ids": ids})
        check_array("ids", specs["ids"], (specs["x"].shape[0], router.top_k), INDEX_DTYPES)
        return self.where(ids[:, :1] < 0, own, ids)

    def fix(
        self, x: Array, router: Router[Array], token_ids: Array | None, ids: Array | None
    ) -> tuple[Router[Array], Array | None]:
        """A router and token ids that `choose` so: hash routing, with a row for each token."""
        if ids is None:
            return router, token_ids
        chosen: Any = self.choose(x, router, token_ids, ids)
        if not chosen.shape[0]:
            return router, token_ids
        table, rows = self.make_table(chosen)
        return replace(router, table=table, selection_bias=None, num_groups=1, top_groups=1), rows

    def fix_block(
        self, x: Array, block: Block[Array], token_ids: Array | None, ids: Array | None
    ) -> tuple[Block[Array], Array | None]:
        if ids is None:
            return block, token_ids
        check_type("block", block, Block)
        router, token_ids = self.fix(x, block.router, token_ids, ids)
        return replace(block, router=router), token_ids


def flatten_ids(ids: Any, x_shape: Sequence[int], top_k: int) -> Any:
    """For modules, whose x is [..., H]."""
    if (shape := list(ids.shape)) != (wanted := [*x_shape[:-1], top_k]):
        raise ValueError(f"each layer's ids must have shape {wanted}, as x has, not {shape}")
    return ids.reshape(-1, top_k)
