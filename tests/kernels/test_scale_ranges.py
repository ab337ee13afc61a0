"""Hopper keeps sums in units that follow the scales, and no range of scales or tokens may show it.

Long groups rescale the sums. From 48 rows to an expert, or 56 with zero points, short ones go into
float16 weights, and from 64 those that cannot rescale the sums too.
"""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.harness import assert_same_bits, each_dtype, only
from tests.support.layers import INT4, INT4_ASYM, Layer, Scheme, random_layer
from tests.support.storage import to_fields, to_words
from tests.support.uneven_scales import late_small, with_scales
from twinmoe._weights.packing import Stored

pytestmark = only("guarded", "emulated-hopper")
TOKENS = 97
# The tokens choose the tile, and the rows of them that are routed its loop. All but the last have
# their own way to fold scales that lie close together.
HEIGHTS = (50, 50), (90, 90), (TOKENS, 50), (TOKENS, TOKENS)
each_height = pytest.mark.parametrize(("tokens", "rows"), HEIGHTS)
SCHEMES = [INT4, Scheme("int4", 64), Scheme("int4", 128), Scheme("int4_asym", 32), INT4_ASYM]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def rising(scales):
    return scales * 2.0 ** np.linspace(-60, 0, scales.shape[-1])


CHANGES = {
    "late and small": late_small,
    "rising": rising,
    "falling": lambda scales: rising(scales)[..., ::-1],
    "zero at first": lambda scales: scales * (np.arange(scales.shape[-1]) > 1),
    "zero between": lambda scales: scales * (np.arange(scales.shape[-1]) % 2),
    "rows apart": lambda scales: scales * 2.0 ** (np.arange(scales.shape[-2]) % 7 * -9)[:, None],
}


@each_dtype
@pytest.mark.parametrize("change", CHANGES)
@each_scheme
def test_uneven_scales(backend, scheme, change, dtype):
    layer = with_scales(random_layer(1, 464, 400, scheme), CHANGES[change])
    for tokens, rows in (3, 3), *HEIGHTS:
        x, ids, weights = layer.inputs(tokens, 1, dtype)
        ids[rows:] = -1
        layer.check(backend, x, ids, weights, batch_invariant=tokens == 3)


@each_dtype
def test_every_width_of_close_scales(backend, dtype):
    """The last expert lifts the mean to that of 256x112, whose small widths are 8 apart."""
    load = 16, 17, 24, 25, 32, 33, 40, 41, 48, 49, 56, 57, 64, 65, 81, 540
    layer = with_scales(random_layer(len(load), 384, 256), late_small)
    layer.check(backend, *layer.loaded_inputs(load, dtype))


@pytest.mark.parametrize("scale", [np.nan, np.inf])
@each_height
@each_scheme
def test_a_broken_scale_is_not_hidden(backend, scheme, tokens, rows, scale):
    plain = random_layer(1, 64, 400, scheme)
    gate, up, down = plain.stored
    scales = down.scales.copy()
    scales[0, 5, 1] = scale
    with np.errstate(invalid="ignore"):
        experts = replace(plain, stored=(gate, up, down._replace(scales=scales))).experts
    x, ids, weights = plain.inputs(tokens, 1)
    ids[rows:] = -1
    finite = np.isfinite(backend.moe(x, experts, ids, weights)[:rows].astype(np.float32))
    assert (finite == (np.arange(64) != 5)).all()


@pytest.mark.parametrize("act_order", [None, "all", "apart"])
@pytest.mark.parametrize("weight_inputs", [False, True])
@pytest.mark.parametrize("scheme", [INT4, INT4_ASYM, Scheme("int4_asym")], ids=str)
def test_tokens_beyond_float16(backend, scheme, weight_inputs, act_order):
    layer = random_layer(2, 144, 80, scheme, weight_inputs=weight_inputs, act_order=act_order)
    x, ids, weights = layer.inputs(TOKENS, 2, "float32")
    x *= 2 ** np.linspace(-40, 40, TOKENS, dtype=np.float32)[:, None]
    x[3], ids[5, 0] = 0, -1
    layer.check(backend, x.astype("bfloat16"), ids, weights)


@pytest.mark.parametrize(("hidden", "intermediate"), [(8272, 32), (32, 8272)])
@pytest.mark.parametrize("format", ["int4", "int4_asym"])
def test_rows_longer_than_registers_hold(backend, format, hidden, intermediate):
    layer = random_layer(1, hidden, intermediate, Scheme(format))
    x, ids, weights = layer.inputs(TOKENS, 1)
    x[:, -1] = 64
    layer.check(backend, x, ids, weights)


