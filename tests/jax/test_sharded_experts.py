"""Experts and dense layers that lie over a mesh run there, under plain jit and as modules."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

pytest.importorskip("flax")

import twinmoe.jax as tm
from tests.support import oracle
from tests.support.jax_cases import (
    E,
    H,
    K,
    assert_same,
    default_device,  # noqa: F401
    make_block,
    make_tokens,
    moe,
    moe_block,
    normal,
    stack,
)
from tests.support.jax_meshes import AUTO, EXPLICIT, REFUSED, make_mesh, put
from tests.support.small_checkpoints import PREFIX, Checkpoint
from twinmoe.jax.nnx import Linear, MoeBlock


@pytest.fixture(params=[AUTO, EXPLICIT], ids=str)
def mesh(request):
    return make_mesh((request.param,) * 2)


def run(function, *args):
    """Under jit, where no device may receive or copy as much as an expert's codes."""
    compiled = jax.jit(function).lower(*args).compile()
    moves = r"= \(?s32\[[\d,]*,(?:512|1024)\]\S* (?:all-|collective-|copy|fusion|transpose)"
    assert not re.findall(moves, compiled.as_text())
    return compiled(*args)


def spread(block, mesh, *spec):
    return replace(put(block, mesh), experts=put(block.experts, mesh, *spec))


def assert_near(y, want):
    assert (y.shape, y.dtype) == (want.shape, want.dtype)
    assert oracle.relative_error(np.asarray(y), np.asarray(want, "f8")) < 0.005


@pytest.mark.parametrize(
    ("kinds", "experts", "tokens"),
    [
        ((AUTO, AUTO), "ep", None),
        ((AUTO, AUTO), "ep", ("ep", "dp")),
        ((EXPLICIT, EXPLICIT), "ep", "dp"),
        ((EXPLICIT, EXPLICIT), ("ep", "dp"), ("dp", "ep")),
        ((EXPLICIT, AUTO), ("dp", "ep"), "ep"),
    ],
    ids=str,
)
def test_sharded_experts_run_where_they_lie(kinds, experts, tokens):
    mesh = make_mesh(kinds)
    block, x = replace(make_block(), shared_gate=normal(5, (1, H))), make_tokens(16)[0]
    args = spread(block, mesh, experts), put(x, mesh, tokens)
    exact, usual = run(lambda b, x: (moe_block(b, x), tm.moe_block(x, b)), *args)
    assert exact.sharding.is_equivalent_to(args[1].sharding, 2)
    assert_same(exact, moe_block(block, x))
    assert_near(usual, tm.moe_block(x, block))


def test_every_option_reaches_sharded_experts():
    mesh, experts, (x, ids, weights) = make_mesh((AUTO, AUTO)), make_block().experts, make_tokens(8)
    ids = ids.at[0].set(jnp.array([-1, 2**31 - 1])).at[1, 0].set(-(2**31)).at[2, 0].set(E)
    table = jnp.arange(E)[::-1].at[3].set(-1)

    def layers(experts, x, ids, weights):
        x8, scales = x.astype(jnp.float8_e4m3fn), jnp.abs(weights[:, :1])
        return (
            tm.moe(x, experts, ids, weights, "nvfp4", True),
            tm.moe(x, experts, ids, weights, None, True, expert_map=table),
            tm.moe(x8, experts, ids, weights, None, True, x_scales=scales, dtype="float16"),
            tm.moe(x[:0], experts, ids[:0], weights[:0]),
        )

    got = run(layers, put(experts, mesh, "ep"), *put((x, ids, weights), mesh, "ep"))
    assert_same(got, layers(experts, x, ids, weights))
    assert not np.asarray(got[0])[0].any()


def test_a_router_with_a_table_over_sharded_experts():
    block, (x, table, _) = make_block(), make_tokens(8)
    block, mesh = replace(block, router=replace(block.router, table=table)), make_mesh((AUTO, AUTO))
    ids = jnp.arange(7, dtype=jnp.int32)[::-1]
    want = tm.moe_block(x[:7], block, None, True, token_ids=ids)
    for module in (MoeBlock(spread(block, mesh, "ep"), mesh=each) for each in (None, mesh)):
        assert_same(module(x[:7], None, True, token_ids=ids), want)


def test_wherever_the_sharding_comes_from():
    mesh, experts, tokens = make_mesh((AUTO, AUTO)), make_block().experts, make_tokens(16)
    want, split = moe(experts, *tokens), NamedSharding(mesh, P("ep"))
    assert_same(jax.jit(lambda e: moe(e, *tokens), in_shardings=split)(experts), want)
    with jax.disable_jit():
        assert_same(moe(put(experts, mesh, "ep"), *tokens), want)
    with jax.set_mesh(mesh):
        constrained = jax.jit(lambda e: moe(jax.lax.with_sharding_constraint(e, P("ep")), *tokens))
        assert_same(constrained(jax.device_get(experts)), want)


