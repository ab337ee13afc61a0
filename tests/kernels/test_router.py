"""The router against the oracle, and on logits that have no clear winner."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import oracle
from tests.support.blocks import gated_block
from tests.support.harness import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    assert_close,
    assert_same_bits,
    every_backend,
    only,
    sanitized,
)
from tests.support.layers import random_layer
from tests.support.router_cases import assert_distinct_and_in_range, check_router, random_inputs
from twinmoe import Router

BIAS = np.random.default_rng(2).uniform(-0.2, 0.2, 32).astype(np.float32)
DEEPSEEK = {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "scaling_factor": 2.5}
each_scoring = pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])


def route_logits(backend, logits, **options):
    """Routes rows of exactly these logits."""
    logits = np.array(logits, np.float32)
    x = np.eye(len(logits), 16).astype("bfloat16")
    weight = np.zeros((logits.shape[1], 16), np.float32)
    weight[:, : len(logits)] = logits.T
    return backend.route(x, Router(weight=weight, **options))


@pytest.mark.parametrize(
    "option",
    [
        {"scoring": "sigmoid"},
        {"scoring": "sqrt_softplus"},
        {"bias": 5 * BIAS},
        {"selection_bias": BIAS},
        {"num_groups": 4, "top_groups": 2},
        {"renormalize": False},
        {"scaling_factor": 2.827},
        {"expert_scales": (1 + 9 * BIAS).astype("bfloat16")},
        {"selection_bias": BIAS, **DEEPSEEK},
        {"num_groups": 8, "top_groups": 2, "group_scoring": "max"},
    ],
    ids="+".join,
)
def test_each_option_takes_effect(backend, option):
    x, weight = random_inputs(21, 32, 80)
    _, plain = check_router(backend, x, weight, top_k=4)
    _, changed = check_router(backend, x, weight, top_k=4, **option)
    assert not np.allclose(plain, changed, rtol=0.01)


@only("guarded", "emulated")
@pytest.mark.parametrize("dtype", ACTIVATION_DTYPES)
@pytest.mark.parametrize("weight_dtype", FLOAT_DTYPES)
def test_dtypes(backend, dtype, weight_dtype):
    for tokens in (1, 9, 70):
        x, weight = random_inputs(tokens, 32, 272, dtype, weight_dtype)
        check_router(
            backend, x, weight, top_k=6, selection_bias=BIAS.astype(weight_dtype), **DEEPSEEK
        )
        check_router(backend, x, weight, top_k=6, bias=(5 * BIAS).astype(weight_dtype))


@only("guarded", "emulated")
@each_scoring
@pytest.mark.parametrize(
    ("experts", "hidden", "top_k", "num_groups", "top_groups"),
    [
        (1, 16, 1, 1, 1),
        (7, 48, 7, 1, 1),
        (33, 2880, 5, 3, 2),
        (40, 64, 3, 40, 5),
        (160, 80, 6, 80, 3),
        (256, 64, 8, 8, 4),
        (896, 64, 16, 1, 1),
        (4096, 16, 40, 64, 33),
    ],
)
def test_sizes(backend, scoring, experts, hidden, top_k, num_groups, top_groups):
    x, weight = random_inputs(5, experts, hidden)
    groups = {"num_groups": num_groups, "top_groups": top_groups}
    check_router(backend, x, weight, top_k=top_k, scoring=scoring, **groups)


@only("guarded")
@pytest.mark.parametrize("weight_dtype", ["bfloat16", "float32"])
def test_token_counts_at_full_width(backend, weight_dtype):
    for tokens in (1, 8, 17, 65, 257):
        check_router(backend, *random_inputs(tokens, 72, 7168, weight_dtype=weight_dtype), top_k=8)


@only("guarded")
@pytest.mark.parametrize("dtype", ACTIVATION_DTYPES)
@pytest.mark.parametrize("weight_dtype", FLOAT_DTYPES)
def test_large_batch(backend, dtype, weight_dtype):
    """A batch that fills the GPU takes wider tiles, which must give the same bits."""
    x, weight = random_inputs(2100, 72, 272, dtype, weight_dtype)
    options = {"top_k": 4, "bias": np.resize(BIAS, 72)}
    ids, weights = check_router(backend, x, weight, **options)
    assert_same_bits(
        backend.route(x[-3:], Router(weight=weight, **options)), (ids[-3:], weights[-3:])
    )


@sanitized()
@only("torch", "emulated", "emulated-hopper")
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "weight_dtype", "options"),
    [
        (380, 128, 48, "bfloat16", DEEPSEEK),
        (130, 1013, 80, "float16", {"num_groups": 1013, "top_groups": 20}),
        (1400, 10, 2112, "bfloat16", {}),
        (1100, 120, 80, "float32", {"num_groups": 5, "top_groups": 2}),
        (1100, 128, 80, "bfloat16", {}),
        (2100, 63, 16, "bfloat16", {"scoring": "sqrt_softplus"}),
    ],
)
def test_staged_tiles_give_the_bits_of_a_few_tokens(
    backend, tokens, experts, hidden, weight_dtype, options
):
    x, weight = random_inputs(tokens, experts, hidden, weight_dtype=weight_dtype)
    ids, weights = check_router(backend, x, weight, top_k=8, **options)
    few = np.s_[:: tokens // 2 + 1]
    got = backend.route(x[few], Router(weight=weight, top_k=8, **options))
    assert_same_bits(got, (ids[few], weights[few]))


@only("torch", "jax")
def test_more_logits_than_one_pass(backend):
    x, weight = random_inputs(64, 4096, 16)
    ids, weights = check_router(backend, x, weight, top_k=2)
    rows = np.random.default_rng(0).integers(64, size=2**23 // 4096 + 77)
    got = backend.route(x[rows], Router(weight=weight, top_k=2))
    assert_same_bits(got, (ids[rows], weights[rows]))


@only("torch", "emulated")
def test_largest_top_k(backend):
    logits = np.random.default_rng(0).permutation(1100) / 256
    ids, _ = route_logits(backend, [logits], top_k=1024)
    assert ids[0].tolist() == np.argsort(-logits)[:1024].tolist()


@each_scoring
def test_ties_go_to_the_lower_index(backend, scoring):
    logits = np.zeros((3, 96))
    logits[1, [90, 64, 33, 32, 5]] = 1
    logits[2, [95, 40]] = 1, 2
    ids, _ = route_logits(backend, logits, top_k=4, scoring=scoring)
    assert ids.tolist() == [[0, 1, 2, 3], [5, 32, 33, 64], [40, 95, 0, 1]]


@only("torch", "emulated")
def test_groups_are_rated_by_their_two_best_or_their_best(backend):
    logits = [
        [3, -9, -9, 1, 1, -9, 0.5, 0.5, 0.5],  # not by the best, nor by the sum of all
        [-9, -9, -9, 1, 0, 2, 2, 1, 0],  # tied groups
    ]
    ids, _ = route_logits(backend, logits, top_k=3, scoring="sigmoid", num_groups=3)
    assert ids.tolist() == [[3, 4, 5], [5, 3, 4]]
    options = {"scoring": "sigmoid", "num_groups": 3, "group_scoring": "max"}
    assert route_logits(backend, logits, top_k=3, **options)[0].tolist() == [[0, 1, 2], [5, 3, 4]]


@only("torch", "emulated")
def test_dropped_groups_lose_to_negative_scores(backend):
    """Masking a dropped group's scores with 0 would choose it here."""
    x, weight = random_inputs(9, 32, 80)
    check_router(backend, x, weight, top_k=8, selection_bias=BIAS - 2, **DEEPSEEK)


