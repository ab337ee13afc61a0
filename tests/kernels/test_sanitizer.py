"""Small calls for `compute-sanitizer pytest -m sanitizer`, beside those marked `sanitized`.

With PYTORCH_NO_CUDA_MEMORY_CACHING=1 each array is an allocation of its own, whose bounds memcheck
knows. The matrices have fewer tiles than a GPU has SMs, so thread blocks share and merge sums.
"""

import numpy as np
import pytest

from tests.support.batches import check_batches
from tests.support.blocks import check_block, gated_block, in_parts
from tests.support.fused_ranks import FusedRanks
from tests.support.harness import (
    FLOAT_DTYPES,
    HOST,
    assert_close,
    assert_same_bits,
    each_dtype,
    only,
    sanitized,
)
from tests.support.layers import (
    INT4_ASYM,
    KERNELS,
    LOADS,
    NVFP4,
    Scheme,
    random_dense,
    random_layer,
)
from tests.support.router_cases import check_router, random_inputs

pytestmark = [only("torch"), sanitized()]


@each_dtype
@pytest.mark.parametrize("scheme", KERNELS[:4], ids=str)
def test_act_order_alone(backend, scheme, dtype):
    """The 64x8 tile gathers a lone token itself."""
    for act_order, tokens in ("all", 1), ("apart", 1), ("apart", 5):
        layer = random_layer(3, 144, 80, scheme, act_order=act_order)
        layer.check(backend, *layer.inputs(tokens, 2, dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"act_order": "all", "hidden_act": "relu2", "weight_inputs": True},
        {"act_order": "apart", "hidden_act": "gelu", "clamp": 2.0},
    ],
    ids=["act-order", "gate apart"],
)
def test_options(backend, options):
    layer = random_layer(3, 144, 80, INT4_ASYM, bias="bfloat16", **options)
    assert_same_bits(backend.dequantize(layer.pack(backend)), layer.values)
    assert_same_bits(backend.unpack(layer.experts), HOST.unpack(layer.experts))
    for tokens, dtype in (1, "float16"), (3, "bfloat16"), (50, "float16"), (300, "bfloat16"):
        for batch_invariant in False, True:
            layer.check(backend, *layer.inputs(tokens, 2, dtype), batch_invariant=batch_invariant)


@each_dtype
@pytest.mark.parametrize("hidden", [144, 2064])
def test_folded_scales(backend, hidden, dtype):
    layer = random_layer(2, hidden, 80, act_order="all")
    for tokens in 50, 70, 97, 130:
        layer.check(backend, *layer.inputs(tokens, 2, dtype))
    layer = random_layer(2, hidden, 80, hidden_act="gelu")
    for tokens in 50, 70, 97:
        layer.check(backend, *layer.inputs(tokens, 2, dtype))
    layer = random_layer(2, hidden, 80, Scheme("int4_asym"))
    for tokens in 60, 97, 170:
        layer.check(backend, *layer.inputs(tokens, 2, dtype))


@pytest.mark.parametrize(
    ("act_order", "bias"), [(False, "float16"), (True, "float16"), (True, None)]
)
def test_linear(backend, act_order, bias):
    dense = random_dense(80, 4112, bias=bias, act_order=act_order)
    for tokens in 1, 13, 150:
        dense.check(backend, dense.inputs(tokens))


@each_dtype
@pytest.mark.parametrize("scheme", [Scheme("int4", 128), NVFP4], ids=str)
def test_split_k(backend, scheme, dtype):
    layer = random_layer(2, 2064, 80, scheme, bias="float32")
    for tokens in 5, 20:
        layer.check(backend, *layer.inputs(tokens, 2, dtype))


def test_linear_shares_tiles(backend):
    """Only a layer this deep does, after a launch that clears their counters."""
    dense = random_dense(1040, 8208)
    dense.check(backend, dense.inputs(150))


def test_runs_of_shallow_tiles(backend):
    layer = random_layer(80, 8192, 64)
    for tokens in 32, 250:
        layer.check(backend, *layer.inputs(tokens, 8))


@pytest.mark.parametrize("tokens", [5, 1500])
def test_many_slots(backend, tokens):
    layer = random_layer(40, 64, 32)
    x, ids, weights = layer.inputs(tokens, 6)
    layer.check(backend, x, ids.astype(np.int64) - 1, weights)


@pytest.mark.parametrize("scheme", KERNELS[:7], ids=str)
def test_converting_weights(backend, scheme):
    values = random_dense(144, 80, Scheme("unquantized", None)).values
    weight = backend.quantize_weight(values, scheme.format, scheme.group_size)
    assert_same_bits(weight, HOST.quantize_weight(values, scheme.format, scheme.group_size))
    assert_same_bits(backend.dequantize(weight), HOST.dequantize(weight))


@pytest.mark.parametrize("weight_dtype", FLOAT_DTYPES)
def test_router(backend, weight_dtype):
    groups = {"num_groups": 4, "top_groups": 2, "bias": np.linspace(0, 1, 72, dtype=np.float32)}
    for dtype in "bfloat16", "float16":
        check_router(backend, *random_inputs(9, 72, 272, dtype, weight_dtype), top_k=4, **groups)
        check_router(backend, *random_inputs(40, 72, 80, dtype, weight_dtype), top_k=2)
        check_router(backend, *random_inputs(2100, 72, 80, dtype, weight_dtype), top_k=2)


@pytest.mark.parametrize("gated", [False, True])
def test_block(backend, gated):
    for tokens in 3, 40:
        check_block(backend, INT4_ASYM, "bfloat16", tokens, gated)


def test_gate_of_another_dtype(backend):
    x, block = gated_block(9, 33, ["bfloat16", "float32"])
    assert_close(backend.moe_block(x, block), in_parts(HOST.call, x, block, None))


def test_folded_batches(backend):
    layer = random_layer(3, 144, 80)
    check_batches(backend, layer, (70, 0, 101), 120, expected_count=60)


@each_dtype
def test_fused(backend, dtype):
    """Its tasks that convert and quantize rows. One rank, as a sanitizer may serialize kernels."""
    layer = random_layer(10, 272, 144)
    for load in "decode8", "prefill112", "prefill176":
        inputs = layer.loaded_inputs(LOADS[load], dtype)
        ranks = FusedRanks(f"torch-{backend.device}", 1, layer.experts, 1, len(inputs[0]))
        assert_close(ranks.run(inputs, [len(inputs[0])]), layer.expected(*inputs))
        options = {"activations": "fp8" if dtype == "float16" else "nvfp4", "batch_invariant": True}
        want = backend.moe(inputs[0], layer.experts, *inputs[1:], **options)
        assert_same_bits(ranks.run(inputs, [len(inputs[0])], **options), want)
