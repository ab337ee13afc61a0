"""What an inference engine passes: `expert_map`, and tokens that arrive in FP8."""

import numpy as np
import pytest

from tests.support import oracle
from tests.support.activation_cases import check_certain, thin_out
from tests.support.harness import assert_close, assert_same_bits, each_dtype, only, sanitized
from tests.support.layers import INT4, NVFP4, Scheme, calibrate, random_layer

kernels = only("guarded", "emulated", "emulated-hopper", "torch-cuda")
frameworks = only("torch", "jax")
# Experts 1 and 3 have two ids each, and two entries are out of range.
MAP = np.int32([-1, 2, -1, 0, 4, 1, 3, -7, 1, 3])


def mapped_inputs(layer, tokens, dtype="int32"):
    """Inputs whose ids go through `MAP`, and the same with local ids."""
    x, _, weights = layer.inputs(tokens, 4)
    ids = np.random.default_rng(tokens).integers(-1, len(MAP) + 1, (tokens, 4)).astype(dtype)
    ids[0, :2] = np.iinfo(dtype).max, 1
    local = np.where((ids >= 0) & (ids < len(MAP)), MAP[ids.clip(0, len(MAP) - 1)], -1)
    return (x, ids, weights), (x, local, weights)


@sanitized(tokens=[1, 100])
@kernels
@pytest.mark.parametrize("tokens", [1, 3, 10, 100])  # for each way to sort the slots
@pytest.mark.parametrize("act_order", [None, "apart"])
def test_expert_map(backend, tokens, act_order):
    layer = random_layer(4, 80, 48, act_order=act_order)
    given, local = mapped_inputs(layer, tokens, "int64" if act_order else "int32")
    y = backend.moe(given[0], layer.experts, *given[1:], expert_map=MAP)
    layer.assert_close(y, layer.expected(*local))


@frameworks
@pytest.mark.parametrize("share", [1e-6, 0.125, 1])
def test_any_expected_share_is_safe(backend, share):
    layer = random_layer(4, 80, 48)
    layer.check(backend, *layer.inputs(300, 2), expected_share=share)


@only("torch", "jax", "emulated")
def test_expert_map_finds_each_experts_input_scale(backend):
    layer = random_layer(4, 80, 48, NVFP4)
    experts, options = calibrate(layer), {"activations": "nvfp4", "batch_invariant": True}
    (x, *given), (_, *local) = mapped_inputs(layer, 9)
    y = backend.moe(x, experts, *given, expert_map=MAP, **options)
    assert_same_bits(y, backend.moe(x, experts, *local, **options))


def in_fp8(x):
    """Codes, scales and their exact values. Scales are powers of two, as DeepEP's can be, so
    quantizing those values again would round them."""
    groups = np.pad(x.astype(np.float32), [(0, 0), (0, -x.shape[1] % 128)]).reshape(len(x), -1, 128)
    largest = abs(groups).max(axis=2)
    scales = np.where(largest > 0, 2 ** np.ceil(np.log2(largest.clip(1e-30) / 448)), 0)
    spread = scales.astype(np.float32).repeat(128, axis=1)[:, : x.shape[1]]
    codes = (x.astype(np.float32) / spread.clip(1e-30)).astype("float8_e4m3fn")
    return codes, scales.astype(np.float32), (codes.astype(np.float32) * spread).astype(x.dtype)


@sanitized(tokens=[200])
@only("torch", "jax", "guarded", "emulated", "emulated-hopper")
@each_dtype
@pytest.mark.parametrize("tokens", [2, 200])
def test_tokens_in_fp8(backend, tokens, dtype):
    layer = random_layer(3, 144, 80, INT4)
    x, ids, weights = layer.inputs(tokens, 2, dtype)
    x[1, 128:] = 0
    codes, scales, values = in_fp8(x)
    y = backend.moe(codes, layer.experts, ids, weights, x_scales=scales, dtype=dtype)
    assert_same_bits(y, backend.moe(values, layer.experts, ids, weights))


