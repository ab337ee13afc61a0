"""Makes `MixedExperts`, and takes them apart.

Their parts hold fewer experts than the layer, in an order that the maps refer to. So each of a
part's arrays lies behind an extra axis of one entry: a tree map that reorders axis 0 then moves the
maps alone, and any that cuts or gathers it changes a shape, which `list_parts` refuses.

A map means nothing beside another layer's parts, and writing array by array can put it there. So
the parts have a seal, and each expert carries a copy that moves with its entries of the maps.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmoe._specs import Spec, check_type
from twinmoe._weights import IDENTITY_WORDS, Array, Block, Experts, Lora, MixedExperts
from twinmoe._weights.trees import map_arrays, map_named


class Part(NamedTuple):
    experts: Experts[Any]
    expert_map: Any


def make_map(owners: Sequence[int], part: int) -> NDArray[np.int32]:
    own = np.equal(owners, part)
    return np.where(own, own.cumsum() - 1, -1).astype(np.int32)


def _reshape_parts(tree: Any, old: int, new: tuple[int, ...]) -> Any:
    """Replaces `old` axes by `new` ones, after any of stacked layers."""
    if isinstance(tree, Block):
        return replace(tree, experts=_reshape_parts(tree.experts, old, new))
    if not isinstance(tree, MixedExperts):
        return tree
    depth = len(tree._identity.shape) - 2

    def reshape(array: Any) -> Any:
        shape = *array.shape[:depth], *new, *array.shape[depth + old :]
        return Spec(shape, array.dtype) if isinstance(array, Spec) else array.reshape(shape)

    return replace(tree, _parts=map_arrays(reshape, tree._parts))


def open_parts(tree: Any) -> Any:
    """Any weights, with the parts of `MixedExperts` as ordinary `Experts`."""
    return _reshape_parts(tree, 1, ())


def close_parts(tree: Any) -> Any:
    """Undoes `open_parts`."""
    return _reshape_parts(tree, 0, (1,))


def hash_parts(identities: Iterable[Any]) -> Any:
    """Of their fingerprints in order, in 31 bits, whatever width sums have."""
    return sum(each.reshape(-1).cumsum(0).sum() for each in identities) & (2**31 - 1)


def _is_intact(mixed: MixedExperts[Any]) -> Any:
    return (mixed._map_seals == mixed._seal).all()


def check_intact(mixed: MixedExperts[Any]) -> None:
    """Waits for the device."""
    if not _is_intact(mixed):
        raise ValueError(
            "experts in mixed formats were overwritten in part by another layer's; load them again"
        )


def spoil_unless_intact(mixed: MixedExperts[Any], result: Any) -> Any:
    """Gives NaN and Inf where `check_intact` would raise, so that nothing waits."""
    return result if isinstance(result, Spec) else result / _is_intact(mixed)


def sign(mixed: MixedExperts[Any]) -> MixedExperts[Any]:
    """Gives its tree a structure of its own, so that a tree map over two layers fails at once."""
    check_intact(mixed)
    digest = int(hash_parts(part._identity for part in mixed._parts))
    return replace(mixed, _signature=f"mixed formats {digest:08x}, which join no other experts")


def sign_again(is_concrete: Callable[[Any], bool], block: Block[Any]) -> Block[Any]:
    """For a module's block, whose arrays may have been overwritten."""
    experts: Any = block.experts
    if not isinstance(experts, MixedExperts) or not is_concrete(experts._identity):
        return block
    signed: Any = sign(experts)
    return replace(block, experts=signed)


def list_parts(mixed: MixedExperts[Any]) -> list[Part]:
    shapes = [tuple(part._identity.shape) for part in mixed._parts]
    whole = all(len(shape) == 3 and shape[0] == 1 for shape in shapes)
    if not whole or tuple(mixed._identity.shape) != (sum([s[1] for s in shapes]), IDENTITY_WORDS):
        raise ValueError(
            "experts in mixed formats cannot be sliced, gathered or stacked; to shard them, give "
            "load_block a shard"
        )
    for part in mixed._parts:
        for name in "hidden_act", "clamp", "weight_inputs":
            if getattr(part, name) != getattr(mixed, name):
                raise ValueError(f"the {name} of experts in mixed formats cannot be replaced")
    return list(map(Part, open_parts(mixed)._parts, mixed._maps))


def match_ids(part: Part) -> Any:
    """[its experts, the layer's], with a 1 where an id means that expert."""
    places = (part.expert_map * 0 + 1).cumsum(0)[: part.experts.num_experts] - 1
    return (part.expert_map == places[:, None]) * 1


def take_part(lora: Lora[Any], part: Part) -> Lora[Any]:
    """The adapters of a part's experts, from those of the layer's."""
    check_type("lora", lora, Lora)
    ids = match_ids(part).argmax(1)

    def take(name: str, array: Any) -> Any:
        if (count := len(array)) != len(part.expert_map):
            raise ValueError(f"lora.{name} must hold {len(part.expert_map)} experts, not {count}")
        return array[ids]

    taken: Lora[Any] = map_named(take, lora)
    return taken


def list_ids(expert_map: NDArray[Any], count: int) -> list[int]:
    """The id of each of a part's `count` experts."""
    ids = np.flatnonzero(expert_map >= 0)
    if sorted(expert_map[ids]) != list(range(count)):
        raise ValueError("experts in mixed formats cannot be saved once one has replaced another")
    listed: list[int] = ids[np.argsort(expert_map[ids])].tolist()
    return listed


def join_parts(
    concatenate: Callable[[list[Array]], Array], mixed: MixedExperts[Any], arrays: Sequence[Any]
) -> Array:
    """An array with the expert on axis 0, from one for each part."""
    joined: Any = concatenate(list(arrays))
    starts = accumulate(map(len, arrays[:-1]), initial=0)
    places = sum((own >= 0) * (own + start) for own, start in zip(mixed._maps, starts, strict=True))
    in_order: Array = spoil_unless_intact(mixed, joined[places])
    return in_order
