"""Small blocks with a shared expert, and what they should give."""

import numpy as np

from tests.support import oracle
from tests.support.harness import assert_close, spec_of
from tests.support.layers import random_layer
from twinmoe import Block, Router
from twinmoe._functional import layer as _layer


def check_block(backend, shared_scheme, dtype, tokens, gated=False):
    layer = random_layer(4, 144, 64)
    shared = shared_scheme and random_layer(1, 144, 80, shared_scheme)
    x = layer.inputs(tokens, 2, dtype)[0]
    weight = np.random.default_rng(1).standard_normal((4, 144), np.float32) / 12
    router = {"weight": weight, "top_k": 2, "scoring": "sigmoid", "scaling_factor": 2.5}
    gate = 2 * weight[:1, ::-1].copy() if gated else None
    block = Block(
        router=Router(**router),
        experts=layer.experts,
        shared=shared and shared.experts,
        shared_gate=gate,
    )
    want = layer.expected(x, *oracle.route(x, **router))
    if shared:
        share = oracle.scores(x, gate, "sigmoid") if gated else 1
        want += share * oracle.expert(x, *(matrix[0] for matrix in shared.values))
    y = backend.moe_block(x, block)
    assert spec_of(y) == spec_of(x)
    assert_close(y, want)


def gated_block(tokens, experts, dtypes):
    layer, shared = random_layer(experts, 16, 16), random_layer(1, 16, 16)
    weight = np.random.default_rng(0).standard_normal((experts + 1, 16), np.float32) / 4
    block = Block(
        router=Router(weight=weight[1:].astype(dtypes[0]), top_k=1),
        experts=layer.experts,
        shared=shared.experts,
        shared_gate=weight[:1].astype(dtypes[1]),
    )
    return layer.inputs(tokens, 1)[0], block


def in_parts(call, x, block, activations):
    *routing, shared = _layer.begin_block(call, x, block, activations, True, None)
    return _layer.moe(call, x, block.experts, *routing, activations, True, shared)
