"""Lets peft adapt packed layers, with the names and the tensors that it gives plain ones.

peft finds a layer by its weights, which packed layers lack, so they show it stand-ins. It adds a
dense layer's adapter to that layer's output. For experts it would add B @ A to their weights, so
what it wraps around them is never run, and only gives its factors to `lora=`.
"""

import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from twinmoe._checkpoints.stacks import Stacking
from twinmoe._weights import Lora

_HARMLESS = "__get__", "__set__", "dim", "element_size", "is_floating_point", "numel", "size"
_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}
_ADAPTER_FUNCTIONS = (
    "get_peft_model_state_dict",
    "hotswap_adapter_from_state_dict",
    "load_adapter",
    "set_peft_model_state_dict",
)


class StandIn(nn.Parameter):
    """Has a weight's dtype and device, and its shape as DeepSpeed gives that of an absent one."""

    @staticmethod
    def make(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "StandIn":
        stand_in = StandIn(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
        vars(stand_in).update(ds_shape=torch.Size(shape), ds_numel=torch.Size(shape).numel())
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "to" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        if func.__name__ not in _HARMLESS:
            raise ValueError(
                "a packed layer has no plain weight to read, or to merge an adapter into; merge it "
                "into transformers' own model, and quantize that"
            )
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({list(vars(self)['ds_shape'])})"


def _peft_is_asking() -> bool:
    """Whether it lists a module's parameters, by `named_parameters` or `parameters`."""
    frame, functions = inspect.currentframe(), set()
    while frame and frame.f_globals.get("__name__") in (__name__, nn.Module.__module__):
        functions.add(frame.f_code.co_name)
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "") if frame else ""
    return caller.startswith("peft.") and "named_parameters" in functions


def only_adapters_are_wanted() -> bool:
    """Whether a `state_dict` is being taken by a function that picks the adapters out of it."""
    return any(
        frame.f_code.co_name in _ADAPTER_FUNCTIONS
        and "peft" in frame.f_globals.get("__name__", "").split(".")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


class _ShownToPeft(dict[str, Any]):
    """A module's `_parameters`. Optimizers, DDP and FSDP must find none, and so it is empty."""

    shapes: Mapping[str, Sequence[int]]
    like: Tensor

    def make(self, name: str) -> StandIn:
        return StandIn.make(self.shapes[name], self.like.dtype, self.like.device)

    def items(self) -> Any:
        return [(name, self.make(name)) for name in self.shapes] if _peft_is_asking() else []


class Stacks(NamedTuple):
    """The routed experts of the module that a packed one replaces.

    Attributes:
        is_transposed: what that module says of its stacks, which Llama-4's does not say truly.
    """

    shapes: Mapping[str, Sequence[int]]
    dtype: torch.dtype
    stacking: Stacking
    is_transposed: bool

    @property
    def num_experts(self) -> int:
        return self.shapes["down_proj"][0]


class ShowsStacks(nn.Module):
    """A module that lies where the plain model has its experts."""

    def show(self, stacks: Stacks, device: torch.device) -> None:
        self.is_transposed = stacks.is_transposed
        self._parameters = self._shown = _ShownToPeft()
        self._shown.shapes = stacks.shapes
        self._shown.like = torch.empty(0, dtype=stacks.dtype, device=device)

    def __getattr__(self, name: str) -> Any:
        if name in _PROJECTIONS and "_shown" in vars(self) and name in self._shown.shapes:
            return self._shown.make(name)
        return super().__getattr__(name)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if "_shown" in vars(self):
            self._shown.like = fn(self._shown.like)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


def _list_factors(wrapper: Any, stacks: Stacks) -> Iterator[tuple[Tensor, Tensor]]:
    """A [E, r, inputs] and the scaled B [E, outputs, r] of each active adapter."""
    if wrapper._forward_pre_hooks:  # by which peft would pass them
        raise ValueError("adapter_names is not supported by adapters on experts")
    for name in () if wrapper.disable_adapters else wrapper.active_adapters:
        if name in wrapper.lora_A:
            a = wrapper.lora_A[name].weight.unflatten(0, (stacks.num_experts, -1))
            b = wrapper.lora_B[name].weight.unflatten(1, (-1, stacks.num_experts)).permute(2, 0, 1)
            b = b * wrapper.scaling[name]
            yield (a, b) if stacks.is_transposed == stacks.stacking.transposed else (b.mT, a.mT)


def gather_lora(wrapper: Any, stacks: Stacks, held: list[int] | None) -> Lora[Tensor] | None:
    """From peft's nest of wrappers, one to a stack. `held` are a rank's own experts."""
    arrays: dict[str, Any] = {}
    while not isinstance(wrapper, ShowsStacks):
        if factors := list(_list_factors(wrapper, stacks)):
            a, b = torch.cat([a for a, _ in factors], 1), torch.cat([b for _, b in factors], 2)
            a, b = (a, b) if held is None else (a[held], b[held])
            roles = _PROJECTIONS[wrapper.parameter_name]
            for part, role in enumerate(roles):
                alternate = stacks.stacking.interleaved
                own = b[:, part :: len(roles)] if alternate else b.chunk(len(roles), 1)[part]
                arrays[f"{role}_a"], arrays[f"{role}_b"] = a, own
        wrapper = wrapper.base_layer
    return Lora(**arrays) if arrays else None
