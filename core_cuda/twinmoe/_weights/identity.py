"""Which experts these are, so that ranks can tell whether they hold one layer between them.

`Experts._identity` is int32 [E, 6], with a row for each expert:

    origin       a hash of the router's weight, the experts' stored form and any tensor shard
    layer + 1
    number + 1   the expert's id in the checkpoint
    count        of the layer's experts, plus `_CUT` for each other tensor shard of them
    fingerprint  a hash of a sample of its weights, in 31 bits
    total        a sum of the layer's fingerprints, or 0; see `_add_up`

An expert that was not loaded has only a fingerprint, and may be any. `Experts.placed` negates a
row, which frees its number and count. csrc/expert_parallel/statement.h reads the rows on the
device.

They are an array, and not static fields, so that they follow the experts through a tree map, and
so that all layers share one compiled program.
"""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmoe._weights import IDENTITY_WORDS, Block

Identity = NDArray[np.int32]

_ORIGIN, _LAYER, _NUMBER, _COUNT, _FINGERPRINT, _TOTAL = range(IDENTITY_WORDS)
_CUT, _MOST_CUTS = 1 << 16, 1 << 15
_PARTIAL, _PARTIAL_SUMS = 1 << 30, 1 << 15  # as `Total` in statement.h has them


def identify(layer: int, numbers: Sequence[int], count: int) -> Identity:
    return np.array([(1, layer + 1, number + 1, count, 0, 0) for number in numbers], np.int32)


def stamp(identity: Identity, data: bytes) -> Identity:
    """Hashes `data` into the origin."""
    digest = hashlib.sha256(identity[0, _ORIGIN].tobytes() + data).digest()
    stamped = identity.copy()
    stamped[:, _ORIGIN] = int.from_bytes(digest) % (2**31 - 1) + 1
    return stamped


def _add_up(of_layer: Sequence[int], common: Sequence[int]) -> int:
    """Of all experts if all are known, or else of the `common` ones, under a hash of their ids."""
    if all(of_layer):
        return sum(of_layer) % _PARTIAL
    known = [of_layer[number] for number in common]
    if not known or not all(known):
        return 0
    which = zlib.crc32(repr(common).encode()) % _PARTIAL_SUMS
    return _PARTIAL + which * _PARTIAL_SUMS + sum(known) % _PARTIAL_SUMS


def add_fingerprints(identity: Identity, of_layer: Sequence[int], common: list[int]) -> Identity:
    """`of_layer` has every expert's, or 0 where it is unknown. Every rank can read the `common`."""
    marked = identity.copy()
    marked[:, _FINGERPRINT] = np.take(of_layer, identity[:, _NUMBER] - 1)
    marked[:, _TOTAL] = _add_up(of_layer, common)
    return marked


def cut(identity: Identity, rank: int, world: int) -> Identity:
    """That of a tensor shard."""
    shard = stamp(identity, f"{rank}/{world}".encode())
    shard[:, _COUNT] += _CUT * (min(world, _MOST_CUTS) - 1)
    return shard


def check_tensor_shards(identities: Sequence[Identity], world: int) -> None:
    """Those that are known of `world` ranks, which are to sum their outputs."""
    # `placed(layer=n)` leaves one number in all of a row, and quantizing only a fingerprint.
    rows = [abs(each) for each in identities if np.ptp(each, axis=1).all()]
    alike = [_LAYER, _NUMBER, _FINGERPRINT]
    for rank, own in enumerate(rows):
        if not own[:, _ORIGIN].any():
            continue
        if (cuts := own[0, _COUNT] // _CUT + 1) != min(world, _MOST_CUTS):
            raise ValueError(
                f"rank {rank} of tensor_group holds 1/{cuts} of the channels, not 1/{world}; give "
                "load_block a tensor_shard"
            )
        if not np.array_equal(own[:, alike], rows[0][:, alike]):
            raise ValueError(f"rank {rank} of tensor_group holds other experts than rank 0")
    if len({own[:, [_ORIGIN, _FINGERPRINT]].tobytes() for own in rows}) < len(rows):
        raise ValueError("two ranks of tensor_group hold the same channels")


def holds_all(block: Block[Any]) -> bool:
    """Whether it has every expert that its router can choose. Layers may be stacked."""
    if block.router is None:  # the model keeps its own
        return True
    return bool(block.router.weight.shape[:-1] == block.experts._identity.shape[:-1])


def is_whole(identity: Identity) -> bool:
    """Whether nothing marks these as one rank's own: they are a layer in order, or unknown."""
    count = len(identity)
    in_order = (identity[:, _NUMBER] == np.arange(1, count + 1)) & (identity[:, _COUNT] == count)
    return bool(in_order.all() or not identity[:, _ORIGIN].any())
