"""The weights of a MoE block, generic over the framework's array type.

Each class is a pytree in both frameworks. Tree maps put anything in the leaves (stacked layers,
partition specs), so nothing is checked here: the ops check what they are given.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Generic, TypeVar

Array = TypeVar("Array")

_STATIC = {"static": True}


@dataclass(frozen=True, eq=False)
class Packed(Generic[Array]):
    """One projection of every expert, in the private layout of csrc/formats/layout.h."""

    codes: Array
    scales: Array | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts(Generic[Array]):
    """Packed expert weights, from `load_block` or `quantize_experts`.

    Every array has the expert on axis 0, so a tree map slices, permutes or shards the experts.
    """

    _gate_up: Packed[Array] = field(repr=False)
    _down: Packed[Array] = field(repr=False)
    format: str = field(metadata=_STATIC)
    group_size: int | None = field(metadata=_STATIC)
    hidden_size: int = field(metadata=_STATIC)
    intermediate_size: int = field(metadata=_STATIC)

    @property
    def num_experts(self) -> int:
        codes: Any = self._down.codes
        return int(codes.shape[0])


@dataclass(frozen=True, eq=False, kw_only=True)
class Router(Generic[Array]):
    """How tokens choose their experts.

    Attributes:
        weight: [E, H], in bfloat16, float16 or float32.
        top_k: how many experts each token takes.
        scoring: "softmax" or "sigmoid" of the logits.
        selection_bias: [E], added to the scores for choosing but not for weighting.
        num_groups: the experts form this many consecutive groups, each rated by the sum of its
            two best biased scores.
        top_groups: how many of those groups a token may choose from.
        renormalize: whether a token's weights are divided by their sum.
        scaling_factor: multiplies the weights last.
    """

    weight: Array = field(repr=False)
    top_k: int = field(metadata=_STATIC)
    scoring: str = field(default="softmax", metadata=_STATIC)
    selection_bias: Array | None = field(default=None, repr=False)
    num_groups: int = field(default=1, metadata=_STATIC)
    top_groups: int = field(default=1, metadata=_STATIC)
    renormalize: bool = field(default=True, metadata=_STATIC)
    scaling_factor: float = field(default=1.0, metadata=_STATIC)


@dataclass(frozen=True, eq=False, kw_only=True)
class Block(Generic[Array]):
    """A whole MoE block. `shared` is one expert that every token passes through, or None."""

    router: Router[Array]
    experts: Experts[Array]
    shared: Experts[Array] | None = None


PYTREES: tuple[type, ...] = (Packed, Experts, Router, Block)


def tree_fields(pytree: type) -> tuple[list[str], list[str]]:
    """The names of a pytree class's children, and of its static fields."""
    static = [f.name for f in fields(pytree) if f.metadata.get("static")]
    return [f.name for f in fields(pytree) if f.name not in static], static
