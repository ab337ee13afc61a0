"""The backward kernels and LoRA's, against float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.gradients import (
    assert_near,
    expected,
    lora_operands,
    plain_moe,
    plain_route,
    pull_back,
    random_like,
    random_lora,
    wide,
)
from tests.support.harness import HOST, assert_same_bits, each_dtype, every_kernel, only, sanitized
from tests.support.layers import (
    INT4,
    INT4_ASYM,
    KERNELS,
    LOADS,
    MXFP4,
    NVFP4,
    SCHEMES,
    Dense,
    Scheme,
    full_block,
    random_dense,
    random_layer,
)
from twinmoe import Router
from twinmoe._functional import layer as core
from twinmoe._functional import stages
from twinmoe._weights.formats import HIDDEN_ACTS

small_kernels = only("guarded", "emulated")  # which are the same on Hopper


def differentiate(backend, layer, x, ids, weights, lora=None, dy=None, activations=None):
    dy = random_like(x) if dy is None else dy
    return pull_back(
        backend, core.moe, dy, x, layer.experts, ids, weights, activations, False, lora=lora
    )


def check(backend, layer, x, ids, weights, lora=None):
    got = differentiate(backend, layer, x, ids, weights, lora)
    function = partial(plain_moe, layer, ids, scale=lora and lora.scale)
    assert_near(
        got, expected(function, random_like(x), x=x, weights=weights, **lora_operands(lora))
    )
    return got


def check_dense(backend, dense, tokens, dtype="bfloat16", size=1):
    x = dense.inputs(tokens, dtype)
    dy = (size * random_like(np.empty((tokens, len(dense.values)), "float32"))).astype(dtype)
    got = pull_back(backend, core.linear, dy, x, dense.weight, False)
    assert_near(got, {"x": dy.astype(float) @ dense.values}, 0.005)


@every_kernel
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_format(backend, scheme):
    """Both sizes end inside an atom, and the inputs take a second tile."""
    check_dense(backend, random_dense(80, 336, scheme), 3)


@only("torch", "guarded", "emulated", "emulated-hopper")
@sanitized()
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_a_layer_in_each_format(backend, scheme):
    layer = random_layer(3, 144, 80, scheme, bias="bfloat16")
    inputs = layer.inputs(9, 2)
    assert_same_bits(
        check(backend, layer, *inputs)["y"], backend.moe(inputs[0], layer.experts, *inputs[1:])
    )


@every_kernel
def test_every_block_size(backend):
    layer = random_layer(12, 64, 32)
    check(backend, layer, *layer.loaded_inputs((*LOADS["prefill176"], 112, 160)))


@sanitized(scheme=[INT4_ASYM, NVFP4])
@only("emulated-hopper", "torch-cuda")
@pytest.mark.parametrize(
    "scheme",
    [INT4, INT4_ASYM, Scheme("int4", 128, "float16"), Scheme("int4", 256), NVFP4, MXFP4],
    ids=str,
)
def test_the_tile_for_few_rows(backend, scheme):
    """It has 384 columns, which groups of 256 do not suit."""
    layer = random_layer(8, 528, 32, scheme)
    inputs = layer.loaded_inputs((1, 17, 40, 64, 80, 81, 0, 0))
    check(backend, layer, *inputs, random_lora(layer, (8, 24, 8)))


@sanitized()
@only("emulated", "emulated-hopper", "torch-cuda")
@pytest.mark.parametrize("ranks", [None, (8, 16, 24)])
def test_spans_sum_alike_together_and_apart(backend, ranks):
    """Few slots give each 384 channels a thread block, and many do not."""
    layer = random_layer(2, 64, 784, bias="bfloat16")
    (x, ids, weights), lora = layer.inputs(35, 2), ranks and random_lora(layer, ranks)
    check(backend, layer, x, ids, weights, lora)

    def run(top_k):
        more = ((0, 0), (0, top_k - 2))
        routing = np.pad(ids, more, constant_values=-1), np.pad(weights, more)
        arguments = random_like(x), x, layer.experts, *routing, None, True
        got = pull_back(backend, core.moe, *arguments, lora=lora)
        return got["y"], got["x"], got["weights"][:, :2]

    assert_same_bits(run(2), run(512))


@every_kernel
def test_a_pipeline_that_wraps_around(backend):
    check_dense(backend, random_dense(592, 1040, NVFP4), 20)


@every_kernel
@each_dtype
@pytest.mark.parametrize("act_order", ["down", "all", "apart"])
def test_act_order(backend, act_order, dtype):
    layer = random_layer(3, 80, 48, INT4_ASYM, act_order=act_order)
    check(backend, layer, *layer.inputs(7, 2, dtype))
    check(backend, layer, *layer.inputs(7, 2, dtype), random_lora(layer))
    check_dense(backend, random_dense(48, 80, INT4, act_order=True), 5, dtype)


@small_kernels
@pytest.mark.parametrize("weight_inputs", [False, True])
@pytest.mark.parametrize("hidden_act", HIDDEN_ACTS)
def test_activations(backend, hidden_act, weight_inputs):
    options = {"hidden_act": hidden_act, "weight_inputs": weight_inputs, "bias": "float32"}
    layer = random_layer(3, 80, 48, gains=(2, 2, 1), **options)
    x, ids, weights = layer.inputs(12, 2)
    weights[0, 0] = 0
    check(backend, layer, x, ids, weights)
    check(backend, layer, x, ids, weights, random_lora(layer, (8 * HIDDEN_ACTS[hidden_act], 8, 8)))


@every_kernel
@pytest.mark.parametrize("act_order", [None, "apart"])
def test_what_is_clamped_has_no_gradient(backend, act_order):
    """Many values lie within a rounding of the limit."""
    options = {"hidden_act": "swiglu_oai", "clamp": 1.01, "act_order": act_order}
    layer = random_layer(2, 64, 128, MXFP4, **options)
    check(backend, layer, *layer.inputs(40, 1))


@every_kernel
def test_small_scales_survive_float16(backend):
    stored = random_dense(64, 64, scheme := Scheme("int4", 32, "float32")).stored
    dense = Dense(scheme, stored._replace(scales=stored.scales * np.float32(1e-6)))
    check_dense(backend, dense, 4, "float16", size=1e4)


@every_kernel
@pytest.mark.parametrize("ratio", [10, 0.1])
def test_gate_and_up_keep_their_global_scales(backend, ratio):
    layer = random_layer(2, 64, 64, NVFP4, gains=(ratio**0.5, ratio**-0.5, 1))
    check(backend, layer, *layer.inputs(16, 2))


@every_kernel
@pytest.mark.parametrize("ranks", [None, (8, 8, 8)])
def test_idle_slots_and_experts_get_zeros(backend, ranks):
    layer = random_layer(4, 80, 48)
    x, ids, weights = layer.inputs(6, 3)
    ids[ids == 2], ids[0], ids[1], ids[3, 0] = -1, 4, 1, 2**31 - 1
    lora, idle = ranks and random_lora(layer, ranks), (ids < 0) | (ids > 3)
    clean = check(backend, layer, x, ids, weights, lora)
    dy = random_like(x)
    x[0], dy[0], weights[idle] = np.nan, np.nan, np.nan
    assert_same_bits(differentiate(backend, layer, x, ids, weights, lora, dy), clean)
    assert not clean["weights"][idle].any()
    assert not clean["x"][0].any()
    assert not any(clean[name][2].any() for name in lora_operands(lora))


@every_kernel
def test_a_down_of_another_format(backend):
    layer = random_layer(2, 64, 64, down_scheme=Scheme("int8_asym", None, "float32"))
    check(backend, layer, *layer.inputs(5, 2))


@small_kernels
def test_a_map_of_experts_and_tokens_in_fp8(backend):
    layer, expert_map = random_layer(2, 128, 32), np.array([1, -1, 0], np.int32)
    x, _, weights = layer.inputs(6, 2)
    codes, ids = x.astype("float8_e4m3fn"), np.arange(12, dtype=np.int32).reshape(6, 2) % 3
    lora, dy = random_lora(layer, (0, 0, 8)), random_like(x)
    given = {"expert_map": expert_map, "x_scales": np.ones((6, 1), np.float32), "lora": lora}
    got = pull_back(backend, core.moe, dy, codes, layer.experts, ids, weights, None, False, **given)
    plain = partial(plain_moe, layer, expert_map[ids], wide(codes), scale=lora.scale)
    assert_near(got, expected(plain, dy, weights=weights, **lora_operands(lora)))


@every_kernel
def test_a_gated_shared_expert(backend):
    block, x = full_block(4, 80, 48), random_like(np.empty((20, 80), "bfloat16"), 1)
    arguments = core.moe_block, random_like(x), x, block, None, False
    got, want = pull_back(backend, *arguments), pull_back(HOST, *arguments)
    assert_same_bits(got["y"], backend.moe_block(x, block))
    assert_near(got, {name: array.astype(float) for name, array in want.items()})


@every_kernel
@pytest.mark.parametrize("ranks", [None, (8, 8, 8)])
def test_a_tokens_gradient_can_be_invariant(backend, ranks):
    layer = random_layer(2, 128, 64)
    (x, ids, weights), lora = layer.inputs(100, 2), ranks and random_lora(layer, ranks)

    def run(rows):
        arguments = random_like(x)[rows], x[rows], layer.experts, ids[rows], weights[rows]
        got = pull_back(backend, core.moe, *arguments, None, True, lora=lora)
        return got["y"][-2:], got["x"][-2:], got["weights"][-2:]

    assert_same_bits(run(slice(98, None)), run(slice(None)))


@only("torch")
def test_a_forward_pass_in_several_parts(backend):
    """It takes 2^20 slots at a time, and each part must save to its own place."""
    layer = random_layer(2, 16, 16)
    x, ids = layer.inputs(1030, 1)[0], np.full((1030, 1024), -1, np.int32)
    ids[:, [5, -1]] = 0, 1
    check(backend, layer, x, ids, np.ones(ids.shape, np.float32), random_lora(layer))


@small_kernels
def test_no_tokens(backend):
    layer = random_layer(2, 64, 32)
    x, ids, weights = layer.inputs(0, 2)
    lora = random_lora(layer)
    got = differentiate(backend, layer, x, ids, weights, lora)
    assert all(got[n].shape == a.shape and not got[n].any() for n, a in lora_operands(lora).items())
    router = Router(weight=np.ones((2, 64), "float32"), top_k=2)
    assert not pull_back(backend, core.route, weights, x, router)["weight"].any()


@only("torch", "guarded", "emulated")
@sanitized()
@pytest.mark.parametrize(
    ("ranks", "dtype"),
    [
        ((16, 16, 16), "bfloat16"),
        ((128, 128, 128), "bfloat16"),
        ((24, 0, 0), "float32"),
        ((0, 12, 0), "float16"),
        ((0, 0, 40), "bfloat16"),
        ((1, 20, 9), "bfloat16"),
    ],
    ids=str,
)
def test_lora(backend, ranks, dtype):
    layer = random_layer(2, 144, 80)
    check(backend, layer, *layer.loaded_inputs((3, 70)), random_lora(layer, ranks, dtype))


@every_kernel
def test_lora_on_large_blocks(backend):
    layer = random_layer(2, 1040, 32, bias="bfloat16")
    check(backend, layer, *layer.loaded_inputs((270, 9)), random_lora(layer))


@every_kernel
@pytest.mark.parametrize(
    ("ranks", "act_order"),
    [((16, 8, 32), None), ((8, 40, 24), None), ((24, 24, 8), "apart")],
    ids=str,
)
def test_lora_on_rows_of_several_tiles(backend, ranks, act_order):
    """The factors need copying, which only one of an expert's blocks does."""
    layer = random_layer(3, 272, 272, act_order=act_order)
    check(backend, layer, *layer.loaded_inputs((9, 0, 180)), random_lora(layer, ranks, "float32"))