def test_scan_and_vmap_over_sharded_experts(mesh):
    blocks, x = stack([make_block(seed) for seed in range(2)]), make_tokens(4, 3)[0]

    def model(blocks, x):
        layer = jax.vmap(moe_block, (None, 0))
        y, _ = jax.lax.scan(lambda x, block: (layer(block, x), None), x, blocks)
        return y, jax.vmap(moe_block, (0, None))(blocks, x.reshape(-1, H))

    batch = "dp" if "ep" in mesh.explicit_axes else "ep"  # vmap refuses the experts' Explicit axis
    got = jax.jit(model)(spread(blocks, mesh, None, "ep"), put(x, mesh, batch))
    assert_same(got, model(blocks, x))


def test_a_shard_map_over_other_axes_is_refused():
    mesh, specs = make_mesh((AUTO, AUTO)), (P(), P("dp"), P("dp"), P("dp"))
    function = jax.shard_map(moe, mesh=mesh, axis_names={"dp"}, in_specs=specs, out_specs=P("dp"))
    with pytest.raises(REFUSED, match="experts is sharded over"):
        jax.jit(function)(put(make_block().experts, mesh, "ep"), *make_tokens(16))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    checkpoint = Checkpoint("qwen2_moe", hidden=H, biased=True)
    return checkpoint.save(tmp_path_factory.mktemp("checkpoint"))


def test_experts_over_one_axis_and_channels_over_another(folder, mesh):
    block = tm.load_block(folder, 1, NamedSharding(mesh, P("ep", "dp")))
    halves = [tm.load_block(folder, 1, tensor_shard=(rank, 2)) for rank in range(2)]
    for name, held in ("experts", 2), ("shared", 1):
        want = jax.tree.map(lambda *a: np.stack(a), *(getattr(half, name) for half in halves))
        if name == "experts":
            want = replace(
                want, _identity=np.stack([tm.load_block(folder, 1).experts._identity] * 2)
            )
        assert_same(getattr(block, name)._shards, want)
        shapes = {
            a.sharding.shard_shape(a.shape)[:2] for a in jax.tree.leaves(getattr(block, name))
        }
        assert shapes == {(1, held)}

    def layers(block, x):
        routed = tm.moe(x, block.experts, *tm.route(x, block.router))
        return moe_block(block, x), tm.moe_block(x, block), routed

    x = make_tokens(16)[0]
    exact, *usual = run(layers, block, put(x, mesh, ("dp", "ep")))
    assert_same(exact, sum(moe_block(half, x).astype("float32") for half in halves).astype(x.dtype))
    for y, want in zip(usual, layers(tm.load_block(folder, 1), x)[1:], strict=True):
        assert_near(y, want)


@pytest.mark.parametrize(
    ("kind", "spec", "mode", "count"),
    [
        (AUTO, P("ep", "dp"), "high_throughput", 3),
        (EXPLICIT, P("ep", "dp"), "all_gather", 8),
        (EXPLICIT, P("ep"), None, 1),
    ],
    ids=str,
)
def test_a_module_takes_a_mesh(folder, kind, spec, mode, count):
    mesh, x = make_mesh((kind, kind)), make_tokens(2, count)[0]
    block = tm.load_block(folder, 1, NamedSharding(mesh, spec))
    module, padding = MoeBlock(block, mesh=mesh, mode=mode), jnp.zeros((2, count), bool)
    padding = padding.at[1, 0].set(True)
    y = run(lambda m, x: m(x, batch_invariant=True, padding=padding), module, put(x, mesh, "dp"))
    want = np.array(MoeBlock(block)(x, batch_invariant=True))
    want[1, 0] = 0
    assert_near(y, want)
    assert not np.asarray(y)[1, 0].any()


def test_a_module_takes_a_group():
    mesh, block, x = make_mesh((AUTO, AUTO)), make_block(), make_tokens(8)[0]

    @jax.shard_map(mesh=mesh, in_specs=(P("ep"), P("ep")), out_specs=P("ep"))
    def layer(experts, x):
        return MoeBlock(replace(block, experts=experts), group="ep")(x, batch_invariant=True)

    assert_same(run(layer, put(block.experts, mesh, "ep"), x), moe_block(block, x))


