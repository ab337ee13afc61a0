"""Turns a shape rule into an op that both frontends can bind."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol, get_args

from twinmoe import _native
from twinmoe._specs import Spec, check_array
from twinmoe._weights import Array

Option = bool | int | float | str | None
Rule = Callable[..., tuple[Spec, ...]]


@dataclass(frozen=True, eq=False)
class Op:
    """An op, known to the native library by its name.

    Attributes:
        rule: takes the operands' specs, then the options; validates and returns the result specs.
        operands: each array argument's name and whether it may be None, in order.
        options: each static argument's name and type, in order. They follow the operands.
        results: the results' names.
        mapped: the operands that share axis 0 with the results, whose rows are independent.
        summed: the results that are instead sums over those rows.
        converts: whether the mapped operands are weights, and not tokens.
        meets_ranks: whether it waits for other ranks. It must then run even if nothing reads its
            results, and in the order of the program.
        reports: whether on a GPU it can fail after it has returned. A framework that gives it no
            monitor must then ask for such a failure before each call.
        labels: what users call an operand, where that differs from its name.
    """

    name: str
    rule: Rule
    operands: dict[str, bool]
    options: dict[str, Any]
    results: tuple[str, ...]
    mapped: tuple[str, ...]
    summed: tuple[str, ...]
    converts: bool
    meets_ranks: bool
    reports: bool
    labels: dict[str, str]

    def label(self, operand: str) -> str:
        return self.labels.get(operand, operand)

    def into(self) -> "Op":
        """The same op with its one result as a last operand, `out`, which it overwrites."""
        (name,), count = self.results, len(self.operands)

        def rule(*arguments: Any) -> tuple[Spec, ...]:
            (made,) = self.rule(*arguments[:count], *arguments[count + 1 :])
            check_array("out", arguments[count], made.shape, (made.dtype,))
            return ()

        operands, labels = self.operands | {name: False}, self.labels | {name: "out"}
        return replace(self, rule=rule, operands=operands, results=(), labels=labels)

    def plan(self, operands: Sequence[Spec | None], options: Sequence[Option]) -> "Plan":
        """Validates a call with concrete sizes."""
        results = self.rule(*operands, *options)
        given = {name: spec for name, spec in zip(self.operands, operands, strict=True) if spec}
        arrays = given | dict(zip(self.results, results, strict=True))
        text = {
            "op": self.name,
            "arrays": " ".join([*arrays, "scratch"]),
            "options": " ".join(
                f"{name}={int(value) if isinstance(value, bool) else value}"
                for name, value in zip(self.options, options, strict=True)
                if value is not None
            ),
        }
        native = _native.Call(**text, specs=list(arrays.values()))
        return Plan(results, Spec((native.scratch_bytes(),), "uint8"), text, native)


@dataclass(frozen=True)
class Plan:
    """A validated call. Its buffers are the given operands, the results, then the scratch.

    `native.run` takes their addresses; the XLA handlers take `attributes` beside them.
    """

    results: tuple[Spec, ...]
    scratch: Spec
    attributes: dict[str, str]
    native: _native.Call


class Call(Protocol[Array]):
    """Runs an op in one framework. The operands and options are in the rule's order."""

    def __call__(
        self, op: Op, operands: tuple[Array | None, ...], options: tuple[Option, ...], /
    ) -> tuple[Array, ...]: ...


OPS: dict[str, Op] = {}


def _flatten(rule: Rule) -> tuple[Rule, dict[str, Any]]:
    """Spreads each NamedTuple of arguments, which several ops may share, into its fields.

    All but the last word of its name goes before theirs. One that may be None has optional fields.
    """
    given = {name: p.annotation for name, p in inspect.signature(rule).parameters.items()}
    optional = {name: get_args(t)[0] for name, t in given.items() if type(None) in get_args(t)}
    kinds = given | optional
    groups = {name: t for name, t in kinds.items() if t is not Spec and hasattr(t, "_fields")}
    types: dict[str, Any] = {}
    for name, kind in given.items():
        if name not in groups:
            types[name] = kind
            continue
        scope = "".join(name.rpartition("_")[:2])
        for field, field_kind in groups[name].__annotations__.items():
            types[scope + field] = field_kind | None if name in optional else field_kind

    def take(name: str, rest: Iterator[Any]) -> Any:
        if name not in groups:
            return next(rest)
        group = groups[name](*islice(rest, len(groups[name]._fields)))
        return None if name in optional and all(field is None for field in group) else group

    def flat(*arguments: Any) -> tuple[Spec, ...]:
        rest = iter(arguments)
        return rule(*(take(name, rest) for name in given))

    return flat, types


def declare(
    results: tuple[str, ...],
    mapped: tuple[str, ...],
    labels: dict[str, str] | None = None,
    converts: bool = False,
    meets_ranks: bool = False,
    reports: bool = False,
    summed: tuple[str, ...] = (),
) -> Callable[[Rule], Op]:
    def register(rule: Rule) -> Op:
        flat, types = _flatten(rule)
        operands = {name: t is not Spec for name, t in types.items() if t in (Spec, Spec | None)}
        options = {name: t for name, t in types.items() if name not in operands}
        traits = results, mapped, summed, converts, meets_ranks, reports, labels or {}
        op = Op(rule.__name__, flat, operands, options, *traits)
        OPS[op.name] = op
        return op

    return register
