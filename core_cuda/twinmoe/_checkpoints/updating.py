"""Writes new 16-bit weights into a model's packed modules, by transformers' names for them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from twinmoe._checkpoints.families import FAMILIES
from twinmoe._checkpoints.names import PROJECTION_NAMES
from twinmoe._checkpoints.stacks import Stacking
from twinmoe._functional.layer import check_routed
from twinmoe._specs import FLOAT_DTYPES, INDEX_DTYPES, Spec, check_array, check_type
from twinmoe._weights import MixedExperts, Weight
from twinmoe._weights.formats import HIDDEN_ACTS
from twinmoe._weights.trees import by_name, join_names

Arrays = dict[str, Any]
Shape = tuple[int, ...]

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_ANY_EXPERT = "#"
_FAMILIES = [family for family in FAMILIES.values() if not family.input_norm]  # whose is folded
_GATE_NAMES: dict[str, Collection[str | None]] = {
    "router.weight": {name for family in _FAMILIES for name in family.routers},
    "router.bias": {family.router_bias for family in _FAMILIES},
    "router.selection_bias": {name for family in _FAMILIES for name in family.selection_biases},
    "router.table": {family.table for family in _FAMILIES},
    "shared_gate": {family.shared_gate for family in _FAMILIES},
}
_ROLES = "gate", "up", "down"
_MATRICES = {
    name: (role,)
    for spelling in PROJECTION_NAMES
    for name, role in zip(spelling, _ROLES, strict=True)
} | {"gate_up_proj": _ROLES[:2]}


class Frontend(NamedTuple):
    """A framework's part.

    Attributes:
        keep: a copy of its first argument that can meet the second, and that no caller overwrites.
        stack: along an axis.
        quantize: gives weights like its first argument, from arrays by projection, such as "up"
            and "up_bias". The last argument is how many leading axes are of stacked layers.
    """

    spec_of: Callable[[str, Any], Spec]
    keep: Callable[[Any, Any], Any]
    stack: Callable[[list[Any], int], Any]
    quantize: Callable[[Any, Arrays, int], Any]


class Module(NamedTuple):
    """A packed module, or a plain tensor, which is its own `tree`.

    Attributes:
        names: all that it goes by.
        write: takes some of the tree's arrays, by their names in it.
        stacking: the layout of its routed experts' stacks.
        share: which of the layer's routed experts it holds, and their number, if not all.
    """

    names: Collection[str]
    tree: Any
    write: Callable[[Arrays], None]
    stacking: Stacking = Stacking()
    share: tuple[Sequence[int], int] | None = None


@dataclass(eq=False)
class _Unit:
    """Arrays that are written together. `shapes` are of one layer's one expert, by projection."""

    label: str
    shapes: Mapping[str, Shape]
    like: Any
    write: Callable[[Arrays], None]
    layers: Shape = ()
    held: Sequence[int] = ()
    count: int = 0
    dtypes: Collection[str] = FLOAT_DTYPES
    given: dict[str, dict[int | None, Any]] = field(default_factory=dict)  # None is all experts

    def find_missing(self) -> str | None:
        for role in reversed([*self.shapes]):  # the last to come, as a rule
            if None not in (given := self.given.get(role, {})):
                lacking = next((f" of expert {n}" for n in self.held[::-1] if n not in given), None)
                if lacking or not given:
                    return role + (lacking if given and lacking else "")
        return None


