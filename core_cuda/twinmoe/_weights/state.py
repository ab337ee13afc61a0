"""A module's `state_dict`: named arrays that do not depend on the packed layout.

Packed weights appear as the fields of `packing.Stored`, such as "experts.gate.codes", beside
any "experts.input_scales". The entry "description" holds JSON: this format's version, every field
that is not an array, and for act-order weights "orders": the entries that hold their orders.
Only a rank's own share of a layer has "experts.identity". Experts in mixed formats always have
it, and a set of entries for each format, such as "experts.parts.1.gate.codes" and "experts.maps.1",
beside "experts.seal" and "experts.map_seals".
A module with adapters has "adapters.gate_a" and so on, and "lora_scale".
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from twinmoe._checkpoints.files import parse_object
from twinmoe._checkpoints.input_scales import check_input_scales
from twinmoe._declare import Call
from twinmoe._host import Host, spec_of
from twinmoe._specs import Spec, check_array
from twinmoe._weights import Block, Experts, Weight, identity, unpacking
from twinmoe._weights.formats import HIDDEN_ACTS
from twinmoe._weights.mixed import close_parts, open_parts
from twinmoe._weights.packing import Form, Stored, pack_experts, pack_weight
from twinmoe._weights.trees import by_name, join_names, map_named

VERSION = 1
DESCRIPTION = "description"
IDENTITY = "experts.identity"
LORA_SCALE = "lora_scale"
_INPUT_SCALES = "input_scales"
CHECKED_ENTRIES = ".order", _INPUT_SCALES  # those that `check_values` reads
_ORDERS = "orders"
_DOWN_FORMAT = "down_format"  # only where it differs
_PACKED = Experts, Weight

# Spelled out, so that a field added to a class does not change what version 1 means.
_ROUTER_FIELDS = (
    "top_k",
    "scoring",
    "num_groups",
    "top_groups",
    "group_scoring",
    "renormalize",
    "scaling_factor",
)
_EXPERTS_FIELDS = (
    "format",
    "group_size",
    "hidden_size",
    "intermediate_size",
    "hidden_act",
    "clamp",
    "weight_inputs",
)
_WEIGHT_FIELDS = "format", "group_size", "out_features", "in_features"


def list_entries(tree: Any, unpack: Callable[[Any], dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, node in by_name(open_parts(tree), _PACKED).items():
        if not isinstance(node, _PACKED):
            yield name, node
            continue
        for projection, stored in unpack(node).items():
            for field, array in stored._asdict().items():
                if array is not None:
                    yield join_names(name, projection, field), array
        if isinstance(node, Experts) and node._input_scales is not None:
            yield join_names(name, _INPUT_SCALES), node._input_scales


def _describe(tree: Any) -> dict[str, Any]:
    def read(name: str, node: Any, fields: tuple[str, ...]) -> dict[str, Any]:
        return {join_names(name, field): np.array(getattr(node, field)).item() for field in fields}

    if isinstance(tree, Weight):
        return {"version": VERSION} | read("", tree, _WEIGHT_FIELDS)
    description: dict[str, Any] = {"version": VERSION}
    if tree.router:  # a model may keep its own
        description |= read("router", tree.router, _ROUTER_FIELDS)
    for name, experts in by_name(tree, (Experts,)).items():
        if isinstance(experts, Experts):
            description |= read(name, experts, _EXPERTS_FIELDS)
            description[f"{name}.down_group_size"] = experts._down.group_size
            if experts.down_format != experts.format:
                description[f"{name}.{_DOWN_FORMAT}"] = experts.down_format
    return description


def _find_orders(tree: Any) -> dict[str, Any]:
    """By entry, each order that a tree of this kind can have: the tree's own, or None."""
    orders = {}
    for name, node in by_name(tree, _PACKED).items():
        if isinstance(node, Weight):
            orders[join_names(name, "weight.order")] = node._packed.order
        elif isinstance(node, Experts):
            first = "gate" if HIDDEN_ACTS[node.hidden_act] else "up"
            orders[join_names(name, first, "order")] = node._gate_up.order
            orders[join_names(name, "down.order")] = node._down.order
    return orders


def encode_description(tree: Any, **more: object) -> Host:
    description = _describe(tree) | more
    if orders := [name for name, order in _find_orders(tree).items() if order is not None]:
        description[_ORDERS] = orders
    return np.frombuffer(json.dumps(description).encode(), np.uint8).copy()


def describe_state(specs: Any) -> dict[str, Spec]:
    """The shapes and dtypes of `to_state`, from a `Block` or `Weight` of specs."""
    description = spec_of(encode_description(specs))
    return {DESCRIPTION: description} | dict(list_entries(specs, unpacking.describe))


def to_state(call: Call[Any], download: Callable[[Any], Host], tree: Any) -> dict[str, Host]:
    """Of a `Block` or a `Weight`, unpacked where it lies. `download` need not copy on the host."""
    entries = dict(list_entries(tree, partial(unpacking.unpack, call)))
    if isinstance(tree, Block) and not identity.is_whole(download(tree.experts._identity)):
        entries[IDENTITY] = tree.experts._identity
    state = {DESCRIPTION: encode_description(tree)}
    for name, array in entries.items():
        fresh = name.endswith((".codes", ".scales", ".zeros"))  # the rest are small
        state[name] = download(array) if fresh else download(array).copy()
    return state


