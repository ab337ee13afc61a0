"""torch's part in replaying a routing, and what a module holds to record or replay one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker
from twinmoe._functional.replay import Replayer, flatten_ids
from twinmoe._weights import Router
from twinmoe.torch._arguments import describe_all
from twinmoe.torch._binding import call


def _make_table(ids: Tensor) -> tuple[Tensor, Tensor]:
    return ids, torch.arange(ids.shape[0], dtype=torch.int32, device=ids.device)


REPLAYER: Replayer[Tensor] = Replayer(call, describe_all, torch.where, _make_table)
OUTSIDE = (
    "backward must run within the same replay_routing as its forward pass, since activation "
    "checkpointing routes again"
)


@dataclass(eq=False)
class Steering:
    """One layer's. `calls` counts those that replayed."""

    replayed: Tensor | None = None
    recorded: list[Tensor] | None = None
    calls: int = 0

    def __deepcopy__(self, memo: object) -> None:
        """Nothing would end the steering of a copy of the model."""

    def choose(
        self,
        rows: Tensor,
        shape: torch.Size,
        router: Router[Tensor],
        token_ids: Tensor | None,
        ids: Tensor | None,
    ) -> Tensor | None:
        """The flat ids for the call to replay, if any. `shape` is that of the module's input."""
        recomputing = ModuleTracker().is_bw
        if self.replayed is not None:
            if ids is not None:
                raise ValueError("ids must be None within replay_routing")
            if recomputing and not self.calls:
                raise RuntimeError(OUTSIDE)
            self.calls += 1
            ids = flatten_ids(self.replayed, shape, router.top_k).to(rows.device)
        if self.recorded is not None and not recomputing:
            with torch.no_grad():
                chosen = REPLAYER.choose(rows, router, token_ids, ids)
            self.recorded.append(chosen.int().view(*shape[:-1], 1, router.top_k))
        return ids
