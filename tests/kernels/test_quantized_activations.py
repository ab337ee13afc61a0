"""`activations=`, against an oracle that quantizes at the same points."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import oracle, quantizing_oracle
from tests.support.activation_cases import check_certain
from tests.support.batches import as_batches
from tests.support.harness import (
    assert_close,
    assert_same_bits,
    each_dtype,
    every_kernel,
    only,
    sanitized,
)
from tests.support.layers import (
    KERNELS,
    LOADS,
    NVFP4,
    UNQUANTIZED,
    Scheme,
    calibrate,
    random_dense,
    random_layer,
)
from twinmoe import Block, Router

each_recipe = pytest.mark.parametrize("activations", ["fp8", "fp8_token", "nvfp4"])


def check(y, layer, inputs, activations, input_scales=None):
    check_certain(y, layer, inputs, activations, input_scales)
    assert oracle.relative_error(y, layer.expected(*inputs)) > 0.02, "nothing was quantized"


@every_kernel
@each_recipe
@pytest.mark.parametrize("scheme", KERNELS[:8], ids=str)
def test_every_format(backend, scheme, activations):
    layer = random_layer(4, 208, 144, scheme)  # FP8's last groups are short
    x, ids, weights = layer.inputs(9, 2)
    ids[0, 0], ids[1, 1] = -1, 4
    y = backend.moe(x, layer.experts, ids, weights, activations=activations)
    check(y, layer, (x, ids, weights), activations)


@sanitized(activations=["fp8"], dtype=["bfloat16"])
@only("torch", "jax", "guarded", "emulated", "emulated-hopper")
@each_recipe
@each_dtype
def test_options(backend, activations, dtype):
    options = {"act_order": "all", "weight_inputs": True, "hidden_act": "swiglu_oai", "clamp": 1.5}
    layer = random_layer(3, 144, 160, bias="float32", **options)
    inputs = layer.inputs(20, 1, dtype)
    y = backend.moe(inputs[0], layer.experts, *inputs[1:], activations=activations)
    check(y, layer, inputs, activations)


@sanitized(load=[LOADS["prefill112"], LOADS["prefill176"]])
@only("guarded", "emulated-hopper", "torch-cuda")
@pytest.mark.parametrize("activations", ["fp8", "nvfp4"])
@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_every_tile_quantizes_its_outputs(backend, activations, load):
    layer = random_layer(10, 80, 144, NVFP4)
    x, ids, weights = layer.loaded_inputs(load)
    y = backend.moe(x, layer.experts, ids, weights, activations=activations)
    check(y, layer, (x, ids, weights), activations)


@sanitized()
@only("guarded", "emulated-hopper", "torch-cuda")
def test_split_k_quantizes_its_outputs_once(backend):
    layer = random_layer(1, 4112, 48, NVFP4)
    x, ids, weights = layer.inputs(7, 1)
    y = backend.moe(x, layer.experts, ids, weights, activations="nvfp4")
    check(y, layer, (x, ids, weights), "nvfp4")


@every_kernel
@each_recipe
@pytest.mark.parametrize(
    ("format", "act_order"), [("int4", None), ("int4", "all"), ("int4_asym", "down")]
)
def test_a_batch_that_folds_its_scales(backend, activations, format, act_order):
    layer = random_layer(2, 64, 32, Scheme(format), act_order=act_order)
    x, ids, weights = layer.inputs(70, 2)
    y = backend.moe(x, layer.experts, ids, weights, activations=activations)
    check(y, layer, (x, ids, weights), activations)


@sanitized(dtype=["float16"], tokens=[7])
@only("torch", "jax", "guarded", "emulated", "emulated-hopper")
@each_dtype
@pytest.mark.parametrize("tokens", [7, 60])
def test_calibrated_scales(backend, dtype, tokens):
    layer = random_layer(4, 80, 48, NVFP4, bias="float32")
    experts, (x, ids, weights) = calibrate(layer), layer.inputs(tokens, 2, dtype)
    y = backend.moe(x, experts, ids, weights, activations="nvfp4")
    check(y, layer, (x, ids, weights), "nvfp4", experts._input_scales)
    for given, same in ("nvfp4_dynamic", "nvfp4"), ("fp8", "fp8"), (None, None):
        assert_same_bits(
            backend.moe(x, experts, ids, weights, activations=given),
            backend.moe(x, layer.experts, ids, weights, activations=same),
        )


@every_kernel
def test_calibrated_batches(backend):
    layer, load = random_layer(3, 80, 48, NVFP4), (20, 0, 7)
    tokens, (rows, weights), valid = as_batches(layer, load, 24)
    experts = calibrate(layer)
    y = backend.moe_batched(rows, experts, np.int32(load), activations="nvfp4", weights=weights)
    check(y[valid], layer, tokens, "nvfp4", experts._input_scales)


@every_kernel
@pytest.mark.parametrize("scale", [2.0**-16, 2.0**32])
def test_the_most_extreme_calibration_stays_finite(backend, scale):
    layer = random_layer(2, 80, 48, NVFP4)
    experts = replace(layer.experts, _input_scales=np.full((2, 2), scale, np.float32))
    x, ids, weights = layer.inputs(5, 2, "float16")
    assert np.isfinite(backend.moe(x, experts, ids, weights, activations="nvfp4")).all()


@only("torch", "jax", "guarded", "emulated", "emulated-hopper")
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [("bfloat16", e) for e in (-30, -8, 0, 7, 30)] + [("float16", e) for e in (-4, 5)],
)
def test_uncalibrated_nvfp4_is_as_exact_at_any_size(backend, dtype, exponent):
    """Down's inputs grow with the square of the size."""
    layer = random_layer(3, 272, 144, NVFP4)
    x, ids, weights = layer.inputs(9, 2, dtype)
    x = (x.astype(np.float32) * 2.0**exponent).astype(dtype)
    y = backend.moe(x, layer.experts, ids, weights, activations="nvfp4")
    check(y, layer, (x, ids, weights), "nvfp4")
    assert oracle.relative_error(y, layer.expected(x, ids, weights)) < 0.2


