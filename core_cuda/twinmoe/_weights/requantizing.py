"""Quantizes new weights so that they fit the arrays of existing ones."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, cast

from twinmoe._specs import FLOAT_DTYPES, check_array, check_type
from twinmoe._weights import Array, Experts, MixedExperts, Packed, Weight, unpacking
from twinmoe._weights.frontend import Frontend
from twinmoe._weights.matrices import Scheme
from twinmoe._weights.mixed import close_parts, hash_parts, list_parts, match_ids
from twinmoe._weights.packing import Form, Stored, identify, pack_matrices
from twinmoe._weights.quantizing import (
    check_weights,
    quantize_matrices,
    quantize_together,
    with_bias,
)
from twinmoe._weights.scales import pair_with_scales, read_steps
from twinmoe._weights.trees import by_name, map_arrays

# The matrices that are packed together, by name.
Matrices = dict[str, Stored[Any]]


def _dtype(frontend: Frontend, array: Any) -> str:
    return frontend.describe({"the weights": array})["the weights"].dtype


def _cast_like(frontend: Frontend, stored: Stored[Any], old: Packed[Any]) -> Stored[Any]:
    """Its scales, or else its plain weights."""
    if old.scales is None:
        return stored._replace(codes=frontend.cast(stored.codes, _dtype(frontend, old.codes)))
    if stored.scales is None:
        return stored
    return stored._replace(scales=frontend.cast(stored.scales, _dtype(frontend, old.scales)))


def _find_unchanged(frontend: Frontend, like: Any, weights: Mapping[str, Any]) -> Any:
    """For each expert, whether all its weights are what `dequantize` gives, in their own dtype."""
    unchanged: Any = True
    for name, old in unpacking.dequantize_each(frontend.call, like):
        new = weights[name]
        # As bits, since a compiler may leave out a rounding that only a comparison follows.
        bits = frontend.xp.int32 if new.itemsize == 4 else frontend.xp.int16
        same = frontend.cast(old, _dtype(frontend, new)).view(bits) == new.view(bits)
        unchanged = unchanged & same.all((1, 2))
    return unchanged[:, None, None]


def _quantize_reordered(
    frontend: Frontend, like: Any, given: Matrices, steps: float | None, keeps: bool
) -> Matrices:
    """Act-order's arrays must stay, so they take the plain order.

    With `keeps`, experts that have not changed stay as they are, order included.
    """
    xp, made = frontend.xp, {}
    weights = {name: stored.codes for name, stored in given.items()}
    unchanged = _find_unchanged(frontend, like, weights) if keeps else None
    for names in [[*given][:-1], ["down"]] if "down" in given else [[*given]]:
        packed, format = _find_packed(like, names[0])
        if format != "unquantized":
            form, own = Form(format, packed.group_size), [given[name] for name in names]
            given = given | dict(
                zip(names, quantize_together(frontend.call, own, form, steps), strict=True)
            )
    for name, old in unpacking.unpack(frontend.call, like).items():
        packed, new = _find_packed(like, name)[0], given[name]
        if old.order is not None:
            plain = frontend.cast(xp.cumsum(xp.ones_like(old.order), -1) - 1, "int32")
            new = new._replace(order=plain)
        new = _cast_like(frontend, new, packed)
        if unchanged is not None:
            pairs = zip(old._replace(bias=None), new, strict=True)
            new = Stored._make(b if a is None else xp.where(unchanged, a, b) for a, b in pairs)
        made[name] = new
    return made


def _find_packed(like: Any, name: str) -> tuple[Packed[Any], str]:
    if isinstance(like, Weight):
        return like._packed, like.format
    return (like._down, like.down_format) if name == "down" else (like._gate_up, like.format)


def _requantize(frontend: Frontend, like: Any, given: Matrices, steps: float | None) -> Any:
    """Unless scales are given, the old ones stay wherever they change no weight."""
    keeps = steps is None and all(stored.scales is None for stored in given.values())
    given = {n: _cast_like(frontend, each, _find_packed(like, n)[0]) for n, each in given.items()}
    reordered = any(_find_packed(like, name)[0].order is not None for name in given)
    if reordered:
        given = _quantize_reordered(frontend, like, given, steps, keeps)

    def pack(name: str, gate: Stored[Any] | None = None, rows: Any = None) -> Packed[Any]:
        old, format = _find_packed(like, name)
        even, odd = (given[name], None) if gate is None else (gate, given[name])
        form = Form(format, old.group_size)
        if reordered or format == "unquantized":
            return pack_matrices(frontend.call, even, odd, rows, form, columns[name])
        return quantize_matrices(frontend.call, even, odd, form, steps, old if keeps else None)

    if isinstance(like, Weight):
        columns = {"weight": like.in_features}
        return replace(like, _packed=pack("weight"))
    columns = {"up": like.hidden_size, "down": like.intermediate_size}
    gate_up = pack("up", given.get("gate"), given["down"].order)
    return replace(like, _gate_up=gate_up, _down=pack("down"))


def _check_shapes(frontend: Frontend, like: Any, weights: Any, biases: Any) -> None:
    check_weights(frontend.describe, like.hidden_act, *weights, *biases)
    specs = frontend.describe({"the experts": like._identity, "up": weights[1], "down": weights[2]})
    count, sizes = like.num_experts, (like.intermediate_size, like.hidden_size)
    for name, shape in ("up", sizes), ("down", sizes[::-1]):
        check_array(name, specs[name], (count, *shape), FLOAT_DTYPES)


def _quantize_mixed(
    frontend: Frontend, like: MixedExperts[Any], weights: Any, biases: Any, scales: Any
) -> Any:
    """Each expert keeps its format."""
    parts = list_parts(like)
    _check_shapes(frontend, like, weights, biases)
    check_steps([like], scales)
    matches = list(map(match_ids, parts))
    repeats = sum((each.sum(1) != 1).sum() for each in matches) > 0
    if frontend.is_concrete(repeats) and repeats:
        raise ValueError("experts in mixed formats take no new weights once one replaces another")
    made = []
    for part, match in zip(parts, matches, strict=True):
        own = map_arrays(itemgetter(match.argmax(1)), (weights, biases))
        made.append(quantize_like(frontend, part.experts, own[0], own[1], scales))
    digest = hash_parts(identify(frontend.call, part._gate_up, part._down) for part in made)
    seal = frontend.cast(digest, "int32")[None]
    # A traced call cannot raise, so it leaves the seal broken.
    seals = frontend.xp.where((like._map_seals == like._seal) & ~repeats, seal, ~seal)
    return close_parts(replace(like, _parts=tuple(made), _seal=seal, _map_seals=seals))


def quantize_like(
    frontend: Frontend,
    like: Experts[Array],
    weights: tuple[Array | None, Array, Array],
    biases: tuple[Array | None, Array | None, Array | None],
    scales: Any = None,
) -> Experts[Array]:
    """The result has the shapes, identity and input scales of `like`. Other dtypes may differ."""
    if isinstance(like, MixedExperts):
        return cast(Experts[Array], _quantize_mixed(frontend, like, weights, biases, scales))
    check_type("the module's experts", like, Experts)
    _, up_bias, down_bias = biases
    for name, bias, packed in (
        ("up_bias", up_bias, like._gate_up),
        ("down_bias", down_bias, like._down),
    ):
        if (bias is None) != (packed.bias is None):
            need, have = ("given", "one") if bias is None else ("None", "none")
            raise ValueError(f"{name} must be {need}, as the experts have {have}")
    _check_shapes(frontend, like, weights, biases)

    schemes = Scheme(like.format, like.group_size), Scheme(like.down_format, like._down.group_size)
    paired, steps = pair_with_scales(frontend, weights, scales, *schemes)
    named = zip(("gate", "up", "down"), paired, biases, strict=True)
    given = {name: with_bias(stored, bias) for name, stored, bias in named if stored is not None}
    experts: Experts[Array] = _requantize(frontend, like, given, steps)
    return experts


def check_steps(trees: Iterable[Any], scales: object) -> None:
    """For a whole model, whose weights can share only a rule for their scales."""
    if scales is None:
        return
    nodes = [node for tree in trees for node in by_name(tree, (Experts, Weight)).values()]
    formats = [node.format for node in nodes if isinstance(node, Experts | Weight)]
    formats += [node.down_format for node in nodes if isinstance(node, Experts)]
    if read_steps(scales, *formats) is None:
        raise TypeError(f"scales must be a number or None, not {type(scales).__name__}")


def quantize_named(
    frontend: Frontend,
    scales: float | None,
    like: Experts[Array] | Weight[Array],
    arrays: Mapping[str, Array],
) -> Any:
    """`quantize_like` by the names of its arguments, or a "weight" [1, N, K] and its "bias"."""
    if not isinstance(like, Weight):
        biases = arrays.get("gate_bias"), arrays.get("up_bias"), arrays.get("down_bias")
        weights = arrays.get("gate"), arrays["up"], arrays["down"]
        return quantize_like(frontend, like, weights, biases, scales)
    given = {"weight": with_bias(Stored(arrays["weight"]), arrays.get("bias"))}
    return _requantize(frontend, like, given, read_steps(scales, like.format))
