"""The packed modules of a transformers model, each called as the one that it replaces was."""

from typing import Any

from torch import Tensor
from twinmoe import _expert_parallel as _parallel
from twinmoe._checkpoints.stacks import Stacking
from twinmoe._functional import layer as _layer
from twinmoe._weights import Block, Experts
from twinmoe.torch._binding import call
from twinmoe.torch._group import Group, eager_if
from twinmoe.torch._modules import Linear, MoeBlock, OnRanks, _PackedModule, _rows

# It sends only what each rank needs, and so takes prompts of any length.
_MODE = "high_throughput"


class ModelLayer(OnRanks):
    """What `from_pretrained` sets on each, beside its group.

    Attributes:
        stored_name: the module under which its tensors lay in the checkpoint.
        stacking: the layout of the routed experts in the module that it replaces.
        layer_experts: how many that has.
    """

    stored_name: str
    stacking = Stacking()
    layer_experts = 0


class ModelLinear(ModelLayer, Linear):
    pass


class ModelBlock(ModelLayer, MoeBlock):
    def __init__(self, block: Block[Tensor]) -> None:
        super().__init__(block)
        self.mode = _MODE


class ScoringBlock(ModelBlock):
    """For the decoder layers that expect the router's scores too, and drop them."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(x, *args, **kwargs), None


class HashingBlock(ModelBlock):
    """For the decoder layers that pass the tokens' ids, by which some route."""

    def forward(self, x: Tensor, *args: Any, input_ids: Any = None, **kwargs: Any) -> Tensor:
        return super().forward(x, *args, **{"token_ids": input_ids} | kwargs)


class PackedExperts(ModelLayer, _PackedModule):
    """`moe` behind transformers' experts interface, for a model that keeps its own router."""

    activations: str | None = None

    def __init__(self, experts: Experts[Tensor]) -> None:
        no_router: Any = None  # as a block, they have a block's state, with its checks of a shard
        super().__init__(Block(router=no_router, experts=experts))

    @property
    def experts(self) -> Experts[Tensor]:
        experts: Experts[Tensor] = self._tree().experts
        return experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arguments = _rows(hidden_states), self.experts, top_k_index, top_k_weights
        if self.group is None:
            return _layer.moe(call, *arguments, self.activations, self.batch_invariant)
        options = _parallel.Options(_MODE, self.activations, self.batch_invariant, None)
        run = eager_if(True, _parallel.moe)
        return run(call, Group(self.find_group(), hidden_states), *arguments, None, options)

    def extra_repr(self) -> str:
        return str(self.experts)
