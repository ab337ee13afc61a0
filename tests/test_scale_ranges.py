"""Hopper keeps sums in units that follow the scales, and no range of scales or tokens may show it.

Long groups rescale the sums. From 48 rows to an expert, short ones go into float16 weights, and
from 64 those that cannot rescale the sums too.
"""

from dataclasses import replace

import numpy as np
import pytest

from harness import assert_same_bits, each_dtype, only
from layers import INT4, INT4_ASYM, Layer, Scheme, random_layer
from storage import to_words
from twinmoe._packing import Stored

pytestmark = only("guarded", "emulated-hopper")
TOKENS = 70
SCHEMES = [INT4, Scheme("int4", 64), Scheme("int4", 128), Scheme("int4_asym", 32), INT4_ASYM]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def with_scales(layer, change):
    stored = (m._replace(scales=change(m.scales).astype("bfloat16")) for m in layer.stored)
    return replace(layer, stored=tuple(stored))


def rising(scales):
    return scales * 2.0 ** np.linspace(-60, 0, scales.shape[-1])


CHANGES = {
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
    for tokens in 3, TOKENS:
        layer.check(backend, *layer.inputs(tokens, 1, dtype), batch_invariant=tokens < TOKENS)


@pytest.mark.parametrize("scale", [np.nan, np.inf])
@each_scheme
def test_a_broken_scale_is_not_hidden(backend, scheme, scale):
    plain = random_layer(1, 64, 400, scheme)
    gate, up, down = plain.stored
    scales = down.scales.copy()
    scales[0, 5, 1] = scale
    with np.errstate(invalid="ignore"):
        experts = replace(plain, stored=(gate, up, down._replace(scales=scales))).experts
    x, ids, weights = plain.inputs(TOKENS, 1)
    finite = np.isfinite(backend.moe(x, experts, ids, weights).astype(np.float32))
    assert (finite == (np.arange(64) != 5)).all()


@pytest.mark.parametrize("act_order", [None, "all", "apart"])
@pytest.mark.parametrize("weight_inputs", [False, True])
@pytest.mark.parametrize("scheme", [INT4, INT4_ASYM], ids=str)
def test_tokens_beyond_float16(backend, scheme, weight_inputs, act_order):
    layer = random_layer(2, 144, 80, scheme, weight_inputs=weight_inputs, act_order=act_order)
    x, ids, weights = layer.inputs(TOKENS, 2, "float32")
    x *= 2 ** np.linspace(-40, 40, TOKENS, dtype=np.float32)[:, None]
    x[3], ids[5, 0] = 0, -1
    layer.check(backend, x.astype("bfloat16"), ids, weights)


@pytest.mark.parametrize(("hidden", "intermediate"), [(8272, 32), (32, 8272)])
def test_rows_longer_than_registers_hold(backend, hidden, intermediate):
    layer = random_layer(1, hidden, intermediate)
    x, ids, weights = layer.inputs(TOKENS, 1)
    x[:, -1] = 64
    layer.check(backend, x, ids, weights)


@pytest.mark.parametrize(("dtype", "steps"), [("bfloat16", 128), ("float16", 1024)])
def test_no_weight_is_rounded(backend, dtype, steps):
    """7 times the two largest significands nearly cancel. Rounded, they would differ by 8 steps."""
    codes, scales = np.full((1, 64, 64), 8, np.uint8), np.ones((1, 64, 2), dtype)
    up_codes, up_scales = codes.copy(), scales.copy()
    up_codes[..., [0, 32]], up_scales[...] = (8 + 7, 8 - 7), (2 - 1 / steps, 2 - 2 / steps)
    codes[..., 0] = 8 + 1
    up, down = Stored(to_words(up_codes, 4), up_scales), Stored(to_words(codes, 4), scales)
    layer = Layer(Scheme(dtype=dtype), (None, up, down), {"hidden_act": "relu2"})
    x, routing = np.ones((TOKENS, 64), "bfloat16"), np.zeros((TOKENS, 1), np.int32)
    y = backend.moe(x, layer.experts, routing, np.ones((TOKENS, 1), np.float32))
    assert_same_bits(y, np.full_like(x, (7 / steps) ** 2))