@sanitized()
@kernels
@pytest.mark.parametrize("tokens", [30, 200])  # the second takes Hopper's FP8 tensor cores
def test_the_given_codes_are_multiplied(backend, tokens):
    layer = random_layer(1, 272, 144, Scheme("fp8_block", 128, "float32"))
    x, ids, weights = layer.inputs(tokens, 1)
    x[1, 128:256] = 0
    options = {"activations": "fp8"}
    codes, scales, values = in_fp8(thin_out(x))
    y = backend.moe(codes, layer.experts, ids, weights, x_scales=scales, **options)
    check_certain(y, layer, (values, ids, weights), "fp8")

    # Only down's inputs are rounded, so it is closer to the values than when they are rounded too.
    codes, scales, values = in_fp8(x)
    want = layer.expected(values, ids, weights)
    given = backend.moe(codes, layer.experts, ids, weights, x_scales=scales, **options)
    again = backend.moe(values, layer.experts, ids, weights, **options)
    assert oracle.relative_error(given, want) < 0.8 * oracle.relative_error(again, want)


@kernels
@pytest.mark.parametrize("tokens", [3, 200])
def test_a_nan_code_is_not_hidden(backend, tokens):
    layer = random_layer(1, 128, 128, Scheme("fp8_block", 128, "float32"))
    x, ids, weights = layer.inputs(tokens, 1)
    codes, scales, _ = in_fp8(x)
    codes[1, 77] = np.nan
    y = backend.moe(codes, layer.experts, ids, weights, activations="fp8", x_scales=scales)
    assert np.isnan(y.astype(np.float32)).any(axis=1).nonzero()[0].tolist() == [1]


@only("torch", "jax", "guarded", "emulated-hopper")
def test_batches_in_fp8(backend):
    layer, counts = random_layer(3, 144, 80), np.int32([20, 0, 7])
    codes, scales, values = (a.reshape(3, 20, -1) for a in in_fp8(layer.inputs(60, 1)[0]))
    valid = np.arange(20) < counts[:, None]
    codes[~valid], scales[~valid] = np.nan, np.nan
    y = backend.moe_batched(codes, layer.experts, counts, x_scales=scales)
    ids = valid.nonzero()[0][:, None]
    assert_close(y[valid], layer.expected(values[valid], ids, np.ones(ids.shape)))


@only("torch")
def test_scales_follow_the_passes(backend):
    layer, rows = random_layer(1, 144, 16), np.arange(1030) % 7
    codes, scales, values = in_fp8(layer.inputs(7, 1)[0] * 4 ** np.arange(7, dtype="f4")[:, None])
    ids, weights = np.full((1030, 1024), -1, np.int32), np.ones((1030, 1024), np.float32)
    ids[:, 0] = 0
    y = backend.moe(codes[rows], layer.experts, ids, weights, x_scales=scales[rows])
    assert_close(y, layer.expected(values, ids[:7, :1], weights[:7, :1])[rows])


@frameworks
def test_wrong_arguments_are_named(backend):
    layer = random_layer(4, 144, 48)
    x, ids, weights = layer.inputs(3, 2)
    codes, scales, _ = in_fp8(x)
    for given, options, message in [
        (x, {"expert_map": MAP.astype("f4")}, "expert_map must have dtype int32"),
        (x, {"expected_share": 0}, "expected_share must be from"),
        (x, {"expert_map": MAP[:0]}, "length of expert_map"),
        (x, {"x_scales": scales}, "x with x_scales must have dtype float8_e4m3fn"),
        (x, {"dtype": "float16"}, "dtype for an x in bfloat16"),
        (codes, {}, "needs x_scales"),
        (codes, {"x_scales": scales[:, :1]}, r"x_scales must have shape \[3, 2\]"),
        (codes, {"x_scales": scales, "dtype": "float32"}, "dtype must be"),
        (codes, {"x_scales": scales, "activations": "nvfp4"}, "activations with x_scales"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            backend.moe(given, layer.experts, ids, weights, **options)
