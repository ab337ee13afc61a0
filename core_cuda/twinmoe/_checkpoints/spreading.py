"""Loads MoE layers straight into a stack, into several devices' shares, or both."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints import loading
from twinmoe._checkpoints.chunks import count_bytes
from twinmoe._checkpoints.experts import StoredExperts
from twinmoe._checkpoints.files import Location
from twinmoe._checkpoints.layer import StoredLayer, describe_layer, open_layers
from twinmoe._checkpoints.mixed import StoredMixed
from twinmoe._checkpoints.names import list_layers
from twinmoe._checkpoints.routed import Ranks
from twinmoe._checkpoints.sources import Source, read_stack
from twinmoe._checkpoints.targets import Pile, Target
from twinmoe._checkpoints.tensor_shards import cut_layer, measure_channels
from twinmoe._declare import Call
from twinmoe._progress import ProgressBar
from twinmoe._weights import Array, Block
from twinmoe._weights.cuts import Extent
from twinmoe._weights.trees import map_arrays

Place = tuple[int, int]  # which run of the experts, and which tensor shard of them


def _read_layers(layers: object) -> list[int]:
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list of integers or None, not {type(layers).__name__}")
    if not (indices := [loading.read_integer("each of layers", index) for index in layers]):
        raise ValueError("layers must not be empty")
    return indices


def _refuse_mixed(experts: StoredExperts) -> None:
    if isinstance(experts, StoredMixed):
        odd = experts.projections[experts.owners.index(max(experts.owners))]
        raise ValueError(
            f"{odd[0].codes.label} has another format than most of its layer's experts, which "
            "cannot be sharded over a mesh or stacked"
        )


def _stack_on_host(*sources: Source) -> NDArray[Any]:
    """For small arrays, which JAX would otherwise compile two programs to stack."""
    shape, dtype = sources[0].spec
    read_stack(sources, stack := np.empty((len(sources), *shape), dtype))
    return stack


def _list_traits(layer: StoredLayer) -> dict[str, object]:
    """All that decides a packed layer's shapes, dtypes and static fields."""
    traits = {f"router.{n}": getattr(v, "spec", v) for n, v in vars(layer.router).items()}
    traits["shared_gate"] = layer.shared_gate and layer.shared_gate.spec
    for name, experts in ("experts", layer.experts), ("shared", layer.shared):
        traits[f"{name}.format"] = experts and experts.format
        if experts is None:
            continue
        for field in "group_size", "down_form", "hidden_act", "clamp", "input_scales_unread":
            traits[f"{name}.{field}"] = getattr(experts, field)
        traits[f"whether {name} has input scales"] = experts.input_scales is not None
        projections = experts.projections[0][::-1]
        for projection, stored in zip(("down", "up", "gate"), projections, strict=False):
            for field, source in stored._asdict().items():
                traits[f"{name}.{projection}.{field}"] = source and source.spec
    return traits


def check_alike(forms: Mapping[str, Mapping[str, object]]) -> None:
    """Takes the traits of each entry of a stack, by its name."""
    (first, model), *others = forms.items()
    for name, traits in others:
        for trait, value in model.items():
            if traits.get(trait) != value:
                raise ValueError(
                    f"{name} cannot be stacked on {first}: {trait} is {traits.get(trait)}, not "
                    f"{value}; load them apart"
                )


class Loaded(NamedTuple):
    """The routed experts of each place, and the shared expert of each tensor shard.

    The router and the shared gate are on the first target. `extents` are those of the routed and
    any shared experts, before they were cut.
    """

    experts: dict[Place, Any]
    shared: dict[int, Any]
    router: Any
    shared_gate: Any
    extents: list[Extent]


