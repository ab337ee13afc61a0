"""FP8 activations in batches that take Hopper's FP8 tensor cores (csrc/gemm/forward/fp8/)."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import oracle, quantizing_oracle
from tests.support.activation_cases import (
    FP8_BLOCK,
    FP8_CORE_CASES,
    check_certain,
    check_on_fp8_cores,
    on_fp8_cores,
    thin_out,
)
from tests.support.batches import as_batches
from tests.support.harness import (
    assert_same_bits,
    describe_device,
    each_dtype,
    only,
    sanitized,
)
from tests.support.layers import MXFP4, NVFP4, Scheme, random_dense, random_layer
from tests.support.parallel_cases import each_mode
from tests.support.threaded_ranks import run_on_ranks
from twinmoe._explain import GPUS, Explainer
from twinmoe._functional import layer as _layer

INT4 = Scheme("int4", 128)
FOUR_BITS = [INT4, Scheme("int4", 32, "float32"), Scheme("int4_asym", 64), NVFP4, MXFP4]
MEAN = 300  # rows for each expert, at which the largest blocks are chosen

on_hopper = only("guarded-cuda", "emulated-hopper")
each_case = pytest.mark.parametrize(("scheme", "activations"), FP8_CORE_CASES, ids=str)
each_kernel = pytest.mark.parametrize(
    ("scheme", "activations"), [(INT4, "fp8_token"), (FP8_BLOCK, "fp8")], ids=str
)


@pytest.fixture(autouse=True)
def needs_the_cores(request):
    if not describe_device(request.node.callspec.params["backend"]).has_wgmma:
        pytest.skip("this GPU and build have no kernel for the FP8 tensor cores")


def assert_on_fp8_cores(function, *arguments):
    explainer = Explainer(GPUS["h100"])
    function(explainer, *arguments)
    assert all(each.kernel.endswith("fp8_cores") for each in explainer.launches if each.block_rows)


def run(backend, layer, x, ids, weights, activations, batch_invariant=False):
    """Adds tokens without experts, which raise the mean load that chooses the tile."""
    more = [(0, max(0, MEAN * len(layer.values[1]) // ids.shape[1] - len(x))), (0, 0)]
    x, ids, weights = np.pad(x, more), np.pad(ids, more, constant_values=-1), np.pad(weights, more)
    assert_on_fp8_cores(_layer.moe, x, layer.experts, ids, weights, activations, False)
    options = {"activations": activations, "batch_invariant": batch_invariant}
    return backend.moe(x, layer.experts, ids, weights, **options)[: len(x) - more[0][1]]


def check_thinned(backend, layer, x, ids, weights, activations):
    inputs = thin_out(x, 128 if activations == "fp8" else None), ids, weights
    check_on_fp8_cores(run(backend, layer, *inputs, activations), layer, inputs, activations)


def with_scales(layer, change):
    stored = tuple(m and m._replace(scales=change(m.scales)) for m in layer.stored)
    return replace(layer, stored=stored)


def in_blocks(scales):
    return scales[:, np.arange(scales.shape[1]) // 128 * 128]


@sanitized(dtype=["bfloat16"])
@only("guarded-cuda", "emulated-hopper", "torch-cuda")
@each_dtype
@each_case
def test_blocks_of_many_sizes(backend, scheme, activations, dtype):
    layer = random_layer(5, 272, 144, scheme)  # the last groups are short
    check_thinned(backend, layer, *layer.loaded_inputs((1, 0, 65, 190, 353), dtype), activations)


@sanitized()
@only("guarded-cuda", "torch-cuda")
@each_kernel
def test_so_many_tiles_that_clusters_draw_them(backend, scheme, activations):
    layer = random_layer(64, 2064, 144, scheme)
    check_thinned(backend, layer, *layer.inputs(60, 4), activations)


@sanitized(dtype=["bfloat16"], activations=["fp8"])
@only("guarded-cuda", "emulated-hopper", "torch-cuda")
@pytest.mark.parametrize("activations", ["fp8", "fp8_token"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_fp8_scales_that_blocks_of_rows_share(backend, dtype, activations):
    """They take a shorter way than the random scales of the other tests."""
    layer = with_scales(random_layer(2, 640, 272, Scheme("fp8_block", 128, dtype)), in_blocks)
    layer.stored[2].scales[0, 77, 1] *= 2
    check_thinned(backend, layer, *layer.inputs(40, 2), activations)


@on_hopper
@pytest.mark.parametrize(
    ("scheme", "activations"),
    [(INT4, "fp8_token"), (FP8_BLOCK, "fp8"), (Scheme("fp8", None), "fp8")],
    ids=str,
)
@pytest.mark.parametrize(
    "options",
    [
        {"hidden_act": "relu2", "weight_inputs": True, "bias": "bfloat16"},
        {"hidden_act": "swiglu_oai", "clamp": 1.5, "bias": "float32", "act_order": "down"},
    ],
    ids=["no gate", "gpt-oss"],
)
def test_options(backend, options, scheme, activations):
    layer = random_layer(3, 144, 160, scheme, **options)
    x, ids, weights = layer.inputs(50, 2)
    ids[0, 0], ids[1, 1] = -1, 3
    check_thinned(backend, layer, x, ids, weights, activations)


@on_hopper
def test_down_in_another_format(backend):
    layer = random_layer(2, 144, 160, INT4, down_scheme=NVFP4)
    check_thinned(backend, layer, *layer.inputs(30, 1), "fp8_token")


@on_hopper
@pytest.mark.parametrize(
    ("scheme", "activations", "sizes"),
    [
        *((*case, (384, 256)) for case in FP8_CORE_CASES),
        (INT4, "fp8_token", (4224, 32)),
        (INT4, "fp8_token", (32, 16400)),  # whose rows are quantized in place, in two stretches
        (FP8_BLOCK, "fp8", (4224, 32)),
    ],
    ids=str,
)
def test_dense_tokens(backend, scheme, activations, sizes):
    """Rounding 4-bit weights again costs about as much as quantizing the activations."""
    layer = random_layer(1, *sizes, scheme)
    inputs = layer.inputs(24, 1)
    y, exact = run(backend, layer, *inputs, activations), layer.expected(*inputs)
    quantizing = oracle.relative_error(quantizing_oracle.moe(layer, *inputs, activations)[0], exact)
    rounds = scheme.format.startswith(("int4", "nvfp4"))
    assert oracle.relative_error(y, exact) < quantizing * (1.7 if rounds else 1.15)


@on_hopper
@each_kernel
def test_batch_invariance_does_without_the_cores(backend, scheme, activations):
    layer = random_layer(1, 128, 128, scheme)
    inputs = layer.inputs(24, 1)
    y = run(backend, layer, *inputs, activations, batch_invariant=True)
    check_certain(y, layer, inputs, activations)
    x, ids, weights = (array[:3] for array in inputs)
    options = {"activations": activations, "batch_invariant": True}
    assert_same_bits(backend.moe(x, layer.experts, ids, weights, **options), y[:3])


def spread_scales(dense, exponents):
    """Multiplies the scale of each 16 inputs by a power of two."""
    format, group_size, _ = dense.scheme
    scales = dense.stored.scales
    exponents = exponents[..., :: group_size // 16]
    if format == "mxfp4":
        scales = (scales + exponents).astype(np.uint8)
    elif format == "nvfp4":
        wide = scales.view("float8_e4m3fn") * np.exp2(exponents.clip(-13, 2))
        scales = wide.astype("float8_e4m3fn").view(np.uint8)
    else:
        scales = (scales * np.exp2(exponents)).astype(scales.dtype)
    return replace(dense, stored=dense.stored._replace(scales=scales))


def run_dense(backend, dense, x, activations):
    """With enough rows for the plan to choose the cores."""
    tokens = np.pad(x, [(0, 4000), (0, 0)])
    assert_on_fp8_cores(_layer.linear, tokens, dense.weight, False, activations)
    return backend.linear(tokens, dense.weight, activations=activations)[: len(x)]


@only("guarded-cuda", "emulated-hopper")
@pytest.mark.parametrize("scheme", [*FOUR_BITS, FP8_BLOCK], ids=str)
def test_scales_that_span_a_wide_range(backend, scheme):
    """They have both signs, too. A token meets one k-tile, or all, and every output counts."""
    rng, shape = np.random.default_rng(0), (1, 272, 6)
    exponents = rng.integers(-22, 3, shape).repeat(8, -1) + rng.integers(-2, 1, (1, 272, 48))
    dense = spread_scales(random_dense(272, 768, scheme), exponents)
    x = dense.inputs(28)
    x[:24] *= np.arange(768) // 128 == np.arange(24)[:, None] % 6
    y = run_dense(backend, dense, x, "fp8_token").astype(np.float64)
    codes, scales = quantizing_oracle.fp8(x, None)
    tokens = quantizing_oracle.decode_fp8(codes, scales, None).astype(np.float64)
    weights = on_fp8_cores(dense.stored, *scheme[:2])[0].astype(np.float64)
    typical = np.sqrt(tokens**2 @ weights.T**2)
    assert (abs(y - tokens @ weights.T) <= 0.02 * typical).all()


@on_hopper
@pytest.mark.parametrize(
    ("scheme", "broken"), [(MXFP4, 255), (INT4, np.inf), (INT4, np.nan)], ids=str
)
def test_a_broken_scale_is_not_hidden(backend, scheme, broken):
    layer = with_scales(random_layer(1, 128, 464, scheme), np.copy)
    layer.stored[2].scales[0, 5, 2] = broken
    with np.errstate(invalid="ignore", over="ignore"):
        x, ids, weights = layer.inputs(24, 1)
        y = run(backend, layer, (x / 256).astype(x.dtype), ids, weights, "fp8_token")
    assert (np.isfinite(y.astype(np.float32)) == (np.arange(128) != 5)).all()


@on_hopper
@each_kernel
def test_rows_are_independent(backend, scheme, activations):
    layer = random_layer(2, 144, 144, scheme)
    x, ids, weights = layer.inputs(60, 1)
    clean = run(backend, layer, x, ids, weights, activations)
    x[6], x[8, 3], x[9, 140] = 1e4, np.nan, np.inf
    y = run(backend, layer, x, ids, weights, activations)
    assert (~np.isfinite(y.astype(np.float32))).any(1).nonzero()[0].tolist() == [8, 9]
    assert_same_bits(np.delete(y, [6, 8, 9], 0), np.delete(clean, [6, 8, 9], 0))


@on_hopper
@each_kernel
def test_batches(backend, scheme, activations):
    layer, load = random_layer(3, 144, 144, scheme), (40, 3, 17)
    (x, ids, weights), (rows, row_weights), valid = as_batches(layer, load, 200)
    rows[valid] = x = thin_out(x, None)
    options = {"activations": activations, "weights": row_weights, "expected_count": 200}
    y = backend.moe_batched(rows, layer.experts, np.int32(load), **options)
    check_on_fp8_cores(y[valid], layer, (x, ids, weights), activations)


@on_hopper
@each_mode
@each_kernel
def test_between_ranks(backend, mode, scheme, activations):
    layer = random_layer(1, 144, 144, scheme)
    inputs = layer.inputs(240, 1)
    y = run_on_ranks(backend, layer.experts, inputs, (240,), mode, activations=activations)
    assert oracle.relative_error(y, run(backend, layer, *inputs, activations).astype(float)) < 1e-3
