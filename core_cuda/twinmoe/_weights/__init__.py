"""The weights of a MoE block, generic over the framework's array type.

Each class is a pytree in both frameworks. Tree maps put anything in the leaves (stacked layers,
partition specs), so nothing is checked here: the ops check what they are given.
"""

from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from twinmoe._specs import check_range
from twinmoe._weights.formats import LAYOUT_VERSION

if TYPE_CHECKING:  # the build imports this module without NumPy
    from twinmoe._weights.cuts import Extent

Array = TypeVar("Array")

STATIC = {"static": True}
IDENTITY_WORDS = 6
_MAX_LAYER = 2**16


@dataclass(frozen=True, eq=False)
class Packed(Generic[Array]):
    """One projection of every expert, in the private layout of csrc/formats/layout.h.

    The arrays are those of `packing.Stored`, rearranged.
    """

    codes: Array
    scales: Array | None
    zeros: Array | None
    global_scales: Array | None
    bias: Array | None
    order: Array | None
    group_size: int | None = field(metadata=STATIC)

    def arrays(self) -> tuple[Array | None, ...]:
        return self.codes, self.scales, self.zeros, self.global_scales, self.bias, self.order

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"layout": LAYOUT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("layout") != LAYOUT_VERSION:
            raise ValueError(
                "these weights were pickled by a release with another packed layout; load their "
                "checkpoint again"
            )
        vars(self).update({name: each for name, each in state.items() if name != "layout"})


