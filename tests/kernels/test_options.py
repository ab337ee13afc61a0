"""Biases, activations, the clamp, weighted inputs and act-order reach every kernel."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from tests.support import oracle
from tests.support.harness import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    assert_same_bits,
    every_kernel,
    only,
    sanitized,
    tree_map,
)
from tests.support.layers import (
    INT4,
    INT4_ASYM,
    KERNELS,
    LOADS,
    MXFP4,
    NVFP4,
    UNQUANTIZED,
    Scheme,
    random_layer,
)
from twinmoe._weights.formats import HIDDEN_ACTS

INT8 = Scheme("int8", 64, "float16")
# Tokens and dtypes that take three experts, two to a token, to each kind of tile.
BATCHES = (5, "bfloat16"), (14, "float16"), (30, "bfloat16")
both_main_loops = only("guarded", "emulated-hopper")
each_path = pytest.mark.parametrize("act_order", [None, "apart"], ids=["fused", "gate apart"])


def check(backend, layer, *others):
    """The output is that of `layer`, and so none of the `others`'."""
    for tokens, dtype in BATCHES:
        inputs = layer.inputs(tokens, 2, dtype)
        y = layer.check(backend, *inputs)
        for other in others:
            assert oracle.relative_error(y, other.expected(*inputs)) > 0.02


def without(layer, name, *matrices):
    stored = (
        m._replace(**{name: None}) if i in matrices else m for i, m in enumerate(layer.stored)
    )
    return replace(layer, stored=tuple(stored))


@both_main_loops
@each_path
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_biases(backend, dtype, act_order):
    layer = random_layer(3, 80, 80, bias=dtype, act_order=act_order)
    check(backend, layer, *(without(layer, "bias", matrix) for matrix in range(3)))


@both_main_loops
@pytest.mark.parametrize("missing", [(0, 1), (2,)], ids=["down", "gate and up"])
def test_biases_of_one_projection(backend, missing):
    layer = random_layer(3, 80, 80, bias="float16")
    check(backend, without(layer, "bias", *missing), layer)


@both_main_loops
@each_path
@pytest.mark.parametrize("hidden_act", HIDDEN_ACTS)
def test_hidden_act(backend, hidden_act, act_order):
    gains = (3, 12, 0.1) if hidden_act == "situ" else (1, 1, 1)  # which reach its caps
    layer = random_layer(3, 80, 80, gains=gains, hidden_act=hidden_act, act_order=act_order)
    silu = random_layer(3, 80, 80, gains=gains, act_order=act_order)
    check(backend, layer, *[silu] * (hidden_act != "silu"))


@both_main_loops
@pytest.mark.parametrize(("hidden_act", "other"), [("gelu", "gelu_tanh"), ("gelu_tanh", "gelu")])
def test_the_two_gelus_are_told_apart(backend, hidden_act, other):
    """They differ most where the gate is near -3."""
    plain = random_layer(3, 80, 80, gains=(0.1, 1, 100), bias="float32", hidden_act=hidden_act)
    gate, up, down = plain.stored
    stored = gate._replace(bias=np.full_like(gate.bias, -3)), up, down._replace(bias=None)
    layer = replace(plain, stored=stored)
    check(backend, layer, replace(layer, options={"hidden_act": other}))


@both_main_loops
@each_path
@pytest.mark.parametrize("hidden_act", ["silu", "gelu", "swiglu_oai"])
def test_clamp(backend, hidden_act, act_order):
    """Pre-activations of about +-50."""
    options = {"hidden_act": hidden_act, "act_order": act_order}
    layer = random_layer(3, 80, 80, gains=(50, 50, 0.1), clamp=10.0, **options)
    check(backend, layer, random_layer(3, 80, 80, gains=(50, 50, 0.1), **options))


@both_main_loops
@each_path
@pytest.mark.parametrize("bias", [None, "float32"])
def test_weight_inputs(backend, bias, act_order):
    layer = random_layer(3, 80, 80, bias=bias, act_order=act_order, weight_inputs=True)
    check(backend, layer, replace(layer, options={}))
    x, ids, weights = layer.inputs(20, 2)
    ids[::2, 1] = ids[::2, 0]
    ids[::3, 0], weights[::3, 0], weights[1] = -1, np.nan, 0
    layer.check(backend, x, ids, weights)


