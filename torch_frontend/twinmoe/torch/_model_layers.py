"""The packed modules of a transformers model, each called as the one that it replaces was."""

from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from twinmoe import _expert_parallel as _parallel
from twinmoe._functional import layer as _layer
from twinmoe._weights import Block, Experts, Lora, Router
from twinmoe.torch._adapters import Stacks, add_adapters, gather_lora, gather_shared_lora
from twinmoe.torch._binding import call
from twinmoe.torch._group import Group, eager_if
from twinmoe.torch._modules import Linear, MoeBlock, OnRanks, _rows
from twinmoe.torch._packed_module import _PackedModule
from twinmoe.torch._stand_ins import AsLinear, Shown, mirror

# It sends only what each rank needs, and so takes prompts of any length.
_MODE = "high_throughput"

# What transformers calls the submodules of a block.
_PARTS = {
    "experts": "experts",
    "gate": "router",
    "router": "router",
    "shared_expert": "shared",
    "shared_experts": "shared",
    "shared_expert_gate": "shared_gate",
}


class ModelLayer(OnRanks):
    """What `from_pretrained` sets on each, beside its group.

    Attributes:
        stored_name: the module under which its tensors lay in the checkpoint.
        stacks: the routed experts of the module that it replaces.
    """

    stored_name: str
    stacks: Stacks | None = None


class ModelLinear(ModelLayer, Shown, Linear, AsLinear):
    """peft runs its own wrapper around it, which adds an adapter to its output."""


class ModelBlock(ModelLayer, MoeBlock):
    """Its submodules are only for peft to find. `inputs`, if a list, collects them."""

    inputs: list[Tensor] | None = None
    jitter_noise = 0.0  # as in Mixtral's block

    def __init__(self, block: Block[Tensor]) -> None:
        super().__init__(block)
        self.mode = _MODE
        self._parts: dict[str, str] = {}  # the submodules' names, by the field of `Block`

    def show(self, name: str, plain: nn.Module, device: torch.device) -> None:
        self.jitter_noise = getattr(plain, "jitter_noise", 0.0)
        for key, child in plain.named_children():
            if key in _PARTS:
                self._parts[_PARTS[key]] = key
                self.add_module(key, mirror(f"{name}.{key}", child, device))

    def _find_wrapper(self, part: str) -> Any:
        module = self._modules[self._parts[part]] if part in self._parts else None
        return None if isinstance(module, Shown) else module

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.training and self.jitter_noise > 0:
            x = x * torch.empty_like(x).uniform_(1 - self.jitter_noise, 1 + self.jitter_noise)
        if self.inputs is not None:
            self.inputs.append(x)
        if self.stacks and (wrapper := self._find_wrapper("experts")) is not None:
            if kwargs.get("lora") is not None or self.lora is not None:
                raise ValueError("a block with peft's adapters on its experts takes no other lora")
            kwargs["lora"] = gather_lora(
                wrapper, self.stacks, self.list_held(self.stacks.num_experts)
            )
        return super().forward(x, *args, **kwargs)

    def _adapted(self) -> Any:
        block = self._tree()
        if (wrapper := self._find_wrapper("router")) is not None:
            weight = add_adapters(block.router.weight, wrapper)
            block = replace(block, router=replace(block.router, weight=weight))
        if (wrapper := self._find_wrapper("shared_gate")) is not None:
            block = replace(block, shared_gate=add_adapters(block.shared_gate, wrapper))
        return block

    def _run(
        self,
        x: Tensor,
        block: Block[Tensor],
        activations: str | None,
        batch_invariant: bool,
        token_ids: Tensor | None,
        padding: Tensor | None,
        lora: Lora[Tensor] | None,
    ) -> Tensor:
        """No op takes adapters for a shared expert, so one that has them runs as a routed one."""
        options = activations, batch_invariant, token_ids, padding, lora
        shared, holder = block.shared, self._find_wrapper("shared")
        if shared is None or holder is None or (own := gather_shared_lora(holder)) is None:
            return super()._run(x, block, *options)
        y = super()._run(x, replace(block, shared=None, shared_gate=None), *options)
        ids, weights = x.new_zeros(len(x), 1, dtype=torch.int32), x.new_ones(len(x), 1)
        if block.shared_gate is not None:
            gate = Router(weight=block.shared_gate, top_k=1, scoring="sigmoid", renormalize=False)
            weights = _layer.route(call, x, gate)[1]
        if padding is not None:
            ids = ids.masked_fill(padding[:, None], -1)
        activations = None if shared.format == "unquantized" else activations
        return _layer.moe(call, x, shared, ids, weights, activations, batch_invariant, y, lora=own)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Settles the keys that torch would leave to the stand-ins, until after the writing."""
        own = self._expected_keys(state_dict, prefix)
        parts = tuple(f"{prefix}{name}." for name in self._parts.values())
        for key in sorted(state_dict.keys() - own):
            if key.startswith(parts) and ".lora_" not in key:
                others[3].append(key)  # as unexpected
                del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *others)
        for key in own:
            state_dict.pop(key, None)


class ScoringBlock(ModelBlock):
    """For the decoder layers that expect the router's scores too, and drop them."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().forward(x, *args, **kwargs), None


class HashingBlock(ModelBlock):
    """For the decoder layers that pass the tokens' ids, by which some route."""

    def forward(self, x: Tensor, *args: Any, input_ids: Any = None, **kwargs: Any) -> Any:
        return super().forward(x, *args, **{"token_ids": input_ids} | kwargs)


class PackedExperts(ModelLayer, Shown, _PackedModule):
    """`moe` behind transformers' experts interface, for a model that keeps its own router."""

    activations: str | None = None

    def __init__(self, experts: Experts[Tensor]) -> None:
        no_router: Any = None  # as a block, they have a block's state, with its checks of a shard
        super().__init__(Block(router=no_router, experts=experts))

    @property
    def experts(self) -> Experts[Tensor]:
        experts: Experts[Tensor] = self._tree().experts
        return experts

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
