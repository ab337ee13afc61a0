"""Quantizing with given scales, and requantizing weights that lie on the old ones."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support.harness import HOST, assert_same_bits, only, sanitized
from tests.support.layers import Scheme, random_layer
from twinmoe._weights import requantizing
from twinmoe._weights.formats import QUANTIZED_FORMATS
from twinmoe._weights.matrices import QuantizedMatrix

each_format = pytest.mark.parametrize("format", QUANTIZED_FORMATS)


def float_weights(seed=0, dtype="bfloat16"):
    """Gate and up have more rows than an FP8 block, and every matrix has padding."""
    rng = np.random.default_rng(seed)
    shapes = (2, 144, 80), (2, 144, 80), (2, 80, 144)
    return tuple(rng.normal(0, 0.1, shape).astype(dtype) for shape in shapes)


def quantize(backend, weights, format, **options):
    size = 32 if format in ("int4", "int4_asym", "fp8_block") else None
    return backend.quantize_experts(*weights, format, size, **options)


def requantize(backend, experts, weights, biases=(None,) * 3, scales=None):
    """As a module does, which casts what is new to the dtypes of the old."""
    new = backend.run(
        partial(requantizing.quantize_like, backend.frontend), experts, weights, biases, scales
    )
    assert new._down.scales.dtype == experts._down.scales.dtype
    return new


def as_matrices(experts):
    """What `unpack_experts` gives, in NumPy."""
    return tuple(
        QuantizedMatrix(
            each.codes,
            each.scales,
            zeros=each.zeros,
            global_scale=None if each.global_scales is None else each.global_scales[:, 0, 0],
            global_divisor=None if each.global_scales is None else each.global_scales[:, 0, 1],
        )
        for each in HOST.unpack(experts).values()
    )


def assert_same_weights(got, want):
    for a, b in zip(HOST.dequantize(got), HOST.dequantize(want), strict=True):
        np.testing.assert_array_equal(a, b)


@sanitized(dtype=["bfloat16"])
@only("torch", "emulated")
@each_format
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dequantized_weights_come_back(backend, format, dtype):
    experts = quantize(HOST, float_weights(), format)
    if (format, dtype) == ("int8_asym", "bfloat16"):
        dtype = "float16"  # as bfloat16 cannot tell its codes apart
    weights = tuple(weight.astype(dtype) for weight in HOST.dequantize(experts))
    assert_same_bits(requantize(backend, experts, weights), experts)


@only("torch")
@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("int4", 32, "float16"),
        Scheme("int4_asym", 64, "float32"),
        Scheme("int8", None, "float32"),
        Scheme("fp8", 32, "bfloat16"),
        Scheme("nvfp4", 16),
        Scheme("mxfp4", 32),
    ],
    ids=lambda scheme: scheme.format,
)
def test_codes_and_scales_of_no_recipe_come_back(backend, scheme):
    experts = random_layer(2, 208, 80, scheme).pack(HOST)
    assert_same_weights(requantize(backend, experts, HOST.dequantize(experts)), experts)


@only("torch", "emulated")
@each_format
def test_only_what_shares_a_changed_weights_scale_is_quantized_anew(backend, format):
    experts = quantize(HOST, float_weights(), format)
    gate, up, down = weights = HOST.dequantize(experts)
    up[1, 130, 40] += 0.0123
    span = {
        "fp8_block": np.s_[1, 128:, 32:64],
        "fp8_tensor": np.s_[1],
        "nvfp4": np.s_[1],
        **dict.fromkeys(("int8", "int8_asym", "fp8"), np.s_[1, 130]),
    }.get(format, np.s_[1, 130, 32:64])
    want, fresh = (gate.copy(), up.copy(), down), HOST.dequantize(quantize(HOST, weights, format))
    for index in (0, 1) if format == "nvfp4" else (1,):
        want[index][span] = fresh[index][span]
    assert_same_bits(HOST.dequantize(requantize(backend, experts, weights)), want)


@only("torch", "jax")
@pytest.mark.parametrize("orders", [None, "all"])
def test_new_nvfp4_weights_give_gate_and_up_one_global_scale(backend, orders):
    experts = random_layer(2, 128, 64, Scheme("nvfp4", 16), act_order=orders).pack(HOST)
    weights = HOST.dequantize(experts)
    weights[0][1] *= np.float32(1.3)
    gate, up, _ = as_matrices(requantize(backend, experts, weights))
    old_gate, old_up, _ = as_matrices(experts)
    largest = max(abs(each[1]).max() for each in weights[:2])
    for new, old in (gate, old_gate), (up, old_up):
        assert new.global_scale.tolist() == [old.global_scale[0], 1]
        assert new.global_divisor.tolist() == [old.global_divisor[0], np.float32(2688) / largest]


@only("torch", "jax")
@pytest.mark.parametrize("orders", ["up", "down", "all", "apart"])
def test_act_order_experts_keep_their_order_until_they_change(backend, orders):
    layer = random_layer(2, 128, 64, Scheme("int4_asym", 32), bias="float32", act_order=orders)
    experts = layer.pack(HOST)
    weights = tuple(weight.astype("bfloat16") for weight in HOST.dequantize(experts))
    weights[2][1, 3, 5] += 1
    biases = tuple(-bias for bias in layer.biases)
    new = requantize(backend, experts, weights, biases)
    plain = quantize(HOST, weights, "int4_asym")
    for got, old, fresh in zip(*map(HOST.dequantize, (new, experts, plain)), strict=True):
        assert_same_bits(got, np.stack([old[0], fresh[1]]))
    assert_same_bits(tuple(each.bias[..., 0] for each in HOST.unpack(new).values()), biases)


@only("torch", "emulated")
@each_format
def test_given_scales_stay_and_the_weights_take_the_nearest_code(backend, format):
    experts = quantize(HOST, float_weights(), format)
    grid, want = as_matrices(experts), HOST.dequantize(experts)
    near = tuple(weight * np.float32(1.001) for weight in want)
    assert_same_bits(quantize(backend, near, format, scales=grid), experts)
    other = quantize(HOST, float_weights(1), format)
    assert_same_weights(requantize(backend, other, near, scales=grid), experts)


@only("torch", "jax", "emulated")
@pytest.mark.parametrize(("format", "top"), [("int4", 7), ("int8", 127)])
def test_the_scales_of_quantization_aware_training(backend, format, top):
    weights = tuple(weight[:, :64, :64] for weight in float_weights())
    groups = [weight.astype(np.float32).reshape(2, 64, 2, 32) for weight in weights]
    scales = tuple((abs(each).max(-1) / np.float32(top)).astype("bfloat16") for each in groups)
    steps = [scale.astype(np.float32)[..., None] for scale in scales]
    want = [(np.rint(g / s).clip(-top - 1, top) * s) for g, s in zip(groups, steps, strict=True)]
    by_rule = backend.quantize_experts(*weights, format, 32, scales=top)
    np.testing.assert_array_equal(HOST.dequantize(by_rule), np.reshape(want, (3, 2, 64, 64)))
    assert_same_bits(backend.quantize_experts(*weights, format, 32, scales=scales), by_rule)
    usual = HOST.quantize_experts(*weights, format, 32)
    for given in top, scales:
        assert_same_weights(requantize(backend, usual, weights, scales=given), by_rule)


@only("torch", "emulated")
@pytest.mark.parametrize(("format", "low", "high"), [("int4", -8, 7), ("fp8", -448, 448)])
def test_given_scales_clip_and_hide_no_nan(backend, format, low, high):
    weight = np.zeros((1, 16, 16), np.float32)
    weight[0, :5, :3] = -1e4, 1e4, 1
    weight[0, 4, 5] = np.nan
    scales = np.ones((1, 16, 1), np.float32)
    scales[0, :4, 0] = 0.5, -0.5, 0, 1e-42
    experts = backend.quantize_experts(*[weight] * 3, format, scales=(scales,) * 3)
    got = HOST.dequantize(experts)[2][0]
    want = [[low / 2, high / 2, 1], [-high / 2, -low / 2, 1], [0, 0, 0], [0, 0, 0]]
    np.testing.assert_array_equal(got[:4, :3], want)
    assert np.isnan(got[4]).all()


@only("torch")
def test_wrong_scales_are_named(backend):
    weights = float_weights()
    gate, up, down = grid = as_matrices(quantize(HOST, weights, "int4_asym"))
    arrays = tuple(matrix.scales for matrix in grid)
    order = np.zeros((2, 144), np.int32)
    for format, scales, message in [
        ("int4_asym", 7, "a number only for int4 and int8, not for int4_asym"),
        ("int4", 0, "finite number from 1 on"),
        ("int4", np.nan, "finite number from 1 on"),
        ("int4", arrays[:2], "tuple of gate's, up's and down's"),
        ("int4", (*arrays[:2], None), r"scales\[2\] must be given"),
        ("int4", arrays[::-1], r"scales\[0\].scales must have shape \[2, 144, 3\]"),
        ("int4", (arrays[0].astype("float32"), *arrays[1:]), "must have the dtype of"),
        ("int4", grid, r"scales\[0\].zeros must be None"),
        ("int4_asym", arrays, r"scales\[0\].zeros must be given"),
        ("int4_asym", (gate, replace(up, zeros=up.zeros + 9), down), "from 0 to 15"),
        ("int4_asym", (gate, up, replace(down, order=order)), "no order"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            quantize(backend, weights, format, scales=scales)
