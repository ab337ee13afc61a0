"""Where a model's tensors lay in its checkpoint, so that they are saved under the same names.

transformers can undo its renamings, but not always to the names that it was given, nor for the
modules that are packed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from twinmoe._checkpoints.layer import StoredLayer
from twinmoe._checkpoints.matrix import Matrix
from twinmoe._checkpoints.names import PROJECTION_NAMES
from twinmoe._checkpoints.sources import Source
from twinmoe._weights import Router, tree_fields
from twinmoe.torch._model_names import Names
from twinmoe.torch._packing_plan import Pending

_PROJECTIONS = "gate", "up", "down"


@dataclass
class Place:
    """The checkpoint's names for a packed module.

    Attributes:
        module: that of a dense layer, or of the routed experts.
        parameters: how many the module that it replaces has.
        spelled: the projections within a routed expert.
        stacked: transformers reads the routed experts only as stacks.
        shared: the shared expert's projections.
        aliases: the model's own names for those of them that it does not join.
        gates: the name and shape of each array of the router, and of "shared_gate".
        traits: what the config says of it, as `list_traits` gives that.
    """

    module: str
    parameters: int
    spelled: dict[str, str] = field(default_factory=dict)
    stacked: bool = False
    shared: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    gates: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    traits: dict[str, object] = field(default_factory=dict)


def _name_of(source: Source) -> str:
    return source.label.rpartition(": ")[2]


class Origin:
    """Filled in while the model is being loaded.

    Attributes:
        tensors: the names of all that the architecture has.
        renamed: the checkpoint's name for each plain tensor that was loaded as it was stored.
        places: by the packed module's name in the model.
    """

    def __init__(self) -> None:
        self.tensors: set[str] = set()
        self.renamed: dict[str, str] = {}
        self.places: dict[str, Place] = {}

    def record_architecture(self, model: Any) -> None:
        """While the model still has all its own modules."""
        self._names = Names(model)
        self._sizes = {n: p.numel() for n, p in model.named_parameters(remove_duplicate=False)}
        self.tensors = set(self._names.state)

    def record_places(self, model: Any, plain: Iterable[str]) -> None:
        """Once each `Pending` is in place. `plain` are the tensors that transformers will load."""
        for stored in plain:
            if (found := self._names.find(stored)) and not found[1]:
                self.renamed[found[0]] = stored
        for name, module in model.named_modules():
            if isinstance(module, Pending):
                self.places[name] = self._find_place(name, module)
        del self._names, self._sizes

    def _find_place(self, name: str, pending: Pending) -> Place:
        stored, module = pending.stored, pending.stored_name
        size = sum(size for each, size in self._sizes.items() if each.startswith(f"{name}."))
        if isinstance(stored, Matrix):
            return Place(module, size)
        module = f"{module.removesuffix('.experts')}.experts"
        known = [
            each for each in PROJECTION_NAMES if self._names.find(f"{module}.0.{each[-1]}.weight")
        ]
        spelled = dict(zip(_PROJECTIONS, (known or PROJECTION_NAMES)[0], strict=True))
        place = Place(module, size, spelled, stacked=not known)
        if isinstance(stored, StoredLayer):
            self._add_block(place, stored)
        return place

    def _add_block(self, place: Place, stored: StoredLayer) -> None:
        gates = {name: getattr(stored.router, name) for name in tree_fields(Router)[0]}
        for role, source in (gates | {"shared_gate": stored.shared_gate}).items():
            if source is not None:
                name = _name_of(source)
                if role in ("weight", "shared_gate"):  # which may have been quantized
                    name = f"{name.rpartition('.')[0]}.weight"
                found = self._names.find(name)
                shape = self._names.state[found[0]].shape if found else source.spec.shape
                place.gates[role] = name, tuple(shape)
        if stored.shared:
            module, down, _ = _name_of(stored.shared.projections[0][-1].codes).rsplit(".", 2)
            spelling = next(each for each in PROJECTION_NAMES if down in each)
            pairs = zip(_PROJECTIONS, spelling, strict=True)
            place.shared = {role: f"{module}.{own}" for role, own in pairs}
            for role, own in place.shared.items():
                if (found := self._names.find(f"{own}.weight")) and not found[1]:
                    place.aliases[role] = found[0].removesuffix(".weight")
