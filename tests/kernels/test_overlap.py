"""Kernels that run beside each other (csrc/common/pdl.h) give what they would give in turn."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

import twinmoe.torch as tm
from tests.support.blocks import gated_block, in_parts
from tests.support.harness import Torch, assert_same_bits, every_kernel, only, sanitized, tree_map
from tests.support.layers import INT4, NVFP4, Scheme, calibrate, random_layer
from tests.support.torch_cases import assert_same, capture
from twinmoe import Block, Router

# Each is the shared expert's scheme and options, whether it has a gate, and the activations.
BLOCKS = {
    "plain": (INT4, {}, False, None),
    "unquantized": (Scheme("unquantized", None), {}, False, "fp8"),
    "gated": (INT4, {}, True, None),
    "gated inputs": (INT4, {"weight_inputs": True, "bias": "float32"}, True, None),
    "act-order": (INT4, {"act_order": "all"}, False, None),
    "gate apart": (INT4, {"act_order": "apart"}, True, None),
    "calibrated": (NVFP4, {}, True, "nvfp4"),
}


def make_block(name, hidden, intermediate):
    scheme, options, gated, activations = BLOCKS[name]
    layer = random_layer(6, hidden, intermediate, act_order=options.get("act_order"))
    shared = random_layer(1, hidden, intermediate, scheme, **options)
    weight = np.random.default_rng(0).standard_normal((7, hidden), np.float32) / hidden**0.5
    block = Block(
        router=Router(weight=weight[:6], top_k=2),
        experts=layer.experts,
        shared=calibrate(shared) if activations == "nvfp4" else shared.experts,
        shared_gate=weight[6:] if gated else None,
    )
    return layer, block, activations


@every_kernel
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_has_the_bits_of_its_parts(backend, name):
    layer, block, activations = make_block(name, 80, 48)
    for tokens in 1, 16, 17:
        x = layer.inputs(tokens, 2)[0]
        y = backend.moe_block(x, block, activations=activations, batch_invariant=True)
        assert_same_bits(y, in_parts(backend.call, x, block, activations))


def check_gate(backend, tokens, experts, dtypes):
    x, block = gated_block(tokens, experts, dtypes)
    y = backend.moe_block(x, block, batch_invariant=True)
    assert_same_bits(y, in_parts(backend.call, x, block, None))


@every_kernel
@pytest.mark.parametrize("dtypes", [*product(["bfloat16", "float32"], repeat=2)], ids=str)
def test_a_gate_of_any_dtype_joins_the_router(backend, dtypes):
    for tokens, experts in (1, 16), (9, 33), (40, 32):
        check_gate(backend, tokens, experts, dtypes)


@only("guarded")
@pytest.mark.parametrize(
    ("tokens", "experts"), [(600, 256), (2**17 + 5, 2), (2**23 // 4096 + 77, 4096)]
)
def test_a_gate_joins_the_router_of_a_large_batch(backend, tokens, experts):
    """The router's logits come whole, then the gate's do too, and then both come in passes."""
    check_gate(backend, tokens, experts, ["bfloat16"] * 2)


@sanitized(act_order=[None, "apart"])
@only("guarded", "emulated-hopper", "torch-cuda")
@pytest.mark.parametrize("act_order", [None, "all", "apart"])
def test_a_cluster_shares_a_tile(backend, act_order):
    from tests.support import emulator

    if backend.call is emulator.call:
        emulator.set_sm_count(20, hopper=True)
    layer = random_layer(2, 4112, 80, Scheme(group_size=128), act_order=act_order, bias="float32")
    for tokens in 1, 2:
        layer.check(backend, *layer.inputs(tokens, 1))
    x, ids, weights = layer.inputs(2, 1)
    ids[0] = -1  # which leaves a cluster without a tile
    layer.check(backend, x, ids, weights)


@sanitized(top_k=[3, 16])
@only("guarded", "emulated-hopper", "torch-cuda")
@pytest.mark.parametrize("top_k", [2, 3, 8, 16])
def test_a_lone_token_is_combined_as_in_a_batch(backend, top_k):
    from tests.support import emulator

    if backend.call is emulator.call:
        emulator.set_sm_count(9, hopper=True)
    layer = random_layer(16, 208, 80, NVFP4 if top_k == 3 else INT4, bias="float32")
    x, ids, weights = layer.inputs(4, top_k)
    ids[1, 0], ids[2], ids[3] = -1, -1, ids[3, 0]
    together = backend.moe(x, layer.experts, ids, weights, batch_invariant=True)
    layer.assert_close(together, layer.expected(x, ids, weights))
    for own in np.arange(4)[:, None]:
        alone = backend.moe(x[own], layer.experts, ids[own], weights[own], batch_invariant=True)
        assert_same_bits(alone, together[own])


@sanitized()
@only("guarded", "torch-cuda")
@pytest.mark.parametrize("hidden", [4160, 4176])
def test_rows_are_discarded_only_after_their_sum(backend, hidden):
    """A GPU drops so many from L2 once they are summed, if they are whole cache lines."""
    layer = random_layer(12, hidden, 16)
    x, ids, weights = layer.inputs(100, 11)
    ids[::3, 1] = -1
    layer.check(backend, x, ids, weights)


def check_replays(run, xs):
    """In a graph, calls follow each other most closely, and find each other's values in scratch."""
    wanted = []
    for x in xs:
        wanted.append(run(x))
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        wrong = sum((y != want).sum() for y, want in zip([*map(run, xs)], wanted, strict=True))
    for _ in range(200):
        graph.replay()
        assert wrong.item() == 0
    return wanted


@pytest.mark.gpu
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_in_a_row(name):
    layer, block, activations = make_block(name, 4096, 256)
    put = Torch("cuda").put
    block, xs = tree_map(put, block), put(layer.inputs(48, 2)[0]).split([1, 1, 1, 2, 3, 8, 15, 17])
    check_replays(lambda x: tm.moe_block(x, block, activations), xs)
    ys = check_replays(lambda x: tm.moe_block(x, block, activations, True), xs)
    for x, y in zip(xs, ys, strict=True):
        assert_same(y, in_parts(tm._binding.call, x, block, activations))
    check_replays(lambda x: tm.moe_block(x, replace(block, shared=None, shared_gate=None)), xs)


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, "fp8"])
def test_passes_in_a_row(activations):
    layer, put = random_layer(4, 1024, 256), Torch("cuda").put
    experts, x = tree_map(put, layer.experts), put(layer.inputs(4 * 200, 1)[0]).view(4, 200, -1)
    loads = [x.new_tensor([n, 1, n, n], dtype=torch.int32) for n in (3, 200, 40, 3, 40, 200)]

    def run(counts):
        return tm.moe_batched(x, experts, counts, activations)[:, 0]

    check_replays(run, loads)
