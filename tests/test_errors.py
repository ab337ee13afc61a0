"""A wrong shape, dtype or option raises an error that names it."""

from dataclasses import replace

import numpy as np
import pytest

from harness import only, tree_map
from layers import random_layer
from twinmoe import Block, Router

pytestmark = only("torch", "jax")

LAYER = random_layer(8, 64, 32)
EXPERTS = LAYER.experts
X, IDS, WEIGHTS = LAYER.inputs(5, 2)
GATE, UP, DOWN = LAYER.values
ROUTER = Router(weight=GATE[:, 0], top_k=2)
BLOCK = Block(router=ROUTER, experts=EXPERTS)


def check_all(function, good, cases):
    """Each case is what to change in the `good` arguments, the error and its message."""
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            function(**good | change)


def test_moe(backend):
    wide = {"ids": np.zeros((5, 1025), np.int32), "weights": np.zeros((5, 1025), np.float32)}
    cases = [
        ({"x": X.astype(np.float32)}, TypeError, "^x must have dtype bfloat16 or float16, not f"),
        ({"x": X[:, :48]}, ValueError, r"^x must have shape \[T, 64\], not \[5, 48\]"),
        ({"x": X[0]}, ValueError, "^x must have shape"),
        ({"x": X[None]}, ValueError, "^x must have shape"),
        ({"x": [1.0]}, TypeError, "^x must"),
        ({"x": None}, TypeError, "^x must"),
        ({"ids": IDS.astype(np.float32)}, TypeError, "^ids must have dtype"),
        ({"ids": IDS.astype(np.int16)}, TypeError, "^ids must have dtype"),
        ({"ids": IDS[:4]}, ValueError, "^ids must have shape"),
        ({"ids": IDS[:, 0]}, ValueError, "^ids must have shape"),
        ({"ids": IDS[:, :0], "weights": WEIGHTS[:, :0]}, ValueError, "width of ids"),
        (wide, ValueError, "width of ids must be from 1 to 1024"),
        ({"ids": None, "weights": None}, TypeError, "^ids and weights"),
        ({"weights": IDS}, TypeError, "^weights must have dtype"),
        ({"weights": WEIGHTS.astype(np.float64)}, TypeError, "^weights must have dtype"),
        ({"weights": WEIGHTS[:, :1]}, ValueError, "^weights must have shape"),
        ({"experts": BLOCK}, TypeError, "^experts must be of type Experts, not Block"),
        ({"activations": "int3"}, ValueError, "^activations .*'int3'"),
    ]
    check_all(backend.moe, {"x": X, "experts": EXPERTS, "ids": IDS, "weights": WEIGHTS}, cases)


def test_experts_that_contradict_themselves(backend):
    def with_down(**arrays):
        return replace(EXPERTS, _down=replace(EXPERTS._down, **arrays))

    cases = [
        (tree_map(lambda a: a[0], EXPERTS), ValueError, "^experts must hold one layer"),
        (tree_map(lambda a: a[None], EXPERTS), ValueError, "^experts must hold one layer"),
        (tree_map(lambda a: a[:0], EXPERTS), ValueError, "number of experts"),
        (with_down(codes=EXPERTS._down.codes.view("f4")), TypeError, "^experts.* codes .*dtype"),
        (with_down(scales=EXPERTS._down.scales[:4]), ValueError, "^experts.* scales .*shape"),
        (with_down(scales=None), ValueError, "^experts.* must have scales"),
        (replace(EXPERTS, group_size=64), ValueError, "^experts.* scales .*shape"),
        (replace(EXPERTS, hidden_size=128), ValueError, "^experts.* codes .*shape"),
        (replace(EXPERTS, format="int3"), ValueError, "^format .*'int3'"),
    ]
    cases = [({"experts": experts}, *rest) for experts, *rest in cases]
    check_all(backend.moe, {"x": X, "ids": IDS, "weights": WEIGHTS}, cases)
    check_all(backend.dequantize, {}, [*cases, ({"experts": GATE}, TypeError, "^experts must")])


