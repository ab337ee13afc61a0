"""Fingerprints of a checkpoint's experts, from about a kilobyte of each matrix.

They are of values, so they do not depend on how a copy names, stacks or shards its tensors.
"""

import zlib
from collections.abc import Callable, Sequence

from twinmoe._checkpoints.matrix import Matrix
from twinmoe._checkpoints.safetensors import keeping_files_open
from twinmoe._checkpoints.sources import Source, View, read, window

# Gives an expert's matrices by its id, or None if that would take a download.
FindExpert = Callable[[int], Sequence[Matrix] | None]

_CODES = 256
_SCALES = 4
_SCALES_EVERY = 16  # experts, since some scales are computed whole for any part of them


def _sample(source: Source, count: int) -> bytes:
    """From the start of the middle row."""
    middle = source.spec.shape[0] // 2
    if isinstance(source, View):  # in fewer steps
        return read(source.entry(middle).window(0, slice(count))).tobytes()
    return read(window(window(source, 0, slice(middle, middle + 1)), 1, slice(count))).tobytes()


def _fingerprint(number: int, matrices: Sequence[Matrix]) -> int:
    samples = []
    for matrix in matrices:
        codes = matrix.stored.codes
        if isinstance(codes, View) and codes.strides[0] < codes.strides[-1]:
            codes = codes.transpose()  # so that the sample is one read
        samples.append(_sample(codes, _CODES))
    if number % _SCALES_EVERY == 0 and (scales := matrices[-1].stored.scales):
        samples.append(_sample(scales, _SCALES))
    return zlib.crc32(b"".join(samples)) % (2**31 - 1) + 1


@keeping_files_open()
def read_fingerprints(find_expert: FindExpert, count: int) -> list[int]:
    """Of every expert of a layer, with 0 for those that cannot be read."""
    fingerprints = []
    for number in range(count):
        try:
            matrices = find_expert(number)
            fingerprints.append(_fingerprint(number, matrices) if matrices else 0)
        except (OSError, ValueError):  # a rank loads without the others' files
            fingerprints.append(0)
    return fingerprints