@dataclass(frozen=True, eq=False, kw_only=True)
class RoutedExperts(Generic[Array]):
    """What `Experts` and `MixedExperts` share."""

    _identity: Array = field(repr=False)  # see identity.py
    format: str = field(metadata=STATIC)
    down_format: str = field(repr=False, metadata=STATIC)  # `format`, unless a checkpoint mixes two
    hidden_size: int = field(metadata=STATIC)
    intermediate_size: int = field(metadata=STATIC)
    hidden_act: str = field(metadata=STATIC)
    clamp: float | None = field(metadata=STATIC)
    weight_inputs: bool = field(metadata=STATIC)

    def placed(self, layer: int | None = None) -> Self:
        """The same experts, which expert parallelism then takes in any order and on any rank.

        Use it when you have moved loaded experts on purpose, and remap the ids to match. Ranks
        must still hold the same layer of the same checkpoint.

        Args:
            layer: replaces that layer and checkpoint by a number that all ranks give their share.
        """
        identity: Any = self._identity
        if layer is None:
            return replace(self, _identity=-abs(identity))
        if isinstance(layer, bool) or not isinstance(layer, int):
            raise TypeError(f"layer must be an int or None, not {type(layer).__name__}")
        check_range("layer", layer, 0, _MAX_LAYER)
        return replace(self, _identity=identity * 0 - (layer + 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts(RoutedExperts[Array]):
    """Packed expert weights, from `load_block` or `quantize_experts`, which explains the fields.

    Every array has the expert on axis 0, so a tree map slices, permutes or shards the experts.
    """

    _gate_up: Packed[Array] = field(repr=False)
    _down: Packed[Array] = field(repr=False)
    # float32 [E, 2], calibrated for NVFP4: what multiplies the inputs of gate and up, and of down,
    # before they are quantized. The first is the same for a whole layer, since a token is
    # quantized once.
    _input_scales: Array | None = field(default=None, repr=False)
    _input_scales_unread: bool = field(default=False, repr=False, metadata=STATIC)

    @property
    def num_experts(self) -> int:
        codes: Any = self._down.codes
        return int(codes.shape[0])

    @property
    def group_size(self) -> int | None:
        return self._gate_up.group_size


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedExperts(RoutedExperts[Array]):
    """A layer whose checkpoint has its experts in several formats. The fields are the commonest's.

    It stands in for `Experts` where tokens come with their ids. A tree map can move, flip or roll
    it, but cannot slice or gather the experts, or take some from another layer.
    """

    _parts: tuple[Experts[Array], ...] = field(repr=False)  # see mixed.py
    _maps: tuple[Array, ...] = field(repr=False)  # each part's `expert_map`
    _seal: Array = field(repr=False)  # int32 [1], a hash of the parts' weights
    _map_seals: Array = field(repr=False)  # int32 [E], the seal that each entry was made for
    _signature: str = field(default="", repr=False, metadata=STATIC)  # see `mixed.sign`
    group_size: int | None = field(metadata=STATIC)

    @property
    def num_experts(self) -> int:
        identity: Any = self._identity
        return int(identity.shape[0])


@dataclass(frozen=True, eq=False, kw_only=True)
class Weight(Generic[Array]):
    """The packed weight and bias of a dense layer, from `load_weight` or `quantize_weight`."""

    _packed: Packed[Array] = field(repr=False)
    format: str = field(metadata=STATIC)
    out_features: int = field(metadata=STATIC)
    in_features: int = field(metadata=STATIC)

    @property
    def group_size(self) -> int | None:
        return self._packed.group_size


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorShards(Generic[Array]):
    """`Experts` or a `Weight`, cut over axes of a JAX mesh for tensor parallelism.

    Each shard is packed by itself, and they are stacked on a new axis 0.

    Attributes:
        cut: the experts' "channels", or a weight's "rows" or "columns".
        mesh_axes: those that the shards were spread over.
    """

    _shards: Any = field(repr=False)
    _extent: "Extent" = field(repr=False, metadata=STATIC)
    count: int = field(metadata=STATIC)
    cut: str = field(metadata=STATIC)
    mesh_axes: tuple[str, ...] = field(metadata=STATIC)


@dataclass(frozen=True, eq=False, kw_only=True)
class Router(Generic[Array]):
    """How tokens choose their experts.

    Attributes:
        weight: [E, H], in bfloat16, float16 or float32.
        top_k: how many experts each token takes.
        scoring: "softmax", "sigmoid" or "sqrt_softplus" of the logits.
        bias: [E], added to the logits.
        selection_bias: [E], added to the scores for choosing but not for weighting.
        num_groups: the experts form this many consecutive groups.
        top_groups: how many of those groups a token may choose from.
        group_scoring: a group is rated by the sum of its two best biased scores, "top2", or by
            its best, "max".
        renormalize: whether a token's weights are divided by their sum.
        scaling_factor: multiplies the weights.
        expert_scales: [E], each of which multiplies its expert's weight last.
        table: [vocabulary, top_k], for hash routing: the experts of each token id. The scores then
            only weight them.
    """

    weight: Array = field(repr=False)
    top_k: int = field(metadata=STATIC)
    scoring: str = field(default="softmax", metadata=STATIC)
    bias: Array | None = field(default=None, repr=False)
    selection_bias: Array | None = field(default=None, repr=False)
    num_groups: int = field(default=1, metadata=STATIC)
    top_groups: int = field(default=1, metadata=STATIC)
    group_scoring: str = field(default="top2", metadata=STATIC)
    renormalize: bool = field(default=True, metadata=STATIC)
    scaling_factor: float = field(default=1.0, metadata=STATIC)
    expert_scales: Array | None = field(default=None, repr=False)
    table: Array | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Block(Generic[Array]):
    """A whole MoE block.

    Attributes:
        shared: one expert that every token passes through.
        shared_gate: [1, H]; the shared expert's output is weighted by sigmoid(x @ shared_gate.T).
    """

    router: Router[Array]
    experts: Experts[Array]
    shared: Experts[Array] | None = None
    shared_gate: Array | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Lora(Generic[Array]):
    """Low-rank adapters on routed experts: a projection's weight W counts as W + scale * B @ A.

    Any projection may have none, and each may have its own rank r, up to 256. All arrays share one
    dtype: bfloat16, float16 or float32.

    Attributes:
        gate_a, up_a: [E, r, H].
        gate_b, up_b: [E, I, r].
        down_a: [E, r, I].
        down_b: [E, H, r].
        scale: peft's `lora_alpha / r`.
    """

    gate_a: Array | None = field(default=None, repr=False)
    gate_b: Array | None = field(default=None, repr=False)
    up_a: Array | None = field(default=None, repr=False)
    up_b: Array | None = field(default=None, repr=False)
    down_a: Array | None = field(default=None, repr=False)
    down_b: Array | None = field(default=None, repr=False)
    scale: float = field(default=1.0, metadata=STATIC)

    def arrays(self) -> tuple[Array | None, ...]:
        return self.gate_a, self.gate_b, self.up_a, self.up_b, self.down_a, self.down_b


PACKED_ARRAYS = "codes", "scales", "zeros", "global_scales", "bias", "order"
PYTREES: tuple[type, ...] = (
    Packed,
    Experts,
    MixedExperts,
    Weight,
    TensorShards,
    Router,
    Block,
    Lora,
)


def tree_fields(pytree: type) -> tuple[list[str], list[str]]:
    """The names of a pytree class's children, and of its static fields."""
    static = [f.name for f in fields(pytree) if f.metadata.get("static")]
    return [f.name for f in fields(pytree) if f.name not in static], static
