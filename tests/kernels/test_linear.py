"""The dense layer against the oracle."""

import numpy as np
import pytest

from tests.support.harness import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    assert_close,
    assert_same_bits,
    each_dtype,
    every_kernel,
    only,
)
from tests.support.layers import INT4_ASYM, KERNELS, NVFP4, Scheme, random_dense


@pytest.mark.parametrize("scheme", [INT4_ASYM, NVFP4], ids=str)
def test_linear(backend, scheme):
    dense = random_dense(144, 208, scheme, bias="bfloat16", act_order=scheme == INT4_ASYM)
    weight = dense.pack(backend)
    assert (weight.out_features, weight.in_features) == (144, 208)
    assert_same_bits(weight, dense.weight)
    assert_same_bits(backend.dequantize(weight), dense.values)
    dense.check(backend, dense.inputs(19))
    assert backend.linear(dense.inputs(0), weight).shape == (0, 144)


@only("guarded")
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_from_one_row_to_thousands(backend, scheme):
    dense = random_dense(272, 592, scheme, bias="float16")
    for dtype in ACTIVATION_DTYPES:
        x = dense.inputs(64, dtype)
        want = dense.expected(x)
        for tokens in 1, 8, 9, 16, 17, 48, 49, 128, 129, 300, 1000, 4099:
            rows = np.random.default_rng(tokens).integers(len(x), size=tokens)
            y = backend.linear(x[rows], dense.weight)
            assert_close(y, want[rows], f"at T={tokens}", narrowings=1)


@only("guarded")
def test_every_token_count(backend):
    dense = random_dense(80, 144, bias="float32")
    for tokens in range(1, 258):
        dense.check(backend, dense.inputs(tokens))


@every_kernel
@pytest.mark.parametrize("bias", [None, *FLOAT_DTYPES])
@pytest.mark.parametrize("act_order", [False, True])
def test_bias_and_act_order(backend, bias, act_order):
    dense = random_dense(80, 208, Scheme("int8", 64), bias=bias, act_order=act_order)
    for tokens, dtype in (3, "float16"), (40, "bfloat16"), (131, "float16"):
        dense.check(backend, dense.inputs(tokens, dtype))


@only("guarded")
@each_dtype
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (2**16, 16), (48, 2**14), (2880, 464)])
def test_extreme_shapes(backend, rows, columns, dtype):
    dense = random_dense(rows, columns, Scheme(group_size=128), bias="float32")
    for tokens in 2, 20:
        dense.check(backend, dense.inputs(tokens, dtype))


@every_kernel
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("tokens", [7, 70])
def test_nan_stays_in_its_row(backend, act_order, tokens):
    dense = random_dense(48, 80, INT4_ASYM, bias="float32", act_order=act_order)
    x = dense.inputs(tokens)
    clean = backend.linear(x, dense.weight)
    x[0], x[2, 0], x[-1, -1] = np.nan, np.inf, np.nan
    y = backend.linear(x, dense.weight)
    spoiled = np.isin(np.arange(tokens), [0, 2, tokens - 1])
    assert not np.isfinite(y[spoiled].astype(np.float32)).any()
    assert_same_bits(y[~spoiled], clean[~spoiled])


@only("guarded", "emulated-hopper")
def test_many_rows_with_folded_scales(backend):
    dense = random_dense(512, 512)
    dense.check(backend, dense.inputs(3000))


@only("guarded")
@pytest.mark.parametrize("act_order", [False, True])
def test_rows_whose_float16_copy_takes_several_passes(backend, act_order):
    dense = random_dense(48, 8192, bias="bfloat16", act_order=act_order)
    dense.check(backend, dense.inputs(1201))
