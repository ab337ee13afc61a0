"""The packed modules of a transformers model, each called as the one that it replaces was."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from twinmoe import _expert_parallel as _parallel
from twinmoe._functional import layer as _layer
from twinmoe._weights import Block, Experts, Lora
from twinmoe.torch._adapters import ShowsStacks, Stacks, StandIn, gather_lora
from twinmoe.torch._binding import call
from twinmoe.torch._group import Group, eager_if
from twinmoe.torch._modules import Linear, MoeBlock, OnRanks, _PackedModule, _rows

# It sends only what each rank needs, and so takes prompts of any length.
_MODE = "high_throughput"


class ModelLayer(OnRanks):
    """What `from_pretrained` sets on each, beside its group.

    Attributes:
        stored_name: the module under which its tensors lay in the checkpoint.
        stacks: the routed experts of the module that it replaces.
    """

    stored_name: str
    stacks: Stacks | None = None


class _AsLinear(nn.Linear):
    def __init__(self) -> None:
        nn.Module.__init__(self)


class ModelLinear(ModelLayer, Linear, _AsLinear):
    """It is an `nn.Linear` so that peft takes it."""

    def _stand_in(self, *shape: int) -> Any:
        return StandIn.make(shape, torch.bfloat16, self._tree()._packed.codes.device)

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self._stand_in(self.out_features, self.in_features)

    @property
    def bias(self) -> Any:  # type: ignore[override]
        return None if self._tree()._packed.bias is None else self._stand_in(self.out_features)


class ModelBlock(ModelLayer, MoeBlock):
    """Its submodule `experts` is only for peft to find. `inputs`, if a list, collects them."""

    inputs: list[Tensor] | None = None
    jitter_noise = 0.0  # as in Mixtral's block

    def __init__(self, block: Block[Tensor]) -> None:
        super().__init__(block)
        self.mode = _MODE

    def replace_stacks(self, stacks: Stacks, device: torch.device) -> None:
        self.stacks, self.experts = stacks, ShowsStacks()
        self.experts.show(stacks, device)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.training and self.jitter_noise > 0:
            x = x * torch.empty_like(x).uniform_(1 - self.jitter_noise, 1 + self.jitter_noise)
        if self.inputs is not None:
            self.inputs.append(x)
        if self.stacks and not isinstance(wrapper := self._modules["experts"], ShowsStacks):
            if kwargs.get("lora") is not None or self.lora is not None:
                raise ValueError("a block with peft's adapters on its experts takes no other lora")
            kwargs["lora"] = gather_lora(
                wrapper, self.stacks, self.list_held(self.stacks.num_experts)
            )
        return super().forward(x, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *others)
        for key in self._expected_keys(
            state_dict, prefix
        ):  # which `experts` would take for its own
            state_dict.pop(key, None)


class ScoringBlock(ModelBlock):
    """For the decoder layers that expect the router's scores too, and drop them."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(x, *args, **kwargs), None


class HashingBlock(ModelBlock):
    """For the decoder layers that pass the tokens' ids, by which some route."""

    def forward(self, x: Tensor, *args: Any, input_ids: Any = None, **kwargs: Any) -> Any:
        return super().forward(x, *args, **{"token_ids": input_ids} | kwargs)


class PackedExperts(ModelLayer, ShowsStacks, _PackedModule):
    """`moe` behind transformers' experts interface, for a model that keeps its own router."""

    activations: str | None = None

    def __init__(self, experts: Experts[Tensor]) -> None:
        no_router: Any = None  # as a block, they have a block's state, with its checks of a shard
        super().__init__(Block(router=no_router, experts=experts))

    @property
    def experts(self) -> Experts[Tensor]:
        experts: Experts[Tensor] = self._tree().experts
        return experts

    def replace_stacks(self, stacks: Stacks, device: torch.device) -> None:
        self.stacks = stacks
        self.show(stacks, device)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        lora: Lora[Tensor] | None = None,
    ) -> Tensor:
        arguments = _rows(hidden_states), self.experts, top_k_index, top_k_weights
        if self.group is None:
            return _layer.moe(call, *arguments, self.activations, self.batch_invariant, lora=lora)
        options = _parallel.Options(_MODE, self.activations, self.batch_invariant, None)
        run = eager_if(True, _parallel.moe)
        return run(call, Group(self.find_group(), hidden_states), *arguments, None, options, lora)

    def extra_repr(self) -> str:
        return str(self.experts)


def _run_adapted(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    experts = wrapper.get_base_layer()
    held = experts.list_held(experts.stacks.num_experts)
    return experts(*args, **kwargs, lora=gather_lora(wrapper, experts.stacks, held))


def take_over_wrapper(name: str, parent: nn.Module, _: object) -> None:
    """A hook before the module that calls `PackedExperts`, and so calls peft's wrapper of them."""
    wrapper = parent._modules[name]
    if hasattr(wrapper, "parameter_name") and "forward" not in vars(wrapper):
        vars(wrapper)["forward"] = MethodType(_run_adapted, wrapper)