@every_kernel
def test_uncalibrated_nvfp4_does_not_hide_infinity(backend):
    layer = random_layer(3, 144, 80, NVFP4)
    x, ids, weights = layer.inputs(4, 2)
    x[2, 5] = np.inf
    y = backend.moe(x, layer.experts, ids, weights, activations="nvfp4")
    assert np.isfinite(y.astype(np.float32)).all(1).tolist() == [True, True, False, True]


@every_kernel
@each_recipe
def test_no_scale_spans_tokens(backend, activations):
    layer = random_layer(3, 144, 80)
    x, ids, weights = layer.inputs(40, 2)
    options = {"activations": activations, "batch_invariant": True}
    alone = backend.moe(x[7:8], layer.experts, ids[7:8], weights[7:8], **options)
    x[6], x[8, 3] = 1e4, np.nan
    y = backend.moe(x, layer.experts, ids, weights, **options)
    assert_same_bits(y[7:8], alone)
    assert np.isnan(y.astype(np.float32)).any(1).nonzero()[0].tolist() == [8]


@every_kernel
@each_recipe
@pytest.mark.parametrize("scheme", [NVFP4, UNQUANTIZED[0]], ids=str)
def test_a_shared_expert_is_quantized_if_its_weights_are(backend, activations, scheme):
    routed, shared = random_layer(4, 80, 48), random_layer(1, 80, 32, scheme, seed=1)
    x, router = routed.inputs(12, 1)[0], Router(weight=routed.values[0][:, 0], top_k=2)
    block = Block(router=router, experts=routed.experts, shared=shared.experts)
    want, certain = quantizing_oracle.moe(routed, x, *backend.route(x, router), activations)
    everyone = np.zeros((12, 1), int), np.ones((12, 1))
    extra, also = quantizing_oracle.moe(shared, x, *everyone, activations)
    want += extra if scheme == NVFP4 else shared.expected(x, *everyone)
    assert (certain & also).sum() > 6
    y = backend.moe_block(x, block, activations=activations)
    assert_close(y[certain & also], want[certain & also])


@pytest.mark.parametrize("activations", ["fp8", "fp8_token"])
def test_linear(backend, activations):
    dense = random_dense(144, 208, Scheme("int4", 128), bias="bfloat16", act_order=True)
    x = dense.inputs(5)
    y = backend.linear(x, dense.weight, activations=activations)
    assert_close(y, dense.expected(quantizing_oracle.round_trip(x, activations)), narrowings=1)
