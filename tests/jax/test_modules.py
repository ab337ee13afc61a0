"""The Flax NNX module, and weights that pass between the frameworks."""

import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

pytest.importorskip("flax")

from flax import nnx

import twinmoe.jax as tm
import twinmoe.torch
from tests.support import harness
from tests.support.interrupts import assert_all_or_nothing
from tests.support.small_checkpoints import BF16, Checkpoint
from tests.support.small_dialects import Integers
from tests.support.torch_cases import make_weights
from twinmoe.jax.nnx import MoeBlock, update_weights


def assert_same(got, want):
    harness.assert_same_bits(*(tuple(map(np.asarray, jax.tree.leaves(t))) for t in (got, want)))


@pytest.fixture
def put(device):
    return harness.Jax(device).put


@pytest.fixture
def folder(tmp_path):
    return Checkpoint("qwen2_moe", "gptq-order").save(tmp_path)


@pytest.fixture
def block(folder, device):
    return tm.load_block(folder, 1, device)


@pytest.fixture
def x(put):
    return put(np.random.default_rng(0).standard_normal((6, 128)).astype(BF16))


def test_splits_merges_and_jits(block, x):
    module, want = MoeBlock(block), tm.moe_block(x, block).reshape(2, 3, 128)
    x = x.reshape(want.shape)
    graph, parameters, rest = nnx.split(module, nnx.Param, ...)
    assert not jax.tree.leaves(parameters)
    assert_same(jax.jit(lambda state: nnx.merge(graph, state)(x))(rest), want)
    assert_same(nnx.jit(MoeBlock.__call__)(module, x), want)
    assert_same(jax.jit(MoeBlock.__call__)(module, x), want)
    assert module(x[:0]).shape == (0, 3, 128)


def test_scans_over_stacked_layers(block, x):
    blocks = [block, jax.tree.map(lambda a: a[::-1] if a.ndim > 2 else a, block)]
    layers = jax.tree.map(lambda *arrays: jnp.stack(arrays), *map(MoeBlock, blocks))
    y = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, layers)
    assert_same(y, tm.moe_block(tm.moe_block(x, blocks[0]), blocks[1]))
    with pytest.raises(ValueError, match="must hold one layer"):
        layers.state_dict()


def test_a_cast_spares_the_weights_or_is_refused(block, x):
    def cast(state):
        return jax.tree.map(lambda a: a.astype(BF16) if a.dtype == jnp.float16 else a, state)

    model = nnx.Sequential(
        nnx.RMSNorm(128, param_dtype=jnp.float16, rngs=nnx.Rngs(0)), MoeBlock(block)
    )
    nnx.update(model, cast(nnx.state(model, nnx.Param)))
    assert_same(model(x), tm.moe_block(model.layers[0](x), block))
    nnx.update(model, cast(nnx.state(model)))
    with pytest.raises(TypeError, match="scales was cast from float16 to bfloat16"):
        model(x)


def unidentified(block):
    """The state of a whole layer does not say which layer it is."""
    return replace(block, experts=replace(block.experts, _identity=block.experts._identity * 0))


def test_state_is_the_torch_modules(folder, block, x):
    theirs = twinmoe.torch.MoeBlock(twinmoe.torch.load_block(folder, 1)).state_dict()
    theirs = {name: harness.Torch("cpu").get(tensor) for name, tensor in theirs.items()}
    assert list(MoeBlock(block).state_dict()) == list(theirs)
    assert_same(MoeBlock(block).state_dict(), theirs)
    module = MoeBlock(jax.tree.map(jnp.zeros_like, block))
    module.load_state_dict(theirs)
    assert_same(module.block, unidentified(block))
    assert {leaf.device for leaf in jax.tree.leaves(module)} == {x.device}


def test_state_fills_an_abstract_module(block):
    module = nnx.eval_shape(lambda: MoeBlock(block))
    module.load_state_dict(MoeBlock(block).state_dict())
    assert not module.block.experts._identity[:, :4].any()  # which leaves a fingerprint
    assert_same(unidentified(module.block), unidentified(block))


def test_a_wrong_state_is_named(block):
    module = MoeBlock(block)
    state = module.state_dict()
    with pytest.raises(ValueError, match="state has an unknown other"):
        module.load_state_dict(state | {"other": np.ones(1)})
    with pytest.raises(TypeError, match="shared_gate must have dtype bfloat16"):
        module.load_state_dict(state | {"shared_gate": np.ones((1, 128))})
    del state["experts.up.zeros"]
    with pytest.raises(ValueError, match=r"state lacks experts\.up\.zeros"):
        module.load_state_dict(state)


def test_a_state_says_that_it_had_orders(tmp_path):
    dialects = Integers("gptq", shuffled=True), Integers("gptq")
    source, module = (
        MoeBlock(tm.load_block(Checkpoint(dialect=each).save(tmp_path), 1)) for each in dialects
    )
    state, before = source.state_dict(), module.block
    with pytest.raises(ValueError, match=r"gate\.order is missing, but the state was saved with"):
        module.load_state_dict({n: a for n, a in state.items() if "order" not in n})
    with pytest.raises(ValueError, match=r"state lacks experts\.down\.order"):
        source.load_state_dict(module.state_dict())
    assert_same(module.block, before)