def run_on_ones(backend, scheme, up, down, tokens, rows):
    experts = Layer(scheme, (None, up, down), {"hidden_act": "relu2"}).experts
    x, routing = np.ones((tokens, experts.hidden_size), "bfloat16"), np.zeros((tokens, 1), np.int32)
    routing[rows:] = -1
    return backend.moe(x, experts, routing, np.ones((tokens, 1), np.float32))[:rows]


@each_height
@pytest.mark.parametrize(("dtype", "steps"), [("bfloat16", 128), ("float16", 1024)])
def test_no_weight_is_rounded(backend, dtype, steps, tokens, rows):
    """7 times the two largest significands nearly cancel. Rounded, they would differ by 8 steps."""
    codes, scales = np.full((1, 64, 64), 8, np.uint8), np.ones((1, 64, 2), dtype)
    up_codes, up_scales = codes.copy(), scales.copy()
    up_codes[..., [0, 32]], up_scales[...] = (8 + 7, 8 - 7), (2 - 1 / steps, 2 - 2 / steps)
    codes[..., 0] = 8 + 1
    up, down = Stored(to_words(up_codes, 4), up_scales), Stored(to_words(codes, 4), scales)
    y = run_on_ones(backend, Scheme(dtype=dtype), up, down, tokens, rows)
    assert_same_bits(y, np.full((rows, 64), (7 / steps) ** 2, "bfloat16"))


@each_height
@pytest.mark.parametrize("zero", [0, 15])
def test_no_weight_is_rounded_beside_a_zero_point(backend, zero, tokens, rows):
    """15 times these significands has 12 bits, which is one more than float16 holds."""
    zeros, scales = np.full((1, 64, 2), zero, np.uint8), np.ones((1, 64, 2), "bfloat16")
    codes = zeros.repeat(32, axis=2)
    up_codes, up_scales = codes.copy(), scales.copy()
    up_codes[..., [0, 32]] = 15 - zero
    up_scales[...] = np.array([255, -254]) / 128 * (-1 if zero else 1)
    codes[..., 0], scales[..., 0] = zero + (-1 if zero else 1), -1 if zero else 1
    up, down = (
        Stored(to_words(up_codes, 4), up_scales, zeros),
        Stored(to_words(codes, 4), scales, zeros),
    )
    y = run_on_ones(backend, Scheme("int4_asym"), up, down, tokens, rows)
    assert_same_bits(y, np.full((rows, 64), (15 / 128) ** 2, "bfloat16"))


@each_height
def test_an_outlier_that_meets_a_zero_point_leaves_no_trace(backend, tokens, rows):
    """Folded scales multiply it by code - 8, and take that off again with its group's sum."""

    def with_zero_weights(matrix):
        fields = to_fields(matrix.codes, 4)
        fields[..., 7] = matrix.zeros[..., 0]
        return matrix._replace(codes=to_words(fields, 4))

    plain = random_layer(1, 272, 80, Scheme("int4_asym"))
    layer = replace(plain, stored=(*map(with_zero_weights, plain.stored[:2]), plain.stored[2]))
    x, ids, weights = layer.inputs(tokens, 1)
    ids[rows:] = -1
    x[:, 7] = 2**12
    layer.check(backend, x, ids, weights)


@each_height
@pytest.mark.parametrize("large_group", [0, 5, 11], ids=["before", "beside", "after"])
def test_small_scales_keep_every_bit(backend, large_group, tokens, rows):
    """Each 16 rows of down have the pair above further below their largest scale, to 2^-20."""
    powers = 2.0 ** -np.arange(21).repeat(16)
    hidden, intermediate = len(powers), 384
    up_codes = np.full((1, intermediate, hidden), 8, np.uint8)
    up_codes[..., 0] = 8 + 1
    up = Stored(to_words(up_codes, 4), np.ones((1, intermediate, 11), "bfloat16"))
    codes = np.full((1, hidden, intermediate), 8, np.uint8)
    codes[..., [4 * 32, 6 * 32]] = 8 + 7, 8 - 7
    scales = powers[None, :, None].repeat(12, axis=2)
    scales[..., [4, 6]] *= 2 - 1 / 128, 2 - 2 / 128
    scales[..., large_group] = 1
    down = Stored(to_words(codes, 4), scales.astype("bfloat16"))
    y = run_on_ones(backend, INT4, up, down, tokens, rows)
    assert_same_bits(y, np.tile(7 / 128 * powers, (rows, 1)).astype("bfloat16"))