class _Entry(NamedTuple):
    """What a name means: these `roles` of a unit, joined by rows, and stacked if there is a way."""

    unit: _Unit
    roles: Sequence[str]
    stacking: Stacking | None = None

    def split(self, name: str, spec: Spec, array: Any) -> Iterator[tuple[str, Any]]:
        """Checks at once, and cuts as it is iterated."""
        unit, stacking, parts = self.unit, self.stacking or Stacking(), len(self.roles)
        shape = unit.shapes[self.roles[0]]
        shape = (parts * shape[0], *shape[1:]) if parts > 1 else shape
        turned = bool(stacking.transposed) and len(shape) == 2
        wanted = *unit.layers, *([unit.count] if self.stacking else []), *shape[:: 1 - 2 * turned]
        if len(wanted) == 1 and spec.shape == (1, *wanted):  # as ERNIE's selection bias is
            spec, array = spec._replace(shape=wanted), array[0]
        check_array(name, spec, wanted, unit.dtypes)

        def cut(part: int) -> Any:
            own = array.swapaxes(-1, -2) if turned else array
            others = (slice(None),) * (len(shape) - 1)
            if self.stacking and len(unit.held) < unit.count:
                own = own[..., np.array(unit.held), slice(None), *others]
            if parts == 1:
                return own
            half = slice(part * shape[0] // 2, (part + 1) * shape[0] // 2)
            return own[..., slice(part, None, 2) if stacking.interleaved else half, *others]

        return ((role, cut(part)) for part, role in enumerate(self.roles))


def _list_shapes(experts: Any) -> dict[str, Shape]:
    if isinstance(experts, MixedExperts):  # whose formats all have the same biases
        experts = experts._parts[0]
    width, hidden = experts.intermediate_size, experts.hidden_size
    shapes: dict[str, Shape] = {}
    for role in _ROLES[not HIDDEN_ACTS[experts.hidden_act] :]:
        shapes[role] = (hidden, width) if role == "down" else (width, hidden)
        if (experts._down if role == "down" else experts._gate_up).bias is not None:
            shapes[f"{role}_bias"] = shapes[role][:1]
    return shapes


def _name_matrices(unit: _Unit, module: str) -> Iterator[tuple[str, _Entry]]:
    for name, roles in _MATRICES.items():
        yield f"{module}.{name}.weight", _Entry(unit, roles)
        yield f"{module}.{name}.bias", _Entry(unit, [f"{role}_bias" for role in roles])


def _name_stacks(unit: _Unit, stacking: Stacking) -> Iterator[tuple[str, _Entry]]:
    for name, roles in _MATRICES.items():
        yield f"experts.{name}", _Entry(unit, roles, stacking)
        yield f"experts.{name}_bias", _Entry(unit, [f"{role}_bias" for role in roles], stacking)
    yield "input_linear.weight", _Entry(unit, _ROLES[:2], stacking)  # Granite's
    yield "output_linear.weight", _Entry(unit, _ROLES[2:], stacking)


def _list_entries(frontend: Frontend, module: Module) -> Iterator[tuple[str, _Entry]]:
    """By their names within the module."""
    tree, label = module.tree, next(iter(module.names))

    def plain(name: str, array: Any) -> _Entry:
        shape, dtype = frontend.spec_of(name, array)
        dtypes = FLOAT_DTYPES if dtype in FLOAT_DTYPES else INDEX_DTYPES * (dtype in INDEX_DTYPES)
        unit = _Unit(label, {name: shape}, array, module.write, dtypes=dtypes or (dtype,))
        return _Entry(unit, [name])

    def packed(name: str, weights: Any, shapes: Mapping[str, Shape]) -> _Unit:
        codes = next(array for key, array in by_name(weights).items() if key.endswith("codes"))
        layers = tuple(weights._identity.shape[:-2] if name else codes.shape[:-4])

        def write(arrays: Arrays) -> None:
            if name != "experts":
                arrays = {role: frontend.stack([a], len(layers)) for role, a in arrays.items()}
            new = by_name(frontend.quantize(weights, arrays, len(layers)))
            module.write({join_names(name, key): array for key, array in new.items()})

        return _Unit(join_names(label, name), shapes, codes, write, layers)

    if hasattr(tree, "shape"):
        yield "", plain("", tree)
        return
    if not hasattr(tree, "experts"):
        check_type(label, tree, Weight)
        shapes: dict[str, Shape] = {"weight": (tree.out_features, tree.in_features)}
        if tree._packed.bias is not None:
            shapes["bias"] = (tree.out_features,)
        unit = packed("", tree, shapes)
        yield from ((role, _Entry(unit, [role])) for role in shapes)
        return
    check_routed(join_names(label, "experts"), tree.experts)
    routed = packed("experts", tree.experts, _list_shapes(tree.experts))
    count = tree.experts._identity.shape[-2]
    routed.held, routed.count = module.share or (range(count), count)
    if tree.router and tree.router.weight.shape[-2] != routed.count:
        raise ValueError(f"{label or 'model'} holds a shard of the experts, but has no group")
    yield from _name_stacks(routed, module.stacking)
    yield from _name_matrices(routed, f"experts.{_ANY_EXPERT}")
    if tree.shared:
        shared = packed("shared", tree.shared, _list_shapes(tree.shared))
        for name in {family.shared for family in _FAMILIES}:
            yield from _name_matrices(shared, name)
    for key, array in by_name(tree).items():
        yield from ((name, plain(key, array)) for name in _GATE_NAMES.get(key, ()) if name)


def _take_pairs(pairs: Any) -> Iterator[tuple[str, Any]]:
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
            raise TypeError(f"weights must hold (name, tensor) pairs, not {type(pair).__name__}")
        yield pair[0], pair[1]


def _update(frontend: Frontend, entries: Mapping[str, _Entry], pairs: Any, dry: bool) -> None:
    for name, array in _take_pairs(pairs):
        match = None if name in entries else _EXPERT.search(name)
        entry = entries.get(_EXPERT.sub(_ANY_EXPERT, name) if match else name)
        expert = int(match[0]) if match else None
        if entry is None or _ANY_EXPERT in name or (expert or 0) >= max(entry.unit.count, 1):
            raise ValueError(f"the model has no place for {name}")
        unit, parts = entry.unit, entry.split(name, frontend.spec_of(name, array), array)
        if expert is not None and expert not in unit.held:
            continue
        for role, part in ((role, None) for role in entry.roles) if dry else parts:
            if (given := unit.given.setdefault(role, {})) and {expert, None} & {*given}:
                raise ValueError(f"{name} repeats weights that were given before")
            given[expert] = None if dry else frontend.keep(part, unit.like)
        if unit.find_missing() is None:
            arrays, unit.given = unit.given, {}
            if not dry:
                unit.write({role: _join(frontend, unit, arrays.pop(role)) for role in [*arrays]})
    for unit in (entry.unit for entry in entries.values() if entry.unit.given):
        raise ValueError(
            f"{unit.label} was not updated, as its {unit.find_missing()} is missing; what is "
            "packed together must come in one call"
        )


def _join(frontend: Frontend, unit: _Unit, given: Mapping[int | None, Any]) -> Any:
    if None in given:
        return given[None]
    return frontend.stack([given[expert] for expert in unit.held], len(unit.layers))


def update_weights(frontend: Frontend, modules: Iterable[Module], weights: object) -> None:
    """A collection is checked whole before anything is written. An iterator cannot be."""
    if not isinstance(weights, Iterable):
        raise TypeError(f"weights must hold (name, tensor) pairs, not {type(weights).__name__}")
    entries = {
        join_names(prefix, name): entry
        for module in modules
        for name, entry in _list_entries(frontend, module)
        if set(entry.roles) <= entry.unit.shapes.keys()
        for prefix in module.names
    }
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    run = partial(_update, frontend, entries, pairs)
    if isinstance(pairs, Collection):
        run(dry=True)
    run(dry=False)