@each_scoring
@pytest.mark.parametrize("groups", [{}, {"num_groups": 8, "top_groups": 2}], ids=["flat", "groups"])
def test_nan_and_inf_rows(backend, scoring, groups):
    x, weight = random_inputs(9, 64, 48)
    options = {"top_k": 6, "scoring": scoring, **groups}
    clean = check_router(backend, x, weight, **options)
    x[0], x[2], x[4, 0], x[6, -1], x[8] = np.nan, np.inf, np.inf, -np.inf, 3e38
    ids, weights = backend.route(x, Router(weight=weight, **options))
    assert_distinct_and_in_range(ids, 64)
    assert ids[0].tolist() == list(range(6))
    assert_same_bits((ids[1::2], weights[1::2]), (clean[0][1::2], clean[1][1::2]))


@only("torch", "emulated")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("num_groups", [1, 4])
def test_bias_that_is_not_finite(backend, value, num_groups):
    x, weight = random_inputs(3, 32, 16)
    bias = np.full(32, value, np.float32)
    router = Router(weight=weight, top_k=5, selection_bias=bias, num_groups=num_groups)
    ids, weights = backend.route(x, router)
    assert ids.tolist() == [list(range(5))] * 3
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-6)


@each_scoring
def test_renormalizing_zero_scores(backend, scoring):
    """In the second row softmax gives everything to an expert that the bias rules out."""
    logits = np.full((2, 32), -200.0)
    logits[1, 0] = 200
    bias = np.arange(32, dtype=np.float32)
    ids, weights = route_logits(backend, logits, top_k=4, scoring=scoring, selection_bias=bias)
    assert ids.tolist() == [[31, 30, 29, 28]] * 2
    assert ((weights >= 0) & (weights <= 1)).all()


