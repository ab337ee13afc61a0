"""Packing loses nothing, and `quantize_experts` follows its recipe to the bit."""

import numpy as np
import pytest

import oracle
from harness import FLOAT_DTYPES, HOST, assert_close, assert_same_bits, leaves, only
from layers import FORMATS, INT4, SCHEMES, Scheme, random_layer, round_int4, spread


def check_round_trip(backend, layer):
    experts = layer.pack(backend)
    assert_same_bits(experts, layer.experts)
    assert_same_bits(backend.dequantize(experts), layer.values)


@pytest.mark.parametrize("scheme", [INT4, Scheme("unquantized", None, "float16")], ids=str)
def test_round_trip(backend, scheme):
    check_round_trip(backend, random_layer(3, 144, 80, scheme))


@only("guarded", "emulated")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_round_trip_of_every_scheme(backend, scheme):
    for hidden, intermediate in (16, 16), (128, 64), (208, 144):
        check_round_trip(backend, random_layer(2, hidden, intermediate, scheme))


@only("torch", "emulated")
@pytest.mark.parametrize(("dtype", "gain"), [("bfloat16", 1e-37), ("float16", 1e-5)])
def test_subnormal_scales_survive(backend, dtype, gain):
    check_round_trip(backend, random_layer(1, 64, 64, Scheme(dtype=dtype), (gain,) * 3))


def test_packed_size_is_the_stored_size():
    layer = random_layer(3, 256, 128)
    packed, stored = leaves(layer.experts), leaves(layer.stored)
    assert sum(a.nbytes for a in packed) == sum(a.nbytes for a in stored)
    assert {len(a) for a in packed} == {layer.experts.num_experts} == {3}


def float_weights(dtype):
    return tuple(
        w.astype(dtype) for w in random_layer(2, 208, 80, Scheme("unquantized", None, "f4")).values
    )


def check_recipe(backend, weights, group_size):
    experts = backend.quantize_experts(*weights, "int4", group_size)
    assert (experts.format, experts.group_size) == ("int4", group_size)
    assert_same_bits(experts, HOST.quantize_experts(*weights, "int4", group_size))
    values = HOST.dequantize(experts)
    for got, weight in zip(values, weights, strict=True):
        steps, scales = round_int4(weight, group_size)
        np.testing.assert_array_equal(got, steps * spread(scales, group_size, weight.shape[-1]))
    return experts, values


def test_quantized_layer(backend):
    weights = float_weights("bfloat16")
    experts, values = check_recipe(backend, weights, 32)
    assert (experts.num_experts, experts.hidden_size, experts.intermediate_size) == (2, 208, 80)
    # Steps of 2.4 / 7.5 standard deviations leave an error of 9%.
    assert all(oracle.relative_error(*pair) < 0.1 for pair in zip(values, weights, strict=True))
    x, ids, routing = random_layer(2, 208, 80).inputs(5, 2)
    assert_close(backend.moe(x, experts, ids, routing), oracle.moe(x, *values, ids, routing))


@only("guarded", "emulated")
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("group_size", FORMATS["int4"].group_sizes)
def test_recipe(backend, dtype, group_size):
    check_recipe(backend, float_weights(dtype), group_size)


@only("torch", "emulated")
def test_halves_round_to_even(backend):
    weight = np.tile(np.arange(-7.5, 8, dtype=np.float32), (1, 16, 1))
    _, (gate, _, _) = check_recipe(backend, (weight,) * 3, None)
    assert gate[0, 0].tolist() == [-8, -6, -6, -4, -4, -2, -2, 0, 0, 2, 2, 4, 4, 6, 6, 7]


@only("torch", "emulated")
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_zero_and_extreme_groups(backend, dtype):
    gate, up, down = (w.astype(np.float32) for w in float_weights(dtype))
    gate[0, 0, :32] = gate[1] = down[0, :, 64:] = 0
    # Scales that narrow to zero, to subnormals and to large numbers.
    factors = (1e-6, 1e-4, 2e5) if dtype == "float16" else (1e-40, 1e-38, 1e38)
    up[0, :3] *= np.array(factors, np.float32)[:, None]
    _, values = check_recipe(backend, tuple(w.astype(dtype) for w in (gate, up, down)), 32)
    assert all(np.isfinite(v).all() for v in values)
    assert not values[0][1].any()


@only("torch", "emulated")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weight_that_is_not_finite_spoils_its_group_alone(backend, value):
    gate, up, down = float_weights("float32")
    want = HOST.dequantize(HOST.quantize_experts(gate, up, down, "int4", 32))[0]
    gate[1, 5, 40], want[1, 5, 32:64] = value, np.nan
    got = backend.dequantize(backend.quantize_experts(gate, up, down, "int4", 32))[0]
    np.testing.assert_array_equal(np.where(np.isfinite(got), got, np.nan), want)
