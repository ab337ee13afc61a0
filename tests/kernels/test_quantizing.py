"""`quantize_experts` and `quantize_weight` follow their recipes to the bit, on every device."""

import numpy as np
import pytest

from tests.support import oracle, recipes
from tests.support.harness import FLOAT_DTYPES, HOST, assert_close, assert_same_bits, only
from tests.support.layers import Scheme, random_layer
from tests.support.storage import E2M1, E4M3, decode
from twinmoe._weights.formats import FORMATS, QUANTIZED_FORMATS

each_format = pytest.mark.parametrize("format", QUANTIZED_FORMATS)
# What each loses of normal weights. For int4, steps of 2.4 / 7.5 standard deviations leave 9%.
LOSSES = {"int4": 0.1, "int8": 0.007, "fp8": 0.03, "nvfp4": 0.1, "mxfp4": 0.125}


def float_weights(dtype):
    """Down has more rows than an FP8 block."""
    layer = random_layer(2, 208, 80, Scheme("unquantized", None, "float32"))
    return tuple(weight.astype(dtype) for weight in layer.values)


def by_recipe(weight, format, group_size):
    group_size = group_size or FORMATS[format].group_sizes[0]
    return decode(recipes.quantize(weight, format, group_size), format, group_size)


def check_recipe(backend, weights, format, group_size=None):
    experts = backend.quantize_experts(*weights, format, group_size)
    assert experts.format == format
    assert experts.group_size == (group_size or FORMATS[format].group_sizes[0])
    assert_same_bits(experts, HOST.quantize_experts(*weights, format, group_size))
    values = HOST.dequantize(experts)
    want = [by_recipe(weight, format, group_size) for weight in weights]
    if format == "nvfp4":  # whose gate and up share their global scale
        want[:2] = np.split(by_recipe(np.concatenate(weights[:2], 1), format, group_size), 2, 1)
    for got, each in zip(values, want, strict=True):
        np.testing.assert_array_equal(got, each)
    return experts, values


def check_quantized_layer(backend, format):
    weights = float_weights("bfloat16")
    experts, values = check_recipe(backend, weights, format, 32 if "int" in format else None)
    assert (experts.num_experts, experts.hidden_size, experts.intermediate_size) == (2, 208, 80)
    loss = LOSSES[format.split("_")[0]]
    assert all(oracle.relative_error(*pair) < loss for pair in zip(values, weights, strict=True))
    x, ids, routing = random_layer(2, 208, 80).inputs(5, 2)
    assert_close(backend.moe(x, experts, ids, routing), oracle.moe(x, *values, ids, routing))


@only("torch", "emulated")
@each_format
def test_quantized_layer(backend, format):
    check_quantized_layer(backend, format)


@only("jax")
@pytest.mark.parametrize("format", ["int4", "int8_asym", "nvfp4"])
def test_quantized_layer_in_jax(backend, format):
    check_quantized_layer(backend, format)


@only("guarded", "emulated")
@each_format
def test_recipe(backend, format):
    for dtype in FLOAT_DTYPES:
        check_recipe(backend, float_weights(dtype), format)


@only("guarded", "emulated")
@each_format
def test_quantize_weight_in_every_group_size(backend, format):
    rng = np.random.default_rng(0)
    for index, group_size in enumerate(FORMATS[format].group_sizes):
        shape = 144 if format == "fp8_block" else 32, (group_size or 128) + 80
        values = rng.normal(rng.normal(size=(shape[0], 1)), size=shape)
        values = values.astype(FLOAT_DTYPES[index % 3])
        weight = backend.quantize_weight(values, format, group_size)
        assert (weight.format, weight.group_size) == (format, group_size)
        assert_same_bits(weight, HOST.quantize_weight(values, format, group_size))
        want = by_recipe(values[None], format, group_size)[0]
        np.testing.assert_array_equal(HOST.dequantize(weight), want)


