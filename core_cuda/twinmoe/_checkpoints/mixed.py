"""A layer whose experts are stored in several forms, as when a tool leaves a few unquantized."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from twinmoe._checkpoints.experts import StoredExperts, check_biases
from twinmoe._checkpoints.matrix import Matrix


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredMixed(StoredExperts):
    """`projections` and `identity` are of all the experts, and the rest is the commonest form's.

    Attributes:
        parts: the experts of each form, the commonest first. Some may have none.
        owners: each expert's part.
    """

    parts: list[StoredExperts]
    owners: list[int]

    def take(self, indices: Sequence[int]) -> StoredExperts:
        places: list[list[int]] = [[] for _ in self.parts]
        for index in indices:
            places[self.owners[index]].append(self.owners[:index].count(self.owners[index]))
        parts = [part.take(own) for part, own in zip(self.parts, places, strict=True)]
        identity = None if self.identity is None else self.identity[list(indices)]
        return mix(replace(self, identity=identity), parts, [self.owners[i] for i in indices])


def mix(whole: StoredExperts, parts: list[StoredExperts], owners: list[int]) -> StoredExperts:
    """Takes from `whole` what is set on a layer after its forms are settled."""
    first = replace(parts[0], identity=whole.identity, weight_inputs=whole.weight_inputs)
    if not any(owners):
        return first
    unused = [iter(part.projections) for part in parts]
    first = replace(first, projections=[next(unused[owner]) for owner in owners], input_scales=None)
    return StoredMixed(**vars(first), parts=parts, owners=owners)


def _describe_form(expert: list[Matrix]) -> tuple[object, ...]:
    return tuple(
        (m.format, m.group_size, m.layout, *(each and each.spec.dtype for each in m.stored[:2]))
        for m in expert
    )


def is_mixed(experts: Iterable[list[Matrix]]) -> bool:
    return len(set(map(_describe_form, experts))) > 1


def settle_each_form(
    found: dict[int, list[Matrix]], settle: Callable[[dict[int, list[Matrix]]], StoredExperts]
) -> StoredExperts:
    """`settle` takes experts of one form, by id."""
    forms = {number: _describe_form(expert) for number, expert in found.items()}
    kinds = [form for form, _ in Counter(forms.values()).most_common()]
    if len(kinds) == 1:
        return settle(found)
    groups = [{n: expert for n, expert in found.items() if forms[n] == kind} for kind in kinds]
    firsts = [next(iter(group.values())) for group in groups]
    for expert in firsts:
        for matrix, model in zip(expert, firsts[0], strict=True):
            check_biases(matrix, model)
    parts = list(map(settle, groups))
    return mix(parts[0], parts, list(map(kinds.index, forms.values())))