@both_main_loops
@pytest.mark.parametrize("act_order", ["down", "up", "all", "apart"])
@pytest.mark.parametrize("scheme", [INT4, Scheme("int8_asym", 64, "float16")], ids=str)
def test_act_order(backend, scheme, act_order):
    """Every expert has orders of its own, and both projections end in a short group."""
    layer = random_layer(3, 144, 80, scheme, act_order=act_order)
    check(backend, layer, without(layer, "order", 0, 1, 2))


@only("guarded")
@pytest.mark.parametrize("act_order", ["all", "apart"])
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_every_option_at_once_in_every_tile(backend, scheme, act_order):
    options = {"hidden_act": "swiglu_oai", "clamp": 1.5, "weight_inputs": act_order == "all"}
    layer = random_layer(10, 208, 144, scheme, bias="bfloat16", act_order=act_order, **options)
    for load in LOADS.values():
        for dtype in "bfloat16", "float16":
            layer.check(backend, *layer.loaded_inputs(load, dtype))


@only("emulated")
@each_path
@pytest.mark.parametrize("hidden_act", ["swiglu_oai", "gelu", "situ", "relu2"])
def test_options_in_the_mma_prefill_tile(backend, hidden_act, act_order):
    """Hopper never takes it."""
    options = {"clamp": None if hidden_act == "relu2" else 1.5, "weight_inputs": bool(act_order)}
    options |= {"hidden_act": hidden_act, "act_order": act_order}
    layer = random_layer(3, 80, 80, bias="float16", **options)
    layer.check(backend, *layer.inputs(60, 2))


@sanitized(down=[INT8])
@only("guarded", "emulated", "emulated-hopper", "torch-cuda")
@pytest.mark.parametrize(
    ("up", "down"),
    [
        (INT4, INT8),
        (INT8, NVFP4),
        (Scheme("int4_asym", 128), Scheme("int4_asym", None)),
        (MXFP4, Scheme("fp8", None)),  # in float16 these share no tile of Hopper's
        (INT4, UNQUANTIZED[0]),
        (INT4, UNQUANTIZED[2]),
    ],
    ids=str,
)
def test_down_in_another_format(backend, up, down):
    layer = random_layer(10, 144, 80, up, down_scheme=down)
    for load, dtype in zip(LOADS.values(), cycle(ACTIVATION_DTYPES)):
        layer.check(backend, *layer.loaded_inputs(load, dtype))
    assert_same_bits(backend.dequantize(layer.experts)[2], layer.values[2].astype(np.float32))


@only("guarded")
@pytest.mark.parametrize("act_order", ["up", "apart"])
def test_act_order_of_wide_rows(backend, act_order):
    """The widest does not fit in shared memory."""
    for hidden in 7168, 2**16:
        layer = random_layer(2, hidden, 32, Scheme(group_size=128), act_order=act_order)
        layer.check(backend, *layer.inputs(20, 2))


@every_kernel
@pytest.mark.parametrize("load", LOADS)
def test_every_tile_applies_a_gate_apart(backend, load):
    layer = random_layer(10, 80, 80, Scheme("int4_asym", 128), bias="float32", act_order="apart")
    layer.check(backend, *layer.loaded_inputs(LOADS[load]))


@only("guarded", "emulated-hopper")
@pytest.mark.parametrize("scheme", [INT4_ASYM, Scheme("int8", 32)], ids=str)
@pytest.mark.parametrize("hidden", [80, 4112, 8208])
def test_act_order_of_one_token(backend, scheme, hidden):
    """Hopper's GEMM gathers it, with split-K at the second width. The last is too wide for that."""
    layer = random_layer(3, hidden, 32, scheme, act_order="apart")
    x, ids, weights = layer.inputs(2, 3)
    ids[0, 1], ids[0, 2] = ids[0, 0], -1
    alone = x[:1], ids[:1], weights[:1]
    layer.check(backend, *alone)
    pair = backend.moe(x, layer.experts, ids, weights, batch_invariant=True)
    assert_same_bits(layer.check(backend, *alone, batch_invariant=True), pair[:1])


@every_kernel
def test_an_order_out_of_range_stays_in_bounds(backend):
    """A tree map can put anything there. The guards are NaN."""

    def spoil(array):
        return (
            np.resize([-1, 80, 2**31 - 1], array.shape).astype("i4") if array.ndim == 3 else array
        )

    layer = random_layer(3, 80, 48, act_order="apart")
    x, ids, weights = layer.inputs(5, 2)
    experts = tree_map(spoil, layer.experts)
    for rows in slice(1), slice(5):
        y = backend.moe(x[rows], experts, ids[rows], weights[rows])
        assert np.isfinite(y.astype(np.float32)).all()
    backend.dequantize(experts)