@every_kernel
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_lora_is_not_scaled_with_the_weights(backend, scheme):
    """The backward GEMM sums both in the same accumulators."""
    layer = random_layer(2, 64, 32, scheme)
    check(backend, layer, *layer.inputs(5, 2), random_lora(layer))


@every_kernel
@pytest.mark.parametrize("activations", ["fp8", "nvfp4"])
def test_quantized_activations_pass_straight_through(backend, activations):
    """With x on the grid already, only rounding down's inputs is left to pass."""
    layer = random_layer(2, 128, 128)
    x, ids, weights = layer.inputs(8, 2)
    x = np.where(x > 0, 1.5, -3).astype(x.dtype) * x.dtype.type(7 if activations == "fp8" else 1)
    x = (x.astype("float32") / 16).astype(x.dtype)
    got = differentiate(backend, layer, x, ids, weights, activations=activations)
    assert_same_bits(
        got.pop("y"), backend.moe(x, layer.experts, ids, weights, activations=activations)
    )
    want = differentiate(backend, layer, x, ids, weights)
    assert_near(got, {name: want[name].astype(float) for name in got})
    lora = random_lora(layer)
    adapted = differentiate(backend, layer, x, ids, weights, lora, activations=activations)
    assert_near(
        adapted, {"x": differentiate(backend, layer, x, ids, weights, lora)["x"].astype(float)}
    )


