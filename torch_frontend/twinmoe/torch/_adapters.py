"""Applies the adapters that peft has wrapped around a MoE block's stand-ins.

Those wrappers are never run. The experts' give their factors to `lora=`, and the router's and the
shared gate's are added to copies of these small weights.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from twinmoe._checkpoints.stacks import Stacking
from twinmoe._weights import Lora
from twinmoe.torch._stand_ins import WHY_FROZEN, Shown

_PROJECTIONS = {
    "gate_up_proj": ("gate", "up"),
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
}
Factors = tuple[Tensor, Tensor]  # A [E, r, inputs] and the scaled B [E, outputs, r]


class Stacks(NamedTuple):
    """The routed experts of the module that a packed one replaces.

    Attributes:
        is_transposed: what that module says of its stacks, which Llama-4's does not say truly.
    """

    num_experts: int
    stacking: Stacking
    is_transposed: bool


def _list_factors(wrapper: Any, count: int) -> Iterator[Factors]:
    """Of each active adapter, for `count` experts."""
    if wrapper._forward_pre_hooks:  # by which peft would pass them
        raise ValueError("adapter_names is not supported by adapters in a MoE block")
    if type(wrapper).__module__ != "peft.tuners.lora.layer":
        raise ValueError(f"a MoE block cannot run {type(wrapper).__module__}, {WHY_FROZEN}")
    for name in () if wrapper.disable_adapters else wrapper.active_adapters:
        if name not in wrapper.lora_A:
            continue
        dropout = wrapper.lora_dropout[name]
        drops = isinstance(dropout, nn.Dropout) and dropout.training
        if drops or wrapper.lora_bias[name] or name in wrapper.lora_variant:
            raise ValueError("adapters in a MoE block take no lora_dropout, lora_bias or variant")
        a = wrapper.lora_A[name].weight.unflatten(0, (count, -1))
        b = wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
        yield a, b * wrapper.scaling[name]


def _unwrap(wrapper: Any, count: int = 1) -> Iterator[tuple[str, Factors]]:
    """By parameter, from peft's nest of wrappers. Several adapters make one of a higher rank."""
    while not isinstance(wrapper, Shown):
        if (name := getattr(wrapper, "parameter_name", "weight")).endswith("bias"):
            raise ValueError(f"peft cannot adapt {name}, {WHY_FROZEN}")
        if factors := list(_list_factors(wrapper, count)):
            a, b = torch.cat([a for a, _ in factors], 1), torch.cat([b for _, b in factors], 2)
            yield name, (a, b)
        wrapper = wrapper.base_layer


def _make_lora(factors: Mapping[str, Factors], interleaved: bool) -> Lora[Tensor] | None:
    arrays: dict[str, Any] = {}
    for name, (a, b) in factors.items():
        roles = _PROJECTIONS[name]
        for part, role in enumerate(roles):
            own = b[:, part :: len(roles)] if interleaved else b.chunk(len(roles), 1)[part]
            arrays[f"{role}_a"], arrays[f"{role}_b"] = a, own
    return Lora(**arrays) if arrays else None


def gather_lora(wrapper: Any, stacks: Stacks, held: list[int] | None) -> Lora[Tensor] | None:
    """That of the routed experts. `held` are a rank's own."""
    factors = {}
    for name, (a, b) in _unwrap(wrapper, stacks.num_experts):
        a, b = (a, b) if stacks.is_transposed == stacks.stacking.transposed else (b.mT, a.mT)
        factors[name] = (a, b) if held is None else (a[held], b[held])
    return _make_lora(factors, stacks.stacking.interleaved)


def gather_shared_lora(shared: nn.Module) -> Lora[Tensor] | None:
    factors = {name: own for name, each in shared._modules.items() for _, own in _unwrap(each)}
    return _make_lora(factors, interleaved=False)


def add_adapters(weight: Tensor, wrapper: Any) -> Tensor:
    """In float32, where a small change is not rounded away."""
    for _, (a, b) in _unwrap(wrapper):
        # Neither autocast nor TF32 narrows float64, so a trainer routes as its sampler does.
        weight = weight.float() + (b[0].double() @ a[0].double()).float()
    return weight