@only("torch", "emulated")
def test_softmax_of_large_logits(backend):
    logits = np.add.outer([1e5, -1e5], [0, 2, 1, -5])
    ids, weights = route_logits(backend, logits, top_k=2, renormalize=False)
    assert ids.tolist() == [[1, 2]] * 2
    want = np.exp([2, 1]) / np.exp([0, 2, 1, -5]).sum()
    np.testing.assert_allclose(weights, [want] * 2, rtol=1e-5)


@only("torch", "emulated")
def test_sqrt_softplus_far_from_zero(backend):
    logits = [[-60, -20, 0, 20, 200, 1e30]]
    options = {"top_k": 6, "scoring": "sqrt_softplus", "renormalize": False}
    _, weights = route_logits(backend, logits, **options)
    np.testing.assert_allclose(weights, np.logaddexp(0, logits)[:, ::-1] ** 0.5, rtol=1e-5)


@sanitized()
@every_backend
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_table_chooses_and_the_scores_weight(backend, dtype):
    x, weight = random_inputs(7, 48, 80)
    table = np.random.default_rng(0).integers(48, size=(20, 40)).astype(dtype)
    table[3, :2] = -1, 48
    token_ids = np.array([19, 0, 3, 3, -1, 20, np.iinfo(dtype).max], dtype)
    options = {"top_k": 40, "scoring": "sqrt_softplus", "scaling_factor": 1.5}
    ids, weights = backend.route(x, Router(weight=weight, table=table, **options), token_ids)

    want = np.concatenate([table[token_ids[:4]], np.full((3, 40), -1)])
    want[want == 48] = -1
    assert_same_bits(ids, want.astype(np.int32))
    scores = np.take_along_axis(oracle.scores(x, weight, "sqrt_softplus"), want, 1) * (want >= 0)
    total = scores.sum(axis=1, keepdims=True).clip(min=1e-30)
    np.testing.assert_allclose(weights, 1.5 * scores / total, rtol=5e-5)


@only("torch")
def test_token_ids_follow_the_passes(backend):
    x, weight = random_inputs(2**23 // 4096 + 77, 4096, 16)
    token_ids = np.arange(len(x), dtype=np.int32)
    router = Router(weight=weight, top_k=1, table=token_ids[::-1, None].copy())
    assert_same_bits(backend.route(x, router, token_ids)[0], router.table)


@only("torch", "jax", "emulated-hopper")
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_block_routes_by_its_table(backend, tokens):
    x, block = gated_block(tokens, 5, ("float32", "float32"))
    table, token_ids = np.int32([[4], [2], [0]]), np.arange(tokens, dtype=np.int32) % 3
    hashed = replace(block, router=replace(block.router, table=table))
    routed = random_layer(5, 16, 16).expected(x, table[token_ids], np.ones((tokens, 1)))
    shared = oracle.expert(x, *(matrix[0] for matrix in random_layer(1, 16, 16).values))
    want = routed + oracle.scores(x, block.shared_gate, "sigmoid") * shared
    assert_close(backend.moe_block(x, hashed, token_ids=token_ids), want, narrowings=4)
    assert_same_bits(backend.moe_block(x, block, token_ids=token_ids), backend.moe_block(x, block))


@only("torch", "jax")
def test_a_table_is_checked(backend):
    x, weight = random_inputs(3, 32, 16)
    router, token_ids = (
        Router(weight=weight, top_k=2, table=np.zeros((9, 2), "i4")),
        np.int32([0] * 3),
    )
    for changes, given, message in [
        ({}, None, "needs token_ids"),
        ({}, token_ids[:2], r"token_ids must have shape \[3\]"),
        ({"top_k": 3}, token_ids, r"router.table must have shape \[vocabulary, 3\]"),
        ({"selection_bias": BIAS}, token_ids, "without selection_bias"),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.route(x, replace(router, **changes), given)
