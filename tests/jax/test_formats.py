"""JAX's transformations over `linear`, and over weights that have every optional array."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import twinmoe.jax as tm
from tests.support.harness import HOST
from tests.support.jax_cases import (
    INTERMEDIATE,
    E,
    H,
    assert_same,
    default_device,  # noqa: F401
    lowered,
    make_matrices,
    make_tokens,
    moe,
    moe_block,
    normal,
    stack,
)
from tests.support.jax_meshes import (
    REFUSED,
    expert_parallel,
    mesh,  # noqa: F401
    put,
    run,
)
from tests.support.layers import INT4_ASYM, NVFP4, full_block, random_dense, random_layer

linear = partial(tm.linear, batch_invariant=True)


def make_weight(seed=0):
    return random_dense(H, H, INT4_ASYM, seed, bias="bfloat16", act_order=True).weight


def test_weight_is_a_pytree():
    weight = tm.quantize_weight(normal(0, (32, H)), "nvfp4", bias=normal(1, 32))
    leaves, tree = jax.tree.flatten(weight)
    assert len(leaves) == 4
    copy = tree.unflatten(leaves)
    assert (copy.format, copy.group_size, copy.out_features) == ("nvfp4", 16, 32)


def test_linear_under_jit_and_vmap(device):
    weight, x = make_weight(), make_tokens(3, 5)[0]
    want = linear(x.reshape(15, H), weight).reshape(x.shape)
    function = jax.vmap(linear, (0, None))
    assert_same(jax.jit(function)(x, weight), want)
    assert "while" not in lowered(function, x, weight)


def test_linear_over_stacked_weights():
    weights, x = [make_weight(seed) for seed in range(3)], make_tokens(5)[0]
    each = stack([linear(x, weight) for weight in weights])
    assert_same(jax.vmap(linear, (None, 0))(x, stack(weights)), each)
    assert_same(jax.lax.map(partial(linear, x), stack(weights)), each)
    assert_same(jax.vmap(tm.dequantize)(stack(weights)), stack(map(tm.dequantize, weights)))


def test_linear_exports():
    leaves, tree = jax.tree.flatten(make_weight())
    function, x = jax.jit(lambda x, leaves: linear(x, tree.unflatten(leaves))), make_tokens(5)[0]
    allowed = [jax.export.DisabledSafetyCheck.custom_call("twinmoe_linear")]
    export = jax.export.export(function, platforms=["cpu"], disabled_checks=allowed)
    assert_same(export(x, leaves).call(x, leaves), function(x, leaves))


def test_a_program_for_another_layout_is_refused(monkeypatch):
    weight, x = make_weight(), make_tokens(5)[0]
    monkeypatch.setattr(tm._ffi, "OVERLOAD", "layout1")
    jax.clear_caches()
    try:
        with pytest.raises(REFUSED, match="export it again"):
            jax.block_until_ready(linear(x, weight))
    finally:
        jax.clear_caches()


def test_linear_on_sharded_tokens(mesh):  # noqa: F811
    weight, x = make_weight(), make_tokens(16)[0]
    want = linear(x, weight)
    by_hand = jax.shard_map(linear, mesh=mesh, in_specs=(P("ep"), P()), out_specs=P("ep"))
    for function in linear, by_hand:
        y, collectives = run(function, put(x, mesh, "ep"), put(weight, mesh))
        assert not collectives
        assert_same(y, want)
    wide = tm.quantize_weight(normal(0, (128, H)), "int4")
    with pytest.raises(REFUSED, match="weight is sharded"):
        linear(x, put(wide, mesh, None, "dp"))


def test_tensor_parallel_linear_by_hand(mesh):  # noqa: F811
    """Each device holds one of a stack of weights, and computes those outputs."""
    weights, x = [make_weight(seed) for seed in range(4)], make_tokens(5)[0]

    def local(x, weights):
        return linear(x, jax.tree.map(lambda array: array[0], weights))

    function = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("ep")), out_specs=P(None, "ep"))
    y, collectives = run(function, x, put(stack(weights), mesh, "ep"))
    assert not collectives
    assert_same(y, np.concatenate([linear(x, weight) for weight in weights], axis=1))


def test_scan_and_vmap_over_blocks_with_every_array():
    blocks = [full_block(E, H, INTERMEDIATE, seed) for seed in range(3)]
    x = make_tokens(5)[0]
    want = stack([HOST.moe_block(np.asarray(x), block, batch_invariant=True) for block in blocks])
    assert_same(jax.lax.map(lambda block: moe_block(block, x), stack(blocks)), want)
    assert_same(jax.vmap(moe_block, (0, None))(stack(blocks), x), want)
    assert_same(jax.vmap(moe_block, (None, 0))(blocks[0], x[:, None])[:, 0], want[0])


@pytest.mark.parametrize(("scheme", "act_order"), [(INT4_ASYM, "apart"), (NVFP4, None)], ids=str)
def test_sharded_experts_with_every_array(mesh, scheme, act_order):  # noqa: F811
    layer = random_layer(E, H, INTERMEDIATE, scheme, bias="float32", act_order=act_order)
    experts, tokens = put(layer.experts, mesh, "ep"), make_tokens(16)
    specs = {"in_specs": (P("ep"), *[P("dp")] * 3), "out_specs": P("dp")}
    function = jax.shard_map(expert_parallel, mesh=mesh, **specs)
    y, collectives = run(function, experts, *put(tokens, mesh, "dp"))
    assert collectives == {"all-reduce"}
    layer.assert_close(np.asarray(y, "bfloat16"), layer.expected(*tokens))
    matrices, collectives = run(tm.dequantize, experts)
    assert not collectives
    assert_same(matrices, layer.values)
    layer.assert_close(np.asarray(moe(experts, *tokens)), layer.expected(*tokens))


@pytest.mark.parametrize("format", ["int8_asym", "fp8_tensor", "nvfp4"])
def test_quantizing_per_shard_and_under_vmap(mesh, format):  # noqa: F811
    """What a format lacks is an empty result, which the sharding rules must pass over."""

    def quantize(gate, up, down, bias):
        return tm.quantize_experts(gate, up, down, format, down_bias=bias, clamp=7)

    args = *make_matrices(), normal(0, (E, H))
    want = quantize(*args)
    experts, collectives = run(quantize, *put(args, mesh, "ep"))
    assert not collectives
    assert_same(experts, want)
    assert_same(jax.vmap(quantize)(*stack([args] * 2)), stack([want] * 2))
    by_hand = jax.shard_map(quantize, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
    assert_same(jax.jit(by_hand)(*put(args, mesh, "ep")), want)


def test_a_gated_shared_expert_lowers_to_bare_calls():
    text = lowered(moe_block, full_block(E, H, INTERMEDIATE), make_tokens(5)[0])
    calls = sorted(re.findall(r"custom_call @(\w+)", text))
    assert calls == ["twinmoe_moe"]
