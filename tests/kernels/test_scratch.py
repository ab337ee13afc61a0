"""Scratch is large enough for every kernel variant, may hold anything, and is bounded."""

import itertools

import numpy as np
import pytest

from tests.support.harness import (
    ACTIVATION_DTYPES,
    assert_close,
    assert_same_bits,
    guarded,
    make_backend,
    only,
    tree_map,
)
from tests.support.layers import INT4, KERNELS, UNQUANTIZED, Scheme, full_block, random_layer
from twinmoe import Block, Router, _ops
from twinmoe._functional.layer import NO_HINTS
from twinmoe._specs import Spec
from twinmoe._weights import formats

MAX_TOKENS = 257
EDGES = (1, 8, 9, 16, 17, 32, 33, 64, 65, 129, 257)


def one_token_each(slots):
    """Tiles are chosen by slots per expert, so unused slots bring a wider tile to the same rows."""
    ids = np.full((MAX_TOKENS, slots), -1)
    ids[:, slots // 2] = np.arange(MAX_TOKENS)
    return None, ids


# The number of experts, None for as many as tokens, and the ids of the largest batch.
ROUTINGS = {
    "one expert": (1, np.zeros((MAX_TOKENS, 1))),
    "one hot expert of many": (None, np.zeros((MAX_TOKENS, 1))),
    "even": (4, np.arange(2 * MAX_TOKENS).reshape(-1, 2) % 4),
    **{f"one token each of {slots} slots": one_token_each(slots) for slots in (1, 6, 16, 64)},
}


def sweep(backend, routing, scheme, dtype, token_counts, batch_invariant=False):
    count, ids = ROUTINGS[routing]
    layer = random_layer(count or MAX_TOKENS, 80, 48, scheme)
    x, ids = layer.inputs(MAX_TOKENS, 1, dtype)[0], ids.astype(np.int32)
    weights = np.random.default_rng(0).uniform(0.1, 1, ids.shape).astype(np.float32)
    want = layer.expected(x, ids, weights)
    for tokens in token_counts:
        experts = tree_map(lambda array, kept=count or tokens: array[:kept], layer.experts)
        y = backend.moe(
            x[:tokens], experts, ids[:tokens], weights[:tokens], batch_invariant=batch_invariant
        )
        assert_close(y, want[:tokens], f"at T={tokens}")


@only("guarded")
@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_token_count(backend, routing):
    sweep(backend, routing, INT4, "bfloat16", range(1, MAX_TOKENS + 1))


@only("guarded")
@pytest.mark.parametrize("dtype", ACTIVATION_DTYPES)
@pytest.mark.parametrize("scheme", [INT4, Scheme("int4", None, "float32"), *UNQUANTIZED], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_every_variant(backend, scheme, dtype, batch_invariant):
    for routing in ("one expert", "one hot expert of many", "one token each of 64 slots"):
        sweep(backend, routing, scheme, dtype, EDGES, batch_invariant)


@only("guarded")
@pytest.mark.parametrize("scheme", KERNELS[1:7], ids=str)
def test_every_format(backend, scheme):
    sweep(backend, "one expert", scheme, "float16", EDGES)
    sweep(backend, "one token each of 64 slots", scheme, "bfloat16", EDGES)


@only("emulated", "emulated-hopper")
@pytest.mark.parametrize("routing", ROUTINGS)
def test_tile_edges_emulated(backend, routing):
    sweep(backend, routing, INT4, "bfloat16", (1, 9, 17, 33) if "each" in routing else EDGES)


@only("emulated")
@pytest.mark.parametrize("scheme", [INT4, Scheme(group_size=128), UNQUANTIZED[0]], ids=str)
@pytest.mark.parametrize(
    ("sm_count", "hopper"), [*((n, False) for n in (1, 2, 5, 132, 400)), (2, True), (11, True)]
)
def test_any_number_of_sms(backend, scheme, sm_count, hopper):
    """The count decides where sums are split between thread blocks, unless `batch_invariant`."""
    from tests.support import emulator

    layer = random_layer(3, 464, 144, scheme)
    x, ids, weights = layer.inputs(30 if hopper else 10, 2)
    emulator.set_sm_count(3, hopper=hopper)
    invariant = backend.moe(x, layer.experts, ids, weights, batch_invariant=True)
    emulator.set_sm_count(sm_count, hopper=hopper)
    assert_close(backend.moe(x, layer.experts, ids, weights), layer.expected(x, ids, weights))
    assert_same_bits(backend.moe(x, layer.experts, ids, weights, batch_invariant=True), invariant)


@only("guarded", "emulated-hopper")
@pytest.mark.parametrize("act_order", [None, "apart"])
def test_any_number_of_shallow_tiles(backend, act_order):
    """From 1 to 9 for each SM, which choose Hopper's grid. Odd counts make uneven rounds."""
    from tests.support import emulator

    emulated = backend.call is emulator.call
    if emulated:
        emulator.set_sm_count(11, hopper=True)
    layer = random_layer(40, 144, 80 if emulated else 1040, act_order=act_order)
    for tokens in range(1, 12):
        layer.check(backend, *layer.inputs(tokens, 3))


@only("guarded", "emulated-hopper")
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_few_deep_tiles(backend, scheme):
    """Hopper splits their sums: narrow ones within a thread block, wide ones between several."""
    layer = random_layer(2, 4112, 32, scheme)
    for tokens in 1, 12, 40, 100, 160:
        x, ids, weights = layer.inputs(tokens, 1)
        layer.check(backend, x, np.ones_like(ids), weights)


@pytest.mark.parametrize("tokens", [1, 30, 200])
def test_old_contents_do_not_matter(device, tokens):
    layer = random_layer(8, 528, 144)
    x = layer.inputs(tokens, 1)[0]
    plain = Block(
        router=Router(weight=layer.values[0][:, 0], top_k=3),
        experts=layer.experts,
        shared=random_layer(1, 528, 80, UNQUANTIZED[0]).experts,
    )
    for block in plain, full_block(8, 528, 144):
        want = make_backend(f"torch-{device}").moe_block(x, block)
        for poison in (0x00, 0x01, 0x7F, 0xFF):
            assert_same_bits(guarded(device, poison).moe_block(x, block), want)


def packed_specs(scheme, experts, parts, rows, columns, orders):
    """With a bias, and with `orders` column orders to an expert."""
    kind, stacked = formats.FORMATS[scheme.format], orders == 2
    panels = formats.count_panels(rows, parts, stacked)
    codes = formats.packed_codes_shape(kind, experts, panels, columns)
    by_group = experts, panels, formats.count_packed_groups(columns, scheme.group_size), 64
    return [
        Spec(codes, "int32" if kind.scale_dtypes else scheme.dtype),
        Spec(by_group, scheme.dtype) if kind.scale_dtypes else None,
        Spec(by_group, "uint8") if kind.has_zeros else None,
        Spec((experts, 1 + stacked, 2, 64), "float32") if kind.has_global_scales else None,
        Spec((experts, panels, 1, 64), "float32"),
        Spec((experts, orders, columns), "int32") if orders else None,
    ]


def expert_arguments(experts, hidden, intermediate, scheme, orders, batch_invariant):
    """NVFP4 experts are calibrated, which takes the most."""
    calibrated = scheme.format == "nvfp4"
    operands = [
        *packed_specs(scheme, experts, 2, intermediate, hidden, orders),
        *packed_specs(scheme, experts, 1, hidden, intermediate, min(orders, 1)),
        Spec((experts, 2), "float32") if calibrated else None,
    ]
    sizes = *scheme[:2], *scheme[:2], hidden, intermediate
    activations = "nvfp4" if calibrated else None
    return operands, (*sizes, "silu", None, False, batch_invariant, activations)


def plan_scratch(tokens, top_k, experts, hidden, *rest):
    routing = Spec((tokens, top_k), "int32"), Spec((tokens, top_k), "float32")
    arrays, options = expert_arguments(experts, hidden, *rest)
    x = Spec((tokens, hidden), "bfloat16")
    plan = _ops.moe.plan([x, None, *routing, None, None, *arrays], (*options, None, *NO_HINTS))
    return plan.scratch.shape[0]


@pytest.mark.parametrize("orders", [0, 1, 2], ids=["plain", "act-order", "gate apart"])
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_batched_scratch_bound(scheme, orders):
    widths = 16, 7168
    cases = itertools.product((1, 48, 4096), (1, 17, 1024), widths, widths, (None, 1, 50))
    for case in *cases, (4, 2**19, 128, 128, 2**19), (4, 2**20, 128, 128, 2**20):
        experts, max_tokens, hidden, intermediate, expected_count = case
        arrays, options = expert_arguments(experts, hidden, intermediate, scheme, orders, False)
        x, counts = Spec((experts, max_tokens, hidden), "float16"), Spec((experts,), "int32")
        operands = [x, None, counts, Spec(x.shape[:2], "float32"), *arrays]
        options += (None, *NO_HINTS, expected_count)
        scratch = _ops.moe_batched.plan(operands, options).scratch.shape[0]
        width = intermediate + hidden * min(orders, 1)
        assert scratch <= experts * max_tokens * width * 2 + 72 * 2**20, case


@pytest.mark.parametrize("orders", [0, 1, 2], ids=["plain", "act-order", "gate apart"])
@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_scratch_bound(scheme, orders):
    for case in itertools.product(
        (0, 1, 3, 8, 100, 4096, 37_450, 2**17, 2**20, 2**24),
        (1, 8, 16, 1024),
        (1, 8, 384, 4096),
        (16, 2880, 7168, 2**16),
        (16, 2048, 2**16),
    ):
        tokens, top_k, _, hidden, intermediate = case
        bound = tokens * top_k * (hidden + intermediate) * 2 + 64 * 2**20
        for batch_invariant in (False, True):
            assert 0 <= plan_scratch(*case, scheme, orders, batch_invariant) <= bound, case


@pytest.mark.parametrize("scheme", KERNELS, ids=str)
def test_linear_scratch_bound(scheme):
    """Only act-order needs more as the batch grows: a reordered copy of x."""
    widths = 16, 7168, 2**16
    for case in itertools.product((0, 1, 100, 4096, 2**24), widths, widths, (0, 1)):
        tokens, rows, columns, orders = case
        packed = packed_specs(scheme, 1, 1, rows, columns, orders)
        options = scheme.format, scheme.group_size, rows, columns, False, None
        plan = _ops.linear.plan([Spec((tokens, columns), "float16"), *packed], options)
        assert 0 <= plan.scratch.shape[0] <= orders * tokens * columns * 2 + 64 * 2**20, case


@pytest.mark.parametrize("tokens", [0, 1, 16, 17, 4096, 2**17])
def test_block_scratch_bound(tokens):
    """Beyond a few tokens its parts take turns with one scratch, and add only what they pass on."""
    (arrays, options), (shared, _) = (
        expert_arguments(n, 7168, 2048, INT4, 0, False) for n in (384, 1)
    )
    x, router, gate = (Spec((rows, 7168), "bfloat16") for rows in (tokens, 384, 1))
    plan = _ops.moe_block.plan(
        [x, router, *[None] * 5, *arrays, *shared, gate],
        (8, "sigmoid", 1, 1, "top2", True, 1.0, *options, *options),
    )
    bound = tokens * 8 * (7168 + 2048) * 2 + 64 * 2**20 * (1 + (tokens <= 16))
    assert plan.scratch.shape[0] <= bound + tokens * (2 * 7168 + 9 * 8)


def test_router_scratch_bound():
    for tokens, experts in itertools.product((0, 1, 4096, 2**20, 2**24), (1, 8, 384, 4096)):
        operands = Spec((tokens, 7168), "bfloat16"), Spec((experts, 7168), "float32"), *[None] * 5
        plan = _ops.route.plan(operands, (1, "softmax", 1, 1, "top2", True, 1.0))
        assert 0 <= plan.scratch.shape[0] <= 64 * 2**20, (tokens, experts)
