"""Random layers, made in stored form so that the oracle's weights owe nothing to twinmoe."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import oracle
from harness import FLOAT_DTYPES, HOST
from twinmoe._packing import Stored


def spread(scales, group_size, columns):
    """Each weight's scale, in float32."""
    return np.repeat(scales.astype(np.float32), group_size or columns, axis=-1)[..., :columns]


def store_int4(steps):
    """Values from -8 to 7 as int32 words of eight fields, each value + 8, low field first."""
    fields = (steps + 8).astype(np.uint8)
    return (fields[..., 0::2] | fields[..., 1::2] << 4).view("<i4")


def load_int4(codes):
    pairs = codes.view(np.uint8)
    fields = np.stack([pairs & 15, pairs >> 4], axis=-1)
    return fields.reshape(*codes.shape[:-1], -1).astype(np.int8) - 8


def round_int4(weight, group_size):
    """The recipe of `quantize_experts`: values from -8 to 7, and their scales."""
    columns, wide = weight.shape[-1], weight.astype(np.float32)
    largest = np.maximum.reduceat(abs(wide), np.arange(0, columns, group_size or columns), axis=-1)
    scales = (largest / np.float32(7.5)).astype("f2" if weight.dtype == "f2" else "bfloat16")
    each = spread(scales, group_size, columns)
    steps = np.rint(np.divide(wide, each, out=np.zeros_like(wide), where=each > 0))
    return steps.clip(-8, 7).astype(np.int8), scales


def _random_int4(rng, shape, group_size, dtype, size):
    steps = rng.integers(-8, 8, shape, dtype=np.int8)
    groups = *shape[:-1], -(-shape[-1] // (group_size or shape[-1]))
    scales = (size / 4.6 * rng.uniform(0.5, 1.5, groups) * rng.choice([-1, 1], groups)).astype(
        dtype
    )
    return Stored(store_int4(steps), scales), steps * spread(scales, group_size, shape[-1])


def _random_unquantized(rng, shape, group_size, dtype, size):
    weight = (size * rng.standard_normal(shape, np.float32)).astype(dtype)
    return Stored(weight, None), weight.astype(np.float32)


class Format(NamedTuple):
    """`random` gives a matrix in stored form and its values, whose RMS is about `size`."""

    random: Callable
    group_sizes: tuple
    dtypes: tuple  # of the scales, or of the weights where there are none


FORMATS = {
    "int4": Format(_random_int4, (32, 64, 128, None), FLOAT_DTYPES),
    "unquantized": Format(_random_unquantized, (None,), FLOAT_DTYPES),
}


class Scheme(NamedTuple):
    format: str = "int4"
    group_size: int | None = 32
    dtype: str = "bfloat16"

    def __str__(self):
        return f"{self.format}-{self.group_size or 'row'}-{self.dtype}"


INT4 = Scheme()
SCHEMES = [
    Scheme(name, group_size, dtype)
    for name, format in FORMATS.items()
    for group_size in format.group_sizes
    for dtype in format.dtypes
]


@dataclass(repr=False)
class Layer:
    """`stored` and `values` hold gate, up and down."""

    scheme: Scheme
    stored: tuple
    values: tuple

    def pack(self, backend):
        _, intermediate, hidden = self.values[0].shape
        return backend.pack_experts(
            *self.stored,
            format=self.scheme.format,
            group_size=self.scheme.group_size,
            hidden_size=hidden,
            intermediate_size=intermediate,
        )

    @functools.cached_property
    def experts(self):
        """Packed on the host. test_packing.py shows that every back end packs the same bits."""
        return self.pack(HOST)

    def expected(self, x, ids, weights):
        return oracle.moe(x, *self.values, ids, weights)

    def inputs(self, tokens, top_k, dtype="bfloat16", seed=0):
        """x, ids that are distinct within a token, and weights."""
        rng = np.random.default_rng([seed, tokens])
        experts, _, hidden = self.values[0].shape
        return (
            rng.standard_normal((tokens, hidden), np.float32).astype(dtype),
            rng.random((tokens, experts)).argsort(axis=1)[:, :top_k].astype(np.int32),
            rng.uniform(0.1, 1, (tokens, top_k)).astype(np.float32),
        )


@functools.lru_cache(maxsize=8)
def random_layer(experts, hidden, intermediate, scheme=INT4, gains=(1, 1, 1), seed=0):
    """Each of gate, up and down multiplies the RMS of its input by about its gain."""
    rng = np.random.default_rng(seed)
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    matrices = [
        FORMATS[scheme.format].random(
            rng, (experts, *shape), scheme.group_size, scheme.dtype, gain / shape[1] ** 0.5
        )
        for shape, gain in zip(shapes, gains, strict=True)
    ]
    return Layer(scheme, *zip(*matrices, strict=True))