def optional_entries(specs: Any) -> dict[str, Spec]:
    """Those that a state may have beside `describe_state`'s."""
    return {IDENTITY: specs.experts._identity} if isinstance(specs, Block) else {}


def check_description(label: str, array: Host, tree: Any, **more: object) -> None:
    check_array(label, spec_of(array), ("bytes",), ("uint8",))
    saved = parse_object(array.tobytes(), label)
    unmixed = {field: None for field in saved if field.endswith(_DOWN_FORMAT)}
    for field, value in (unmixed | _describe(tree) | more).items():
        if saved.get(field) != value:
            raise ValueError(
                f"{label}: {field} is {saved.get(field)!r} in the state, but {value!r} here"
            )


def describe_lora(scale: float | None) -> dict[str, Host]:
    """The entries for a module's adapters, beside their arrays."""
    return {} if scale is None else {LORA_SCALE: np.array([scale], np.float32)}


def check_lora_scale(scale: float | None, state: Mapping[str, Any], prefix: str) -> None:
    for name, own in describe_lora(scale).items():
        if (saved := state.get(prefix + name, own).tolist()) != own.tolist():
            raise ValueError(f"{prefix}{name} is {saved} in the state, but {own.tolist()} here")


def check_state(specs: Any, state: Mapping[str, Host], prefix: str = "") -> None:
    """Checks the entries that are given. `prefix` precedes their names in errors."""
    for name, spec in (describe_state(specs) | optional_entries(specs)).items():
        if name not in state:
            continue
        if name == DESCRIPTION:
            check_description(prefix + name, state[name], specs)
            continue
        check_array(prefix + name, spec_of(state[name]), spec.shape, (spec.dtype,))
        check_values(prefix + name, state[name])


def check_values(label: str, array: Host) -> None:
    """Of one layer's entry, or of some of its experts."""
    if label.endswith(".order") and (np.sort(array) != np.arange(array.shape[-1])).any():
        raise ValueError(f"{label} must hold each column's index once")
    if label.endswith(_INPUT_SCALES):
        check_input_scales(label, array, len(array))


def entry_names(specs: Any) -> list[str]:
    """All that a state may have, with the orders that only another tree's would."""
    return list(describe_state(specs) | optional_entries(specs) | _find_orders(specs))


def _shuffles(order: Host) -> bool:
    return bool((np.diff(order.reshape(-1, *order.shape[-1:])) != 1).any())


def check_orders(
    tree: Any, download: Callable[[Any], Host], state: Mapping[str, Host], prefix: str
) -> None:
    """For a `state` that may be partial, and has passed `check_state`.

    An order says which columns share a scale, so scales are right only beside their own order.
    """
    saved = parse_object(state[DESCRIPTION].tobytes(), DESCRIPTION) if DESCRIPTION in state else {}
    for name, own in _find_orders(tree).items():
        if name in state:
            if own is None and _shuffles(state[name]):
                raise ValueError(f"{prefix}{name} gives act-order, but the weights here have none")
            continue
        matrix = name.removesuffix(".order")
        matrices = matrix, matrix.replace(".gate", ".up")  # the gate's entry has up's order too
        if not any(f"{m}.{field}" in state for m in matrices for field in ("scales", "zeros")):
            continue
        if name in saved.get(_ORDERS, ()):
            raise ValueError(f"{prefix}{name} is missing, but the state was saved with act-order")
        if own is not None and _shuffles(download(own)):
            raise ValueError(
                f"{prefix}{name} is missing, but the weights here have act-order; scales and zero "
                "points must come with their order"
            )


def pack_like(call: Call[Any], like: Any, stored: dict[str, Stored[Any]]) -> Any:
    """Undoes `unpacking.unpack` of weights `like` these."""
    if isinstance(like, Weight):
        fields = {field: getattr(like, field) for field in _WEIGHT_FIELDS}
        return pack_weight(call, stored["weight"], **fields)
    return pack_experts(
        call,
        stored.get("gate"),
        stored["up"],
        stored["down"],
        down_form=Form(like.down_format, like._down.group_size),
        **{field: getattr(like, field) for field in _EXPERTS_FIELDS},
    )


def from_state(specs: Any, state: Mapping[str, Any], pack: Callable[..., Any]) -> Any:
    """A tree like `specs`, from a whole state that passed `check_state`.

    `pack` is `pack_like` with its `call`.
    """

    def restore(name: str, like: Any) -> Any:
        if not isinstance(like, _PACKED):
            return state[name]
        stored: dict[str, Stored[Host]] = {
            projection: Stored._make(
                spec and state[join_names(name, projection, field)]
                for field, spec in described._asdict().items()
            )
            for projection, described in unpacking.describe(like).items()
        }
        packed = pack(like, stored)
        if join_names(name, "identity") in state:
            packed = replace(packed, _identity=state[IDENTITY])
        if isinstance(like, Experts) and like._input_scales is not None:
            return replace(packed, _input_scales=state[join_names(name, _INPUT_SCALES)])
        return packed

    return close_parts(map_named(restore, open_parts(specs), _PACKED))
