"""On Hopper a gate and an up in different orders share a decoding batch's GEMM, as its halves."""

import pytest

from harness import each_dtype, only
from layers import INT4, INT4_ASYM, KERNELS, LOADS, Scheme, random_layer

pytestmark = only("guarded", "emulated-hopper")

INTEGERS = [scheme for scheme in KERNELS if scheme.format.startswith("int")]


def set_sm_count(backend, count):
    import emulator

    if backend.call is emulator.call:
        emulator.set_sm_count(count, hopper=True)


@each_dtype
@pytest.mark.parametrize("scheme", INTEGERS, ids=str)
def test_every_grouping(backend, scheme, dtype):
    layer = random_layer(10, 272, 128, scheme, act_order="apart")
    for tokens in 1, 3, 11:
        layer.check(backend, *layer.inputs(tokens, 3, dtype))
    layer.check(backend, *layer.loaded_inputs(LOADS["medium"], dtype))


@pytest.mark.parametrize("hidden_act", ["silu", "gelu", "swiglu_oai"])
@pytest.mark.parametrize("weight_inputs", [False, True])
def test_options(backend, hidden_act, weight_inputs):
    options = {"hidden_act": hidden_act, "weight_inputs": weight_inputs, "clamp": 1.5}
    layer = random_layer(3, 80, 64, INT4_ASYM, act_order="apart", **options)
    for tokens in 1, 5:
        layer.check(backend, *layer.inputs(tokens, 2))


def check_teams(backend, intermediate):
    """Each half has more teams as tiles get fewer, and then more thread blocks."""
    layer = random_layer(2, 2064, intermediate, Scheme(group_size=128), act_order="apart")
    for tokens, top_k in (1, 1), (1, 2), (2, 1), (10, 2):
        layer.check(backend, *layer.inputs(tokens, top_k))
    x, ids, weights = layer.inputs(1, 2)
    for both in (-1, 1), (1, 1):  # which leave a cluster without a tile
        ids[0] = both
        layer.check(backend, x, ids, weights)


@pytest.mark.parametrize("intermediate", [64, 384, 2304])
def test_teams(backend, intermediate):
    set_sm_count(backend, 20)
    check_teams(backend, intermediate)


def test_runs_of_tiles(backend):
    set_sm_count(backend, 1)
    layer = random_layer(40, 64, 2048, INT4, act_order="apart")
    layer.check(backend, *layer.inputs(16, 4))
