"""`decode_tile`: interpreted on the CPU, and compiled by Mosaic GPU on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import twinmoe.jax as tm
from examples.pallas_gemm import matmul
from tests.support import oracle
from tests.support.jax_cases import default_device  # noqa: F401
from tests.support.layers import INT4, KERNELS, NVFP4, random_layer
from tests.support.pallas_cases import HAS_MOSAIC, OLD_MOSAIC, lower_for_h100, needs_mosaic
from twinmoe.jax.pallas import decode_tile

SHAPE = 128, 64
TILE = jax.ShapeDtypeStruct(SHAPE, jnp.float32)


def read_tile(experts, place, projection, on_mosaic):
    """`place` holds the expert, the row and the column."""

    def kernel(experts, place, out):
        out[...] = decode_tile(
            experts,
            (place[1], place[2]),
            SHAPE,
            expert=place[0],
            projection=projection,
            layout=plgpu.Layout.WGMMA if on_mosaic else None,
        )

    if on_mosaic:
        return plgpu.kernel(kernel, out_type=TILE)(experts, place)
    return pl.pallas_call(kernel, TILE, interpret=True)(experts, place)


@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_tiles_are_those_of_the_weights(device, scheme):
    if device != "cpu" and not HAS_MOSAIC:
        pytest.skip(OLD_MOSAIC)
    layer = random_layer(3, 160, 144, scheme)
    for projection, values in zip(("up", "down"), layer.values[1:], strict=True):
        read = jax.jit(partial(read_tile, projection=projection, on_mosaic=device != "cpu"))
        around = np.pad(np.float32(values), ((1, 1), (128, 128), (128, 128)))
        for expert, row, column in (0, 0, 0), (2, 50, 101), (1, -3, 64), (3, 0, 0), (-1, 0, 0):
            got = read(layer.experts, np.int32([expert, row, column]))
            want = around[expert + 1, row + 128 :, column + 128 :][: SHAPE[0], : SHAPE[1]]
            np.testing.assert_array_equal(got, want)


def test_a_gate_and_a_dense_weight():
    plain = jax.random.normal(jax.random.key(0), (1, 64, 64))
    experts, weight = (
        tm.quantize_experts(plain, 3 * plain, plain, "nvfp4"),
        tm.quantize_weight(plain[0], "fp8"),
    )
    decode = jax.jit(
        partial(decode_tile, corner=(0, 0), shape=(64, 64)), static_argnames="projection"
    )
    np.testing.assert_array_equal(decode(experts, projection="gate"), tm.dequantize(experts)[0][0])
    np.testing.assert_array_equal(decode(weight), tm.dequantize(weight))


def test_bad_arguments():
    experts = random_layer(3, 64, 64).experts
    for weights, projection, message in (
        (experts, None, "projection must be 'gate', 'up' or 'down'"),
        (experts._down, "down", "weights must be of type Experts or Weight"),
        (jax.tree.map(lambda a: a[0], experts), "up", "weights' codes must have shape"),
        (random_layer(3, 64, 64, act_order="up").experts, "up", "act-order"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            decode_tile(weights, (0, 0), SHAPE, projection=projection)


@needs_mosaic
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_it_lowers_through_mosaic(scheme):
    read = jax.jit(partial(read_tile, projection="gate", on_mosaic=True))
    experts = random_layer(3, 160, 144, scheme).experts
    assert "mosaic_gpu" in lower_for_h100(read, experts, np.zeros(3, "i4"))


@needs_mosaic
@pytest.mark.parametrize("scheme", [INT4, NVFP4], ids=str)
def test_the_example(device, scheme):
    plain, x = jax.random.normal(jax.random.key(0), (2, 128, 128), jnp.bfloat16)
    weight = tm.quantize_weight(plain, *scheme[:2])
    assert lower_for_h100(matmul, weight, x).count("stablehlo.") == 1  # which copies nothing
    if device != "cpu":
        want = np.float64(tm.dequantize(weight)) @ np.asarray(x, np.float64)
        assert oracle.relative_error(np.asarray(matmul(weight, x)), want) < 0.004
