"""Options, routing and new weights for a whole NNX model, as reinforcement learning needs them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("flax")

from flax import nnx

import twinmoe.jax as tm
from tests.support.harness import assert_same_bits
from tests.support.jax_cases import default_device  # noqa: F401
from tests.support.jax_meshes import AUTO, EXPLICIT, make_mesh, mesh, put  # noqa: F401
from tests.support.small_checkpoints import BF16, Checkpoint
from twinmoe.jax.nnx import (
    Linear,
    MoeBlock,
    record_routing,
    replay_routing,
    set_options,
    update_weights,
)

X = np.random.default_rng(0).standard_normal((2, 8, 128)).astype(BF16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Checkpoint("deepseek_v3").save(tmp_path_factory.mktemp("model"))


def three_layers(block):
    weight = block.router.weight
    return [replace(block, router=replace(block.router, weight=weight * s)) for s in (1, -1, 2)]


class Model(nnx.Module):
    """One layer of its own, then a stack."""

    def __init__(self, folder):
        first, *rest = three_layers(tm.load_block(folder, 1))
        self.layer_2 = MoeBlock(first)
        self.layer_10 = MoeBlock(jax.tree.map(lambda *arrays: jnp.stack(arrays), *rest))
        self.head = Linear(tm.quantize_weight(jnp.eye(128), "int8"))
        self.scale = nnx.Param(jnp.ones(128, BF16))

    def mix(self, x):
        scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(self.layer_2(x), self.layer_10)

    def __call__(self, x):
        return self.head(self.mix(x)) * self.scale


@nnx.jit
def sample(model, x):
    with record_routing(model) as routing:
        y = model.mix(x)
    return y, routing.ids


@nnx.jit
def replay(model, x, ids):
    with replay_routing(model, ids):
        return model.mix(x)


def test_routing_passes_between_the_frameworks(folder, device):
    torch = pytest.importorskip("torch")
    import twinmoe.torch as tt
    from twinmoe.torch._load import from_numpy, to_numpy

    model, x = Model(folder), from_numpy(X).to(device)
    twin = torch.nn.Sequential(*map(tt.MoeBlock, three_layers(tt.load_block(folder, 1, device))))
    with tt.record_routing(twin) as routing:
        want = to_numpy(twin(x))
    y, ids = map(np.array, sample(model, X))
    assert_same_bits((y, ids), (want, to_numpy(routing.ids)))

    ids = (ids + np.arange(3, dtype="i4")[:, None]) % 8
    with tt.replay_routing(twin, torch.from_numpy(ids)):
        other = to_numpy(twin(x))
    assert not np.array_equal(other, want)
    assert_same_bits(np.asarray(replay(model, X, ids)), other)
    with replay_routing(model, ids[:, :4]), record_routing(model) as outside:
        for half in np.split(X, 2, 1):
            nnx.jit(Model.mix)(model, half)
    assert_same_bits(np.asarray(outside.ids), np.tile(ids[:, :4], (1, 2, 1, 1)))
    assert_same_bits(np.asarray(model.mix(X)), want)
    assert nnx.graphdef(model) == nnx.graphdef(Model(folder))


def test_what_cannot_be_recorded_or_replayed(folder):
    model = Model(folder)
    with pytest.raises(RuntimeError, match="layer_2 did not run"), record_routing(model):
        nnx.clone(model).layer_2(X)
    ids = np.full((2, 8, 3, model.layer_2.block.router.top_k), 8)
    with pytest.raises(ValueError, match="below the 8 experts"), replay_routing(model, ids):
        pass
    with pytest.raises(ValueError, match="as x has"), replay_routing(model, ids[0] - 1):
        model(X)


def test_replay_and_update_over_a_mesh(folder, mesh):  # noqa: F811
    whole = MoeBlock(tm.load_block(folder, 1, "cpu"))
    block = tm.load_block(folder, 1, jax.NamedSharding(mesh, jax.P("ep")))
    spread = MoeBlock(block, mesh=mesh)
    gate, up, down = (np.flip(each, 0) for each in tm.dequantize(whole.block.experts))
    weights = {"experts.gate_proj": gate, "experts.up_proj": up, "experts.down_proj": down}
    for model in whole, spread:
        set_options(model, batch_invariant=True)
        update_weights(model, jax.device_put(weights, jax.devices("cpu")[1]))
    assert spread.block.experts._down.codes.sharding == block.experts._down.codes.sharding
    with record_routing(whole) as routing:
        whole(X)
    ids = (np.asarray(routing.ids) + 1) % 8
    want = np.asarray(whole(X, ids=ids[:, :, 0]))
    with replay_routing(spread, put(ids, mesh, "dp")), record_routing(spread) as again:
        y = nnx.jit(MoeBlock.__call__)(spread, put(X, mesh, "dp"))
    assert_same_bits((np.asarray(y), np.asarray(again.ids)), (want, ids))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_a_sharded_sequence_is_replayed_under_plain_jit(folder, kind):
    on, whole = make_mesh((kind, kind)), MoeBlock(tm.load_block(folder, 1))
    spread = MoeBlock(tm.load_block(folder, 1, jax.NamedSharding(on, jax.P("ep"))))
    ids, x = np.arange(2 * 8 * 3, dtype="i4").reshape(2, 8, 3) % 8, put(X, on, None, "ep")
    ids[0, 1] = -1
    y = jax.jit(lambda m, x, ids: m(x, None, True, ids=ids))(spread, x, put(ids, on, None, "dp"))
    assert_same_bits(np.asarray(y), np.asarray(whole(X, None, True, ids=ids)))
    assert jax.typeof(y) == jax.typeof(x)


def test_an_update_takes_weights_however_they_are_sharded(folder):
    on, whole = make_mesh((EXPLICIT, EXPLICIT)), MoeBlock(tm.load_block(folder, 1))
    spread = MoeBlock(tm.load_block(folder, 1, jax.NamedSharding(on, jax.P("ep"))))
    gate, up, down = (np.flip(each, 0) for each in tm.dequantize(whole.block.experts))
    weights = {"experts.gate_proj": gate, "experts.up_proj": up, "experts.down_proj": down}
    update_weights(whole, weights)
    update_weights(spread, put(weights, on, "dp", "ep"))
    assert_same_bits(*(tuple(map(np.asarray, jax.tree.leaves(m))) for m in (spread, whole)))


def test_a_sender_may_donate_what_it_gave(folder):
    model, want = Model(folder), Model(folder)
    gate, up, down = (each * 2 for each in tm.dequantize(model.layer_2.block.experts))
    stacks = {"layer_2.experts.w1": gate, "layer_2.experts.w3": up, "layer_2.experts.w2": down}
    plain = {"scale": jnp.full(128, 2, BF16), "layer_2.gate.weight": up[0, :8].astype(BF16)}
    update_weights(want, jax.device_get(stacks | plain))

    def send():
        for name, array in stacks.items():
            yield name, array
            array.delete()

    update_weights(model, send())
    update_weights(model, plain)
    for array in plain.values():
        array.delete()
    assert_same_bits(*(tuple(map(np.asarray, jax.tree.leaves(m))) for m in (model, want)))


def test_options_hold_for_every_call(folder):
    model = Model(folder)
    want = np.asarray(model.layer_2(X, "fp8", True))
    set_options(model, activations="fp8", batch_invariant=True)
    assert_same_bits(np.asarray(nnx.jit(MoeBlock.__call__)(model.layer_2, X)), want)
    assert model.head.batch_invariant
    assert model.layer_10.activations == "fp8"


def test_an_update_requantizes_layers_and_stacks(folder):
    model, random = Model(folder), np.random.default_rng(1)
    width = model.layer_2.block.experts.intermediate_size
    raised = random.standard_normal((3, 8, 2 * width, 128)).astype(BF16)
    down = random.standard_normal((3, 8, 128, width)).astype(BF16)
    gate, up = np.split(raised, 2, 2)
    weights = {
        "layer_10.experts.gate_up_proj": raised[1:],
        "layer_10.experts.down_proj": down[1:],
        "layer_10.gate.weight": gate[1:, 0, :8],
        "head.weight": np.tile(down[0, 0, :, :1], 128),
        "scale": np.full(128, 2, "f4"),
    }
    for name, stack in ("w1", gate), ("w3", up), ("w2", down):
        weights |= {f"layer_2.experts.{n}.{name}.weight": stack[0, n] for n in range(8)}
    before = jax.tree.map(jax.typeof, nnx.state(model))
    update_weights(model, iter(weights.items()))
    assert jax.tree.map(jax.typeof, nnx.state(model)) == before
    for layer in range(3):
        want = MoeBlock(tm.load_block(folder, 1))
        want.requantize(gate[layer], up[layer], down[layer])
        stacked = jax.tree.map(lambda a, n=layer - 1: a[n], model.layer_10.block)
        got = stacked.experts if layer else model.layer_2.block.experts
        assert_same_bits(*(jax.device_get(tm.dequantize(e)) for e in (got, want.block.experts)))
    np.testing.assert_array_equal(model.layer_10.block.router.weight, gate[1:, 0, :8])
    np.testing.assert_allclose(
        tm.dequantize(model.head.weight), np.float32(weights["head.weight"]), 0.01
    )
    assert model.scale[0] == 2
    with pytest.raises(ValueError, match=r"layer_10\.experts was not updated, as its up is"):
        update_weights(model, {"layer_10.experts.down_proj": down[1:]})


def test_a_dense_module_takes_activations():
    module = Linear(tm.quantize_weight(jnp.eye(128), "fp8"))
    want = np.asarray(tm.linear(X[0], module.weight, activations="fp8_token"))
    assert (want != module(X[0])).any()
    assert_same_bits(np.asarray(module(X[0], activations="fp8_token")), want)
    set_options(module, dense_activations="fp8_token")
    assert_same_bits(np.asarray(module(X[0])), want)


def test_a_replay_that_would_be_passed_over_or_kept_for_good_raises(folder):
    model, x = MoeBlock(tm.load_block(folder, 1)), X
    graph, state = nnx.split(model)
    closed, of_model = jax.jit(lambda x: model(x)), nnx.jit(lambda model, x: model(x))
    with record_routing(model) as routing:
        own = model(x)
    closed(x)
    for run in closed, nnx.merge(graph, state):
        with (
            pytest.raises(RuntimeError, match="did not run within"),
            replay_routing(model, routing.ids),
        ):
            run(x)
    with pytest.raises(RuntimeError, match="closes over"), replay_routing(model, routing.ids):
        jax.jit(lambda x: model(x))(x)
    for run in of_model, jax.jit(lambda model, x: model(x)):
        for ids, same in (routing.ids, True), (routing.ids * 0, False):  # traced, and then cached
            with replay_routing(model, ids):
                assert bool((run(model, x) == own).all()) == same