@every_kernel
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ranks", [None, (8, 8, 8)])
def test_batches(backend, ranks, weighted):
    layer, counts = random_layer(3, 80, 48, act_order="all"), np.array([5, 0, 99], np.int32)
    x, _, weights = layer.inputs(3 * 20, 1)
    ids = np.where(np.arange(20) < counts[:, None], np.arange(3)[:, None], -1).reshape(-1, 1)
    lora, dy = ranks and random_lora(layer, ranks), random_like(x)
    weights = weights.astype("bfloat16") if weighted else np.ones_like(weights)
    function = partial(plain_moe, layer, ids, scale=lora and lora.scale)
    want = expected(function, dy, x=x, weights=weights, **lora_operands(lora))
    for array in x, dy, weights:
        array[ids[:, 0] < 0] = np.nan
    shape, given = (3, 20, 80), weights.reshape(3, 20) if weighted else None
    arguments = x.reshape(shape), layer.experts, counts, None, False, given, None
    got = pull_back(backend, core.moe_batched, dy.reshape(shape), *arguments, lora=lora)
    got = {name: array.reshape(want[name].shape) for name, array in got.items()}
    got["y"][ids[:, 0] < 0] = 0
    assert_near(got, {name: want[name] for name in got})
    assert ("weights" in got) == weighted


