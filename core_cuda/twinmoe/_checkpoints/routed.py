"""Describes a layer's routed experts, however its model chooses among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from twinmoe._checkpoints.dialects import Reader
from twinmoe._checkpoints.experts import StoredExperts, settle
from twinmoe._checkpoints.fingerprints import FindExpert
from twinmoe._checkpoints.input_scales import read_input_scales
from twinmoe._checkpoints.matrix import Matrix, Shape
from twinmoe._checkpoints.mixed import is_mixed, settle_each_form
from twinmoe._checkpoints.names import find_projections
from twinmoe._checkpoints.safetensors import keeping_files_open
from twinmoe._checkpoints.stacks import Stacking, find_stack_names, find_stacked, split_rows
from twinmoe._weights.formats import HIDDEN_ACTS, ceil_div
from twinmoe._weights.identity import identify


@dataclass(frozen=True, kw_only=True)
class Design:
    """What a model says of a layer's experts. `shape` is up's [I, H]."""

    count: int
    shape: Shape
    hidden_act: str
    clamp: float | None
    stacking: Stacking

    @property
    def gated(self) -> bool:
        return HIDDEN_ACTS[self.hidden_act]


class Ranks(NamedTuple):
    """Which of `world` equal runs of the experts to describe.

    `label` names `world` in the error where it does not divide them. Without one, the last runs
    are filled with copies of the last expert, under ids that no router gives.
    """

    wanted: Sequence[int]
    world: int
    label: str | None = None

    def share(self, count: int) -> int:
        if self.label and count % self.world:
            raise ValueError(f"{self.label} must divide the {count} experts, not {self.world}")
        return ceil_div(count, self.world)


ONE_RANK = Ranks([0], 1)


@dataclass(frozen=True, kw_only=True)
class StoredRouted:
    """The experts of some ranks.

    Attributes:
        count: how many all ranks hold between them.
        find_expert: gives any rank's, as the checkpoint has it.
        common: those in the files of the block's other tensors, which every rank therefore has.
    """

    index: int
    experts: StoredExperts
    count: int
    find_expert: FindExpert
    common: list[int]


def _find_expert(reader: Reader, module: str, design: Design) -> list[Matrix]:
    gate, up, down = find_projections(reader.tensors, module)
    shape = width, hidden = design.shape
    if design.gated and reader.tensors.under(fused := f"{module}.gate_up_proj"):
        raised = split_rows(reader.find_matrix(fused, (2 * width, hidden)), interleaved=False)
    else:
        names = (gate, up) if design.gated else (up,)
        raised = [reader.find_matrix(f"{module}.{name}", shape) for name in names]
    return [*raised, reader.find_matrix(f"{module}.{down}", (hidden, width))]


def _find_at_hand(reader: Reader, module: str, design: Design) -> list[Matrix] | None:
    """Another rank's expert, unless that takes a download. A rank loads without the others'."""
    try:
        return _find_expert(reader, module, design) if reader.tensors.on_disk(module) else None
    except (OSError, ValueError):
        return None


def _needs_all(reader: Reader, prefix: str, first: Matrix) -> bool:
    """Whether another rank's experts could change the form in which this rank's are packed."""
    names = reader.tensors.under(f"{prefix}.experts")
    return first.layout == "gptq" or any(name.endswith("g_idx") for name in names)


def _gather(
    reader: Reader, design: Design, found: dict[int, list[Matrix]], modules: dict[int, str]
) -> StoredExperts:
    """`found` has some of the experts that `modules` name."""
    matrices = list(found.values())
    experts = settle(matrices, design.hidden_act, design.clamp)
    try:
        kind = matrices[0][0].input_scale
        scales = read_input_scales(reader.tensors, kind, list(modules.values()), design.gated)
    except (OSError, ValueError):  # the weights load without another rank's file
        return replace(experts, input_scales_unread=True)
    places = list(map(list(modules).index, found))
    return replace(experts, input_scales=None if scales is None else scales[places])


def describe_shared(reader: Reader, module: str, design: Design) -> StoredExperts:
    return _gather(reader, design, {0: _find_expert(reader, module, design)}, {0: module})


@keeping_files_open()
def describe_routed(
    reader: Reader, prefix: str, index: int, design: Design, ranks: Ranks
) -> StoredRouted:
    """The experts of the block `prefix` in layer `index`. Other ranks' tensors count as claimed."""
    tensors, count, share = reader.tensors, design.count, ranks.share(design.count)
    ids = [rank * share + place for rank in ranks.wanted for place in range(share)]
    mine = [min(expert, count - 1) for expert in ids]
    modules = [f"{prefix}.experts.{expert}" for expert in range(count)]
    if stacks := find_stack_names(tensors, prefix, design.gated):
        found = dict(enumerate(find_stacked(reader, stacks, design.stacking, count, design.shape)))
    else:
        first = _find_expert(reader, modules[mine[0]], design)[0]
        seen = range(count) if _needs_all(reader, prefix, first) else mine
        found = {expert: _find_expert(reader, modules[expert], design) for expert in seen}
    for expert in set(range(count)).difference(found):
        tensors.claimed.update(tensors.under(modules[expert]))

    known = {
        expert: matrices
        for expert, module in enumerate(modules)
        if (matrices := found.get(expert) or _find_at_hand(reader, module, design))
    }
    if is_mixed(known.values()):  # so that all ranks take the same form for the commonest
        found = known

    def gather(alike: dict[int, list[Matrix]]) -> StoredExperts:
        others = found.keys() - alike.keys()
        kept = {number: module for number, module in enumerate(modules) if number not in others}
        return _gather(reader, design, alike, kept)

    experts = settle_each_form(found, gather).take(list(map(list(found).index, mine)))
    experts = replace(experts, identity=identify(index, ids, share * ranks.world))
    shared = tensors.files_of(set(tensors.under(prefix)) - set(tensors.under(f"{prefix}.experts")))
    common = [e for e in range(count) if tensors.files_of(tensors.under(modules[e])) <= shared]
    return StoredRouted(
        index=index,
        experts=experts,
        count=share * ranks.world,
        find_expert=lambda expert: known.get(min(expert, count - 1)),
        common=common,
    )
