"""Every format in every kernel variant, and the values at which formats go wrong."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.support.harness import (
    ACTIVATION_DTYPES,
    Torch,
    assert_same_bits,
    each_dtype,
    every_kernel,
    only,
    tree_map,
)
from tests.support.layers import (
    KERNELS,
    LOADS,
    MXFP4,
    NVFP4,
    SCHEMES,
    Dense,
    Scheme,
    random_dense,
    random_layer,
)
from tests.support.storage import CODINGS, E2M1, E4M3, E8M0, finite_codes, to_words
from twinmoe._weights.packing import Stored

# Token counts that take `linear` to both decode tiles and a prefill tile.
BATCHES = 8, 16, 64


def awkward_layers(scheme):
    """Between them, both projections have several groups and end in a short one."""
    if (scheme.group_size or 0) <= 128:
        return [random_layer(10, 208, 144, scheme)]
    wide = scheme.group_size + 80
    return [random_layer(10, wide, 80, scheme), random_layer(10, 80, wide, scheme)]


@only("guarded")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_in_every_tile(backend, scheme):
    for layer in awkward_layers(scheme):
        for dtype in ACTIVATION_DTYPES:
            for load in LOADS.values():
                layer.check(backend, *layer.loaded_inputs(load, dtype))


@only("emulated", "emulated-hopper")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_emulated(backend, scheme):
    """One projection, since the emulator is slow."""
    dense = random_dense(80, (scheme.group_size or 128) + 80, scheme)
    for dtype in ACTIVATION_DTYPES:
        dense.check(backend, dense.inputs(27, dtype))
    dense.check(backend, dense.inputs(5, "float16"))
    dense.check(backend, dense.inputs(13, "bfloat16"))


@only("jax", "emulated", "emulated-hopper")
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_every_block_height(backend, scheme):
    layer = random_layer(10, 80, 64, scheme)
    layer.check(backend, *layer.loaded_inputs(LOADS["prefill112"]))


def check_many_tiles(layer, batches):
    """Runs 30 copies of the layer's 3 experts, on each batch's number of tokens and dtype."""
    backend = Torch("cuda")
    experts = tree_map(lambda array: array[np.arange(90) % 3], layer.experts)
    rng = np.random.default_rng(0)
    for tokens, dtype in batches:
        x, ids, weights = layer.inputs(40, 2, dtype)
        rows = rng.integers(len(x), size=tokens)
        copies = ids[rows] + 3 * rng.integers(30, size=(tokens, 2))
        y = backend.moe(x[rows], experts, copies, weights[rows])
        layer.assert_close(y, layer.expected(x, ids, weights)[rows], f"at T={tokens}")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_more_tiles_than_sms(scheme):
    """Each thread block goes from tile to tile, and its pipeline wraps many times."""
    high = itertools.product((1500, 3000), ACTIVATION_DTYPES)
    layer = random_layer(3, 592, 272, scheme, bias="float32")
    check_many_tiles(layer, [(150, "float16"), (400, "bfloat16"), *high])


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("format", ["int4", "int4_asym"])
def test_more_tiles_than_sms_with_folded_scales(format, dtype):
    """A bias would rule those out. The sizes take 256x96 twice, then 256x112 and 256x176."""
    batches = [(tokens, dtype) for tokens in (2200, 3000, 3600, 6000)]
    check_many_tiles(random_layer(3, 592, 272, Scheme(format)), batches)


def make_dense(scheme, fields, scales, **others):
    codes = to_words(fields, CODINGS[scheme.format].bits)
    return Dense(scheme, tree_map(lambda array: array[None], Stored(codes, scales, **others)))


def check_exact(backend, dense, x):
    """For inputs whose sums float32 holds exactly, so that only the last narrowing rounds."""
    with np.errstate(over="ignore"):
        want = dense.expected(x).astype(x.dtype).astype(np.float32)
    for size in BATCHES:
        parts = [backend.linear(x[i : i + size], dense.weight) for i in range(0, len(x), size)]
        got = np.concatenate(parts).astype(np.float32)
        np.testing.assert_array_equal(got, want, err_msg=f"at T={size}")


def check_every_weight(backend, dense, dtype, sizes=(1,)):
    assert_same_bits(backend.dequantize(dense.weight), dense.values)
    for size in sizes:
        check_exact(backend, dense, (size * np.eye(dense.values.shape[1])).astype(dtype))


def staggered(codes, columns, step):
    """256 rows. Each column runs through all the codes, from another start."""
    return codes[np.add.outer(np.arange(256), step * np.arange(columns)) % len(codes)]


FP4_FIELDS = staggered(np.arange(16), 64, 1)


@every_kernel
@each_dtype
def test_every_e4m3_scale_with_every_fp4_code(backend, dtype):
    scales = staggered(finite_codes(E4M3), 4, 67)
    dense = make_dense(NVFP4, FP4_FIELDS, scales, global_scales=np.ones((1, 2), np.float32))
    check_every_weight(backend, dense, dtype)


@every_kernel
@each_dtype
def test_every_e8m0_scale_with_every_fp4_code(backend, dtype):
    """Large and small inputs bring more of the products into the range of float16."""
    scales = staggered(finite_codes(E8M0), 2, 67)
    dense = make_dense(MXFP4, FP4_FIELDS, scales)
    assert_same_bits(backend.dequantize(dense.weight), dense.values)
    # The two largest scales take some codes past float32, and 0 * Inf would spoil their rows.
    finite = make_dense(MXFP4, np.where(np.isfinite(dense.values), FP4_FIELDS, 0), scales)
    check_every_weight(backend, finite, dtype, (1, 2**15, 2**-14) if dtype == "float16" else (1,))


@every_kernel
@each_dtype
@pytest.mark.parametrize("format", ["fp8", "int4", "int8"])
def test_every_code(backend, format, dtype):
    fields = staggered(finite_codes(CODINGS[format].values), 64, 37)
    scales = staggered(np.array([1, -0.125, 64], np.float32), 2, 1)
    check_every_weight(backend, make_dense(Scheme(format, 32, "float32"), fields, scales), dtype)


@every_kernel
@each_dtype
@pytest.mark.parametrize("format", ["int4_asym", "int8_asym"])
def test_every_zero_point(backend, format, dtype):
    codes = finite_codes(CODINGS[format].values)
    fields = staggered(codes, 64, 37)
    fields[:, ::32], fields[:, 1::32] = 0, codes[-1]
    scales, zeros = np.ones((256, 2), "bfloat16"), staggered(codes, 2, 7)
    check_every_weight(backend, make_dense(Scheme(format), fields, scales, zeros=zeros), dtype)


@every_kernel
@each_dtype
@pytest.mark.parametrize("format", ["int4_asym", "int8_asym"])
@pytest.mark.parametrize("group_size", [32, None])
def test_extreme_zero_points_do_not_cancel(backend, format, group_size, dtype):
    """Each row's weights sum to 0, so all that is left of x is its small spread about 100."""
    rng, top, columns = np.random.default_rng(0), len(CODINGS[format].values) - 1, 2048
    zeros = np.resize([0, 1, top - 1, top], (16, 1))
    steps = rng.permuted(np.resize([1, -1], (16, columns)), axis=1) * (zeros % top != 0)
    scales = np.full((16, columns // (group_size or columns)), 2**-4, "bfloat16")
    stored_zeros = np.broadcast_to(zeros, scales.shape).astype(np.uint8)
    dense = make_dense(Scheme(format, group_size), zeros + steps, scales, zeros=stored_zeros)
    check_exact(backend, dense, rng.normal(100, 1, (24, columns)).astype(dtype))


@every_kernel
@each_dtype
@pytest.mark.parametrize("global_scales", [(2**-14, 1), (1, 2**14)], ids=["multiplier", "divisor"])
def test_nothing_overflows_before_the_global_scale(backend, global_scales, dtype):
    fields = np.full((16, 4096), E2M1.tolist().index(6))
    scales = np.full((16, 256), E4M3.tolist().index(448), np.uint8)
    dense = make_dense(NVFP4, fields, scales, global_scales=np.array([global_scales], np.float32))
    for tokens in 1, 20:
        assert (backend.linear(np.full((tokens, 4096), 4, dtype), dense.weight) == 2688).all()


@every_kernel
@pytest.mark.parametrize("ratio", [10, 0.1])
@pytest.mark.parametrize("entry", [0, 1], ids=["multiplier", "divisor"])
def test_gate_and_up_keep_their_own_global_scales(backend, ratio, entry):
    plain = random_layer(3, 80, 80, NVFP4)
    gate, up, down = plain.stored
    global_scales = gate.global_scales.copy()
    global_scales[..., entry] *= ratio
    layer = replace(plain, stored=(gate, up._replace(global_scales=global_scales), down))
    assert_same_bits(backend.dequantize(layer.experts), layer.values)
    layer.check(backend, *layer.inputs(5, 2, "float16"))
    layer.check(backend, *layer.inputs(40, 2, "bfloat16"))


@every_kernel
@pytest.mark.parametrize("format", ["int4", "int4_asym", "int8", "int8_asym", "fp8"])
def test_negative_scales(backend, format):
    plain = random_dense(64, 160, Scheme(format, 32, "float16"))
    scales = np.resize([0.01, -0.01], plain.stored.scales.shape).astype("float16")
    dense = replace(plain, stored=plain.stored._replace(scales=scales))
    assert_same_bits(backend.dequantize(dense.weight), dense.values)
    dense.check(backend, dense.inputs(5, "bfloat16"))
    dense.check(backend, dense.inputs(40, "float16"))


@every_kernel
@pytest.mark.parametrize("scheme", KERNELS[:7], ids=str)
def test_an_uncalibrated_expert_gives_zeros(backend, scheme):
    """Its scales are 0, or as near as E8M0 comes."""
    plain = random_layer(2, 80, 48, scheme)
    stored = [m._replace(scales=m.scales * np.arange(2)[:, None, None]) for m in plain.stored]
    dtype = plain.stored[0].scales.dtype
    layer = replace(plain, stored=tuple(m._replace(scales=m.scales.astype(dtype)) for m in stored))
    for tokens in 6, 50:
        x, ids, weights = layer.inputs(tokens, 1, "float16")
        y, idle = backend.moe(x, layer.experts, ids, weights), ids[:, 0] == 0
        assert idle.any()
        assert not y[idle].any()
        layer.assert_close(y[~idle], layer.expected(x, ids, weights)[~idle])
