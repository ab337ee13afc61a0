"""What both frameworks do alike to all the packed modules of a model."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic

from twinmoe._functional.layer import ACTIVATIONS
from twinmoe._ops.layer import LINEAR_RECIPES
from twinmoe._specs import Spec, check_choice, check_type
from twinmoe._weights import Array, Router

_CHOICES = {"activations": ACTIVATIONS, "dense_activations": LINEAR_RECIPES}


def set_options(modules: Iterable[Any], options: Mapping[str, Any]) -> None:
    """A module takes the options that it has attributes for."""
    if not (modules := list(modules)):
        raise ValueError("model has none of twinmoe's modules")
    for name, value in options.items():
        check_choice("an option of set_options", name, (*_CHOICES, "batch_invariant"))
        if name in _CHOICES:
            check_choice(name, value, _CHOICES[name])
        else:
            check_type(name, value, bool)
        if value is not None and not any(hasattr(module, name) for module in modules):
            raise ValueError(f"none of the model's packed modules takes {name}")
    for module in modules:
        for name in filter(lambda name: hasattr(module, name), options):
            setattr(module, name, options[name])


def order_layers(blocks: Mapping[str, Any]) -> dict[str, Any]:
    """By name, with "layers.2" before "layers.10", which is the same in both frameworks."""
    if not blocks:
        raise ValueError("model has no MoeBlock")
    if len(top_ks := {block.block.router.top_k for block in blocks.values()}) > 1:
        raise ValueError(f"the model's MoE layers must have one top_k, not {sorted(top_ks)}")

    def key(name: str) -> list[Any]:
        return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]

    return {name: blocks[name] for name in sorted(blocks, key=key)}


def check_ran(name: str, calls: int, context: str) -> None:
    if not calls:
        raise RuntimeError(
            f"{name or 'the model'} did not run within {context}, or only as a copy or in a graph "
            "that was made before"
        )


class Routing(Generic[Array]):
    """What `record_routing` gives."""

    def __init__(self) -> None:
        self._ids: Array | None = None

    @property
    def ids(self) -> Array:
        """int32 [..., tokens, layers, k]. A later call's tokens follow an earlier one's."""
        if self._ids is None:
            raise RuntimeError("ids are known only once record_routing has ended without an error")
        return self._ids

    def _finish(self, concatenate: Any, calls: Mapping[str, Sequence[Any]]) -> None:
        """Takes for each module the ids of each call, as [..., tokens, its layers, k]."""
        layers = []
        for name, own in calls.items():
            check_ran(name, len(own), "record_routing")
            if len(batches := {tuple(ids.shape[:-3]) for ids in own}) > 1:
                raise ValueError(f"recorded calls must share one batch size, not {sorted(batches)}")
            layers.append(concatenate(list(own), -3) if len(own) > 1 else own[0])
        if len(shapes := {tuple(ids.shape[:-2]) for ids in layers}) > 1:
            raise ValueError(f"the recorded layers saw different tokens: {sorted(shapes)}")
        self._ids = concatenate(layers, -2)


def check_replayed(spec: Spec, largest: int, routers: Sequence[Router[Any]]) -> None:
    """`largest` is the largest of the ids. A router may be a stack of layers."""
    if not spec.dtype.startswith(("int", "uint")):
        raise TypeError(f"ids must hold integers, not {spec.dtype}")
    layers, top_k = sum(math.prod(each.weight.shape[:-2]) for each in routers), routers[0].top_k
    if spec.shape[-2:] != (layers, top_k):
        raise ValueError(f"ids must have shape [..., {layers}, {top_k}], not {list(spec.shape)}")
    if largest >= (count := max(each.weight.shape[-2] for each in routers)):
        raise ValueError(f"ids must be below the {count} experts, but one is {largest}")
