"""peft finds a layer by its weights, which packed layers lack, so they show it stand-ins.

They have the plain transformers model's names and shapes, and so its adapters do too.
"""

import inspect
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

WHY_FROZEN = (
    "as packed layers are frozen, and take only LoRA on their weights; merge a trained adapter "
    "into the plain weights before quantizing"
)
_NO_WEIGHT = (
    "a packed layer has no plain weight to read, or to merge an adapter into; merge it into "
    "transformers' own model, and quantize that"
)

_HARMLESS = "__get__", "__set__", "dim", "element_size", "is_floating_point"
_UNFREEZING = Tensor.requires_grad_, Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_ADAPTER_FUNCTIONS = (
    "get_peft_model_state_dict",
    "hotswap_adapter_from_state_dict",
    "load_adapter",
    "set_peft_model_state_dict",
)
_MERGING_FUNCTIONS = "_unload_and_optionally_merge", "merge_adapter"


class StandIn(nn.Parameter):
    """Has a weight's dtype, device and shape, also as DeepSpeed gives that of an absent one."""

    @staticmethod
    def make(label: str, shape: Sequence[int], like: Tensor) -> "StandIn":
        stand_in = StandIn(like, requires_grad=False)
        vars(stand_in).update(label=label, ds_shape=torch.Size(shape))
        return stand_in

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return vars(self)["ds_shape"]

    def numel(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _UNFREEZING and all(args[1:]):
            raise ValueError(f"peft cannot train {args[0].label}, {WHY_FROZEN}")
        if func.__name__ in ("to", "requires_grad_") or func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        if func.__name__ not in _HARMLESS:
            raise ValueError(_NO_WEIGHT)
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn({list(self.shape)})"


def _peft_is_asking() -> bool:
    """Whether it lists a module's parameters, by `named_parameters` or `parameters`."""
    frame, functions = inspect.currentframe(), set()
    while frame and frame.f_globals.get("__name__") in (__name__, nn.Module.__module__):
        functions.add(frame.f_code.co_name)
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "") if frame else ""
    return caller.startswith("peft.") and "named_parameters" in functions


def _find_peft_call(functions: Collection[str]) -> FrameType | None:
    """That of one of these functions, within which we run."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name in functions
        and "peft" in frame.f_globals.get("__name__", "").split(".")
    ):
        frame = frame.f_back
    return frame


def only_adapters_are_wanted() -> bool:
    """Whether a `state_dict` is being taken by a function that picks the adapters out of it."""
    return _find_peft_call(_ADAPTER_FUNCTIONS) is not None


def refuse_merging(modules: Iterable[tuple[str, Any]]) -> None:
    """For when peft lists a model's modules, which a merge does before it changes any.

    It would otherwise merge and drop the adapters of all plain layers before the first packed one.
    """
    if torch.compiler.is_compiling() or not (frame := _find_peft_call(_MERGING_FUNCTIONS)):
        return
    for name, module in modules if frame.f_locals.get("merge", True) else ():
        if isinstance(module._modules.get("base_layer"), Shown):
            merged = frame.f_locals.get("adapter_names") or module.active_adapters
            if {*merged} & {*module._all_available_adapter_names()}:
                raise ValueError(f"{name} cannot be merged: {_NO_WEIGHT}")


class _ShownToPeft(dict[str, Any]):
    """A module's `_parameters`. Optimizers, DDP and FSDP must find none, and so it is empty."""

    module: str
    shapes: Mapping[str, Sequence[int]]
    like: Tensor

    def make(self, name: str) -> StandIn:
        return StandIn.make(f"{self.module}.{name}", self.shapes[name], self.like)

    def items(self) -> Any:
        return [(name, self.make(name)) for name in self.shapes] if _peft_is_asking() else []


class Shown(nn.Module):
    """Lies where the plain model has a module, and shows peft that one's own parameters."""

    _is_hf_initialized = True

    def show(self, name: str, plain: nn.Module, device: torch.device) -> None:
        own = dict(plain.named_parameters(recurse=False))
        self._parameters = self._shown = _ShownToPeft()
        self._shown.module = name
        self._shown.shapes = {key: each.shape for key, each in own.items()}
        self._shown.like = next(iter(own.values())).new_empty(0, device=device)
        vars(self).update(dict.fromkeys(plain._parameters.keys() - own))  # as a bias of None
        for fact in vars(plain).keys() & {"in_features", "out_features", "is_transposed"}:
            setattr(self, fact, getattr(plain, fact))

    def __getattr__(self, name: str) -> Any:
        if "_shown" in vars(self) and name in self._shown.shapes:
            return self._shown.make(name)
        return super().__getattr__(name)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        if "_shown" in vars(self):
            self._shown.like = fn(self._shown.like)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


class AsLinear(nn.Linear):
    """peft's `target_modules` take only an `nn.Linear`."""

    def __init__(self) -> None:
        nn.Module.__init__(self)


class ShownLinear(Shown, AsLinear):
    pass


def mirror(name: str, plain: nn.Module, device: torch.device) -> nn.Module:
    """Stand-ins for a module of weights, or for those that it holds."""
    if not plain._parameters:
        holder = nn.Module()
        for key, child in plain.named_children():
            if any(True for _ in child.parameters()):
                holder.add_module(key, mirror(f"{name}.{key}", child, device))
        return holder
    shown = ShownLinear() if isinstance(plain, nn.Linear) else Shown()
    shown.show(name, plain, device)
    return shown