@pytest.mark.parametrize("action", ["load", "requantize"])
def test_ctrl_c_leaves_the_old_weights_or_the_new(block, put, action):
    state = MoeBlock(jax.tree.map(lambda array: array[::-1], block)).state_dict()
    weights = [put(weight.half().numpy()) for weight in make_weights("cpu")]
    assert_all_or_nothing(
        lambda: MoeBlock(block),
        lambda module: (
            module.load_state_dict(state) if action == "load" else module.requantize(*weights)
        ),
        lambda module: b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(module.block)),
    )


@pytest.mark.parametrize("transform", [lambda function: function, nnx.jit])
def test_requantizes_without_compiling_again(block, x, put, transform):
    module, weights = MoeBlock(block), [put(w.half().numpy()) for w in make_weights("cpu")]
    compiled = jax.jit(MoeBlock.__call__).lower(module, x).compile()
    transform(MoeBlock.requantize)(module, *weights)
    want = tm.quantize_experts(*weights, "int4_asym", 64)
    assert_same(tm.dequantize(module.block.experts), tm.dequantize(want))
    assert_same(compiled(module, x), tm.moe_block(x, module.block))


def test_unquantized_experts_keep_their_dtype(tmp_path, device):
    module = MoeBlock(tm.load_block(Checkpoint(dialect="plain").save(tmp_path), 1, device))
    weights = tuple(weight / 3 for weight in tm.dequantize(module.block.experts))
    module.requantize(*weights)
    want = tuple(np.asarray(weight).astype(BF16).astype(np.float32) for weight in weights)
    assert_same(tm.dequantize(module.block.experts), want)


def test_requantizing_and_loading_keep_the_sharding(folder):
    mesh = jax.make_mesh((2,), ("ep",), devices=jax.devices("cpu")[:2])
    block = tm.load_block(folder, 1, "cpu")
    sharding = jax.NamedSharding(mesh, jax.P("ep"))
    module = MoeBlock(
        tm.Block(router=block.router, experts=jax.device_put(block.experts, sharding))
    )
    module.load_state_dict(module.state_dict())
    assert_same(module.block.experts, block.experts)
    weights = [jax.device_put(w.half().numpy(), sharding) for w in make_weights("cpu")]
    module.requantize(*weights)
    assert {leaf.sharding for leaf in jax.tree.leaves(module.block.experts)} == {sharding}
    want = tm.quantize_experts(*map(np.asarray, weights), "int4_asym", 64)
    assert_same(tm.dequantize(module.block.experts), tm.dequantize(want))


@pytest.mark.parametrize("dialect", ["gptq-order", "ct-nvfp4", "fp8", "plain"])
def test_experts_pass_between_frameworks_without_a_copy(tmp_path, device, x, dialect):
    original = twinmoe.torch.load_block(Checkpoint(dialect=dialect).save(tmp_path), 1, device)
    crossed = jax.tree.map(jax.dlpack.from_dlpack, original)
    returned = tree_map(torch.from_dlpack, crossed)
    addresses = [tensor.data_ptr() for tensor in tree_leaves(original)]
    assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(crossed)] == addresses
    assert [tensor.data_ptr() for tensor in tree_leaves(returned)] == addresses
    want = twinmoe.torch.moe_block(torch.from_dlpack(x), returned)
    assert_same(tm.moe_block(x, crossed), harness.Torch(device).get(want))


def test_flax_is_imported_only_when_needed():
    program = "import sys, twinmoe.jax; print({'flax', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("transform", [lambda function: function, nnx.jit])
def test_requantizing_what_a_tool_made_changes_no_weight(tmp_path, device, transform):
    module = MoeBlock(tm.load_block(Checkpoint(dialect="gptq-order").save(tmp_path), 1, device))
    weights = tm.dequantize(module.block.experts)
    transform(MoeBlock.requantize)(module, *(weight.astype(BF16) for weight in weights))
    jax.tree.map(np.testing.assert_array_equal, tm.dequantize(module.block.experts), weights)


def test_takes_the_scales_of_training(tmp_path, device, put):
    block = tm.load_block(Checkpoint(dialect="ct-int4").save(tmp_path), 1, device)
    weights = [put(weight.numpy()) for weight in make_weights("cpu")]
    want = tm.quantize_experts(*weights, "int4", block.experts.group_size, scales=7)
    names = "experts.gate_proj", "experts.up_proj", "experts.down_proj"
    for change in (
        lambda module: module.requantize(*weights, scales=tm.unpack_experts(want)),
        lambda module: update_weights(module, zip(names, weights, strict=True), scales=7),
    ):
        change(module := MoeBlock(block))
        assert_same(tm.dequantize(module.block.experts), tm.dequantize(want))