@every_kernel
@pytest.mark.parametrize("projection", ["gate_up", "down"])
@pytest.mark.parametrize("act_order", [None, "all", "apart"])
def test_grouped_matmul(backend, act_order, projection):
    layer, counts = random_layer(3, 80, 48, act_order=act_order), np.array([4, 0, 5], np.int32)
    matrix = layer.values[2] if projection == "down" else np.concatenate(layer.values[:2], 1)
    dy, x = (random_like(np.empty((12, width), "bfloat16")) for width in matrix.shape[1:])
    want = np.zeros(x.shape)
    want[:9] = np.einsum("tn,tnk->tk", dy[:9].astype(float), matrix.repeat(counts, 0))
    dy[9:] = np.nan
    got = pull_back(backend, stages.grouped_matmul, dy, x, layer.experts, counts, projection, False)
    assert_near(got, {"x": want})


@small_kernels
@each_dtype
@pytest.mark.parametrize("weighted", [False, True])
def test_combine_tokens_with_rows_read_twice_or_never(backend, weighted, dtype):
    rows = np.array([[0, 3], [3, -1], [6, 1], [3, 3]], np.int32)
    values, dy = random_like(np.empty((6, 272), dtype), 1), random_like(np.empty((4, 272), dtype))
    weights = random_like(np.empty((4, 2), "float32")) if weighted else np.ones((4, 2))
    valid = torch.from_numpy((rows >= 0) & (rows < 6))

    def plain(values, weights):
        return (values[torch.from_numpy(rows % 6)] * (weights * valid)[..., None]).sum(1)

    want = expected(plain, dy, values=values, weights=weights)
    got = pull_back(backend, stages.combine_tokens, dy, values, rows, weights if weighted else None)
    assert_near(got, {name: want[name] for name in ("y", "values", *["weights"] * weighted)})


def check_router(backend, router, x, token_ids=None):
    ids, weights = HOST.route(x, router, token_ids)
    names = [n for n in ("weight", "bias", "expert_scales") if getattr(router, n) is not None]
    arrays = {name: getattr(router, name) for name in names}
    want = expected(partial(plain_route, router, ids), dy := random_like(weights), x=x, **arrays)
    got = pull_back(backend, core.route, dy, x, router, token_ids)
    del want["y"]
    assert_near(got, want)


def random_router(experts, dtype, **options):
    rng = np.random.default_rng(3)
    weight = rng.normal(0, 0.3, (experts, 80)).astype(dtype)
    bias, scales = rng.uniform(0.5, 1.5, (2, experts)).astype(dtype)
    return Router(weight=weight, bias=bias, expert_scales=scales, top_k=3, **options)


@small_kernels
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    ("scoring", "experts", "dtype", "x_dtype"),
    [
        ("softmax", 70, "float32", "float16"),
        ("sigmoid", 8, "bfloat16", "bfloat16"),
        ("sqrt_softplus", 5, "float16", "bfloat16"),
    ],
)
def test_router(backend, scoring, experts, dtype, x_dtype, renormalize):
    router = random_router(
        experts, dtype, scoring=scoring, renormalize=renormalize, scaling_factor=2.5
    )
    check_router(backend, router, random_like(np.empty((21, 80), x_dtype)))


@small_kernels
def test_a_table_with_repeated_and_absent_experts_over_many_tokens(backend):
    table = np.array([[0, 1, 2], [3, 3, 1], [2, 9, 0]], np.int32)
    router = replace(random_router(4, "float32"), table=table)
    x = random_like(np.empty((600, 80), "bfloat16"))
    check_router(backend, router, x, np.arange(600, dtype=np.int32) % 3)