def test_what_would_be_wrong_is_refused(folder):
    mesh, x = make_mesh((AUTO, AUTO)), make_tokens(8)[0]
    whole, block = (
        tm.load_block(folder, 1, NamedSharding(mesh, P(*s))) for s in ((), (None, "dp"))
    )
    with pytest.raises(TypeError, match=r"block\.shared, beside experts that are cut"):
        tm.moe_block(x, replace(block, shared=whole.shared))
    with pytest.raises(TypeError, match=r"block\.shared must be of type Experts"):
        tm.moe_block(x, replace(whole, shared=block.shared))
    with pytest.raises(ValueError, match="must have their 2 shards on axis 0"):
        moe(jax.tree.map(lambda a: a[:1], block.experts), *make_tokens(8))
    with pytest.raises(ValueError, match="take export_state"):
        MoeBlock(block).state_dict()
    with pytest.raises(TypeError, match="TensorShards"):
        tm.save_block(block, folder / "new")
    for arguments, message in (
        ({"mesh": mesh}, "must be sharded over a group"),
        ({"mesh": mesh, "group": "ep"}, r"group is \('ep',\), but block\.experts is sharded over"),
        ({"mesh": Mesh(jax.devices("cpu")[:2], ("ep",))}, "must lie on mesh"),
        ({"mode": "all_gather"}, "need a group"),
    ):
        with pytest.raises(ValueError, match=message):
            MoeBlock(whole, **arguments)


@pytest.mark.parametrize("spec", [P("ep", "tp"), P("ep")], ids=str)
def test_a_shard_map_cannot_hand_out_the_wrong_channels(folder, spec):
    """On a square mesh these specs fit the shapes, but give the shards to the experts' axis."""
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("ep", "tp"))
    experts = tm.load_block(folder, 1, NamedSharding(mesh, P("ep", "tp"))).experts

    @jax.shard_map(mesh=mesh, in_specs=(spec, P(), P(), P()), out_specs=P())
    def layer(experts, x, ids, weights):
        return jax.lax.psum(moe(experts, x, ids - jax.lax.axis_index("ep") * E // 2, weights), "ep")

    with pytest.raises(ValueError, match="outside any shard_map"):
        jax.jit(layer)(experts, *make_tokens(8))


@pytest.mark.parametrize("dialect", ["ct-nvfp4", "fp8", "awq", "gptq-order"])
def test_dense_shards_hold_the_weights_of_the_whole(tmp_path, dialect):
    folder = Checkpoint("mixtral", dialect, count=4, hidden=384, biased=True).save(tmp_path)
    name, mesh = f"{PREFIX}.experts.0.up_proj", make_mesh((AUTO, AUTO))
    whole = np.asarray(tm.dequantize(tm.load_weight(folder, name)))
    for axis, spec in enumerate((P("dp"), P(None, "dp"))):
        if axis and dialect == "gptq-order":
            with pytest.raises(ValueError, match=r"up_proj\.qweight has act-order"):
                tm.load_weight(folder, name, NamedSharding(mesh, spec))
            continue
        shards = jax.device_get(tm.load_weight(folder, name, NamedSharding(mesh, spec))._shards)
        parts = [tm.dequantize(jax.tree.map(lambda a, n=n: a[n], shards)) for n in range(2)]
        assert_same(np.concatenate(parts, axis), whole)


def test_rows_then_columns_take_one_sum(tmp_path, mesh):
    folder = Checkpoint("mixtral", count=4, hidden=H, intermediate=128, biased=True).save(tmp_path)
    names = [f"{PREFIX}.experts.0.{name}_proj" for name in ("up", "down")]
    cuts = [NamedSharding(mesh, spec) for spec in (P("ep"), P(None, "ep"))]

    def mlp(up, down, x):
        return up(x), down(up(x))

    x = make_tokens(2, K)[0]
    args = *map(Linear, map(tm.load_weight, [folder] * 2, names, cuts)), put(x, mesh, "dp")
    want = mlp(*(Linear(tm.load_weight(folder, name)) for name in names), x)
    raised, y = run(mlp, *args)
    assert_same(raised, want[0])
    assert_near(y, want[1])
    assert_near(args[1](want[0], batch_invariant=True), want[1])
    text = jax.jit(mlp).lower(*args).compile().as_text()
    assert re.findall(r" (all-\w+|collective-\w+)\(", text) == ["all-reduce"]
    with pytest.raises(ValueError, match="may cut rows or columns, not both"):
        tm.load_weight(folder, names[0], NamedSharding(mesh, P("dp", "ep")))
    with pytest.raises(ValueError, match="its 64 columns must give each shard a multiple of 32"):
        tm.load_weight(folder, names[0], cuts[1])