@dataclass(frozen=True)
class Spread(Generic[Array]):
    """Where the layers go. Any rank may run any layer in one program, so all must have one form.

    Attributes:
        cuts, cuts_label: how many tensor shards all processes have, and its name in errors.
        shard_axis: whether the experts are to become `TensorShards`.
    """

    targets: Mapping[Place, Target[Array]]
    ranks: Ranks
    cuts: int
    cuts_label: str
    stacked: bool
    shard_axis: bool = False

    def _describe(
        self, path: Location, layers: object, quantize: str | None, group_size: int | None
    ) -> Iterator[StoredLayer]:
        indices = None if layers is None else _read_layers(layers)
        group_size = loading.choose_group_size(quantize, group_size)
        reader, config = open_layers(path)
        for index in indices or list_layers(reader.tensors, config):
            layer = describe_layer(reader, config, index, self.ranks)
            _refuse_mixed(layer.experts)
            experts = loading.to_be_quantized(layer.experts, quantize, group_size, path)
            yield replace(layer, experts=experts)

    def _share_out(
        self, layer: StoredLayer, router: bytes
    ) -> Iterator[tuple[Place | int, Target[Array], StoredExperts]]:
        share = len(layer.experts.projections) // len(self.ranks.wanted)
        # Shards that stay in one array cannot be mixed up, so they keep the whole's identity.
        if self.shard_axis:
            identity = loading.stamp(layer, router).identity
        for cut in sorted({cut for _, cut in self.targets}):
            own = cut_layer(layer, cut, self.cuts, self.cuts_label)
            if self.shard_axis:
                experts = replace(own.experts, identity=identity)
            else:
                experts = loading.stamp(own, router)
            holders = {rank: each for (rank, c), each in self.targets.items() if c == cut}
            for rank, target in holders.items():
                first = self.ranks.wanted.index(rank) * share
                yield (rank, cut), target, experts.take(range(first, first + share))
            if own.shared:
                yield cut, next(iter(holders.values())), own.shared

    def load(self, call: Call[Array], path: Location, layers: object, *quantizing: Any) -> Loaded:
        stored = list(self._describe(path, layers, *quantizing))
        check_alike({f"layer {layer.index}": _list_traits(layer) for layer in stored})
        depth, first = len(stored) if self.stacked else None, next(iter(self.targets.values()))
        small = map_arrays(_stack_on_host, *((each.router, each.shared_gate) for each in stored))
        piles = dict[Any, Pile[Array]]()
        total = sum(count_bytes(e.projections) for s in stored for e in (s.experts, s.shared) if e)
        total = total * len({cut for _, cut in self.targets}) // self.cuts
        with ProgressBar("Loading experts", total) as bar:
            for layer, weight in zip(stored, small[0].weight, strict=True):
                for key, target, experts in self._share_out(layer, weight.tobytes()):
                    chunks = loading.pack_chunks(call, target, experts, bar.update)
                    pile = piles.setdefault(key, Pile(target, depth, self.shard_axis))
                    pile.add(chunks, len(experts.projections))
        routed = {place: piles.pop(place).tree for place in self.targets}
        router, gate = map_arrays(
            first.upload, small if depth else map_arrays(itemgetter(0), small)
        )
        extents = [measure_channels(each) for each in (stored[0].experts, stored[0].shared) if each]
        shared = {cut: pile.tree for cut, pile in piles.items()}
        return Loaded(routed, shared, router, gate, extents)


def load_blocks(
    call: Call[Array],
    target: Target[Array],
    path: Location,
    layers: object,
    shard: tuple[int, int] | None,
    tensor_shard: tuple[int, int] | None,
    quantize: str | None,
    group_size: int | None,
) -> Block[Array]:
    """A stack on one device."""
    ranks, (cut, cuts) = loading.read_shards(shard, tensor_shard)
    place = ranks.wanted[0], cut
    spread = Spread({place: target}, ranks, cuts, "tensor_shard's world size", stacked=True)
    experts, shared, router, gate, _ = spread.load(call, path, layers, quantize, group_size)
    return Block(router=router, experts=experts[place], shared=shared.get(cut), shared_gate=gate)