@pytest.mark.parametrize("hidden_act", ["swiglu_oai", "relu2"])
def test_biases_and_options_are_kept(backend, hidden_act):
    options = {"hidden_act": hidden_act, "weight_inputs": True}
    options["clamp"] = None if hidden_act == "relu2" else 1
    layer = random_layer(2, 80, 48, bias="float16", **options)
    biases = dict(zip(("gate_bias", "up_bias", "down_bias"), layer.biases, strict=True))
    experts = backend.quantize_experts(*layer.values, "int8", **biases, **options)
    values = [w if w is None else by_recipe(w, "int8", None) for w in layer.values]
    assert_same_bits(backend.dequantize(experts), HOST.dequantize(experts))
    x, ids, weights = layer.inputs(5, 2)
    want = oracle.moe(x, *values, ids, weights, layer.biases, **options)
    assert_close(backend.moe(x, experts, ids, weights), want)


def test_quantize_weight_keeps_the_bias(backend):
    layer = random_layer(2, 80, 48, bias="float32")
    values, bias, x = layer.values[1][0], layer.biases[1][0], layer.inputs(5, 1)[0]
    y = backend.linear(x, backend.quantize_weight(values, "fp8", bias=bias))
    assert_close(y, oracle.linear(x, by_recipe(values[None], "fp8", None)[0], bias), narrowings=1)


@only("torch", "emulated")
def test_halves_round_to_even(backend):
    weight = np.tile(np.arange(-7.5, 8, dtype=np.float32), (1, 16, 1))
    _, (gate, _, _) = check_recipe(backend, (weight,) * 3, "int4")
    assert gate[0, 0].tolist() == [-8, -6, -6, -4, -4, -2, -2, 0, 0, 2, 2, 4, 4, 6, 6, 7]


@only("torch", "emulated")
@pytest.mark.parametrize(("format", "grid"), [("fp8", E4M3[:127]), ("mxfp4", E2M1[:8])], ids="84")
def test_halves_round_to_even_codes(backend, format, grid):
    """A row holds a midpoint, its neighbours, and the largest value to make its scale 1."""
    middle, lower = (grid[:-1] + grid[1:]) / 2, np.arange(len(grid) - 1)
    weight = np.full((128, 16), grid[-1])
    weight[lower, :4] = np.c_[middle, -middle, np.nextafter(middle, 0), np.nextafter(middle, 999)]
    even = grid[lower + lower % 2]
    got = backend.dequantize(backend.quantize_weight(weight, format))
    np.testing.assert_array_equal(got[lower, :4], np.c_[even, -even, grid[:-1], grid[1:]])


@only("torch", "emulated")
@each_format
def test_zero_and_extreme_groups(backend, format):
    for dtype in FLOAT_DTYPES:
        gate, up, down = (w.astype(np.float32) for w in float_weights(dtype))
        gate[0, 0, :32] = gate[1] = down[0, :, 64:] = 0
        down[1, 0], down[1, 1] = abs(down[1, 0]), -abs(down[1, 1])
        # Scales that narrow to zero, to subnormals and to large numbers.
        factors = (1e-6, 1e-4, 2e5) if dtype == "float16" else (1e-40, 1e-38, 1e38)
        up[0, :3] *= np.array(factors, np.float32)[:, None]
        weights = tuple(w.astype(dtype) for w in (gate, up, down))
        _, values = check_recipe(backend, weights, format, 32 if "int" in format else None)
        assert all(np.isfinite(v).all() for v in values)
        assert not values[0][1].any()


@only("torch", "emulated")
@each_format
def test_weight_that_is_not_finite_spoils_what_shares_its_scale(backend, format):
    group_size = None if format in ("nvfp4", "fp8_tensor") else 32
    spans = {"nvfp4": np.s_[1], "fp8_tensor": np.s_[1], "fp8_block": np.s_[1, :128, 32:64]}
    gate, up, down = float_weights("float32")
    want = by_recipe(down, format, group_size)
    want[spans.get(format, np.s_[1, 5, 32:64])] = np.nan
    for down[1, 5, 40] in np.nan, np.inf, -np.inf:
        got = backend.dequantize(backend.quantize_experts(gate, up, down, format, group_size))[2]
        np.testing.assert_array_equal(np.where(np.isfinite(got), got, np.nan), want)