def test_route(backend):
    changes = [
        ({"weight": GATE}, ValueError, "^router.weight must have shape"),
        ({"weight": GATE[:, 0].astype(np.int32)}, TypeError, "^router.weight must have dtype"),
        ({"weight": GATE[:, 0, :24]}, ValueError, "router.weight must be a multiple of 16"),
        ({"weight": np.zeros((4097, 64), np.float32)}, ValueError, "experts in router.weight"),
        ({"weight": None}, TypeError, "^router.weight must"),
        ({"selection_bias": np.zeros(7, np.float32)}, ValueError, "^router.selection_bias .*shape"),
        ({"selection_bias": np.zeros(8, np.int32)}, TypeError, "^router.selection_bias .*dtype"),
        ({"top_k": 0}, ValueError, "^router.top_k"),
        ({"top_k": 9}, ValueError, "^router.top_k must be from 1 to 8, not 9"),
        ({"top_k": 3, "num_groups": 4}, ValueError, "^router.top_k must be from 1 to 2"),
        ({"top_k": 2.5}, TypeError, "top_k"),
        ({"scoring": "tanh"}, ValueError, "^router.scoring .*'tanh'"),
        ({"num_groups": 0}, ValueError, "^router.num_groups"),
        ({"num_groups": 3}, ValueError, "^router.num_groups"),
        ({"top_groups": 0}, ValueError, "^router.top_groups"),
        ({"num_groups": 2, "top_groups": 3}, ValueError, "^router.top_groups"),
        ({"renormalize": "no"}, TypeError, "renormalize"),
        ({"scaling_factor": float("nan")}, ValueError, "^router.scaling_factor"),
        ({"scaling_factor": float("inf")}, ValueError, "^router.scaling_factor"),
    ]
    cases = [
        ({"x": X[:, :48]}, ValueError, "^x must have shape"),
        ({"x": X.astype(np.float32)}, TypeError, "^x must have dtype"),
        ({"router": BLOCK}, TypeError, "^router must be of type Router"),
        *(({"router": replace(ROUTER, **change)}, *rest) for change, *rest in changes),
    ]
    check_all(backend.route, {"x": X, "router": ROUTER}, cases)


def test_moe_block(backend):
    changes = [
        ({"router": None}, TypeError, "^block.router must"),
        ({"experts": None}, TypeError, "^block.experts must"),
        ({"experts": tree_map(lambda a: a[:4], EXPERTS)}, ValueError, "^block.experts holds 4"),
        ({"shared": GATE}, TypeError, "^block.shared must"),
        ({"shared": EXPERTS}, ValueError, "^block.shared must hold 1 expert"),
        ({"shared": random_layer(1, 128, 32).experts}, ValueError, "^x must have shape|shared"),
    ]
    cases = [
        ({"block": EXPERTS}, TypeError, "^block must be of type Block"),
        ({"x": X[None]}, ValueError, "^x must have shape"),
        ({"activations": "int3"}, ValueError, "^activations"),
        *(({"block": replace(BLOCK, **change)}, *rest) for change, *rest in changes),
    ]
    check_all(backend.moe_block, {"x": X, "block": BLOCK}, cases)


def test_quantize_experts(backend):
    cases = [
        ({"format": "int3"}, ValueError, "^format .*'int3'"),
        ({"format": "unquantized", "group_size": None}, ValueError, "^format"),
        ({"group_size": 48}, ValueError, "^group_size must be 32, 64, 128 or None, not 48"),
        ({"group_size": -1}, ValueError, "^group_size"),
        ({"gate": [1.0]}, TypeError, "^gate must"),
        ({"gate": GATE[0]}, ValueError, "^gate must have shape"),
        ({"gate": GATE[:0]}, ValueError, "experts in gate"),
        ({"gate": GATE.astype(np.int32)}, TypeError, "^gate must have dtype"),
        ({"gate": GATE[:, :24]}, ValueError, "^I, axis 1 of gate, must be a multiple of 16"),
        ({"gate": GATE[:, :, :24]}, ValueError, "^H, axis 2 of gate, must be a multiple of 16"),
        ({"up": UP[:, :16]}, ValueError, "^up must have shape"),
        ({"up": UP.astype("float16")}, TypeError, "^up must have dtype"),
        ({"down": UP}, ValueError, r"^down must have shape \[8, 64, 32\]"),
        ({"down": DOWN.astype(np.float64)}, TypeError, "^down must have dtype"),
    ]
    good = {"gate": GATE, "up": UP, "down": DOWN, "format": "int4", "group_size": 32}
    check_all(backend.quantize_experts, good, cases)
