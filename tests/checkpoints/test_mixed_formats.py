"""Layers whose down, or some of whose experts, have another format than the rest."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import twinmoe.jax
import twinmoe.torch as tm
from tests.support import oracle
from tests.support.harness import HOST, assert_close, assert_same_bits, leaves, only, tree_map
from tests.support.mixed_checkpoints import remake, three_formats, wide_down
from tests.support.small_checkpoints import BF16, PREFIX, Checkpoint
from tests.support.small_dialects import Plain
from tests.support.threaded_ranks import options_of, run_ranks
from twinmoe import _expert_parallel, _host
from twinmoe._checkpoints import loading, saving
from twinmoe._cli.main import main
from twinmoe.jax.nnx import MoeBlock, update_weights
from twinmoe.torch._load import from_numpy, to_numpy

frameworks = only("torch", "jax")
each_kind = pytest.mark.parametrize("make", [wide_down, three_formats])
X = np.random.default_rng(0).standard_normal((24, 128)).astype(BF16)
NARROWINGS = 5  # the sum is narrowed after each format


def load(folder, shard=None, tensor_shard=None):
    return loading.load_block(
        _host.call, _host.Target(), folder, 1, shard, tensor_shard, None, None
    )


@frameworks
@each_kind
def test_it_loads_exactly_and_takes_no_more_memory(backend, tmp_path, make):
    checkpoint = make()
    block = backend.load_block(checkpoint.save(tmp_path), 1, backend.device)
    assert (block.experts.format, block.experts.num_experts) == ("int4", 8)
    assert_same_bits(backend.dequantize(block.experts), tuple(checkpoint.experts))
    assert_close(backend.moe_block(X, block), checkpoint.output(X), narrowings=NARROWINGS)
    stored = sum(a.nbytes for name, a in checkpoint.tensors.items() if ".experts." in name)
    assert sum(array.nbytes for array in leaves(block.experts)) < 1.3 * stored


def test_compiled(tmp_path):
    checkpoint = three_formats(biased=True)
    want = HOST.moe_block(X, load(checkpoint.save(tmp_path)))
    assert_close(want, checkpoint.output(X), narrowings=NARROWINGS)
    assert_same_bits(
        np.asarray(jax.jit(twinmoe.jax.moe_block)(X, twinmoe.jax.load_block(tmp_path, 1, "cpu"))),
        want,
    )
    module = torch.compile(tm.MoeBlock(tm.load_block(tmp_path, 1)), backend="eager", fullgraph=True)
    y = module(torch.from_numpy(X.astype("f4")).bfloat16())
    assert_same_bits(y.float().numpy(), want.astype("f4"))


@each_kind
@pytest.mark.parametrize("world", [2, 4])
def test_tensor_shards_sum_to_the_whole(tmp_path, make, world):
    checkpoint = make()
    checkpoint.save(tmp_path)
    shards = [HOST.moe_block(X, load(tmp_path, None, (rank, world))) for rank in range(world)]
    assert_close(np.sum(shards, 0, "f4").astype(BF16), checkpoint.output(X), narrowings=NARROWINGS)


@pytest.mark.parametrize("mode", ["low_latency", "high_throughput", "all_gather"])
def test_ranks_take_a_down_of_another_format(tmp_path, mode):
    checkpoint = wide_down()
    blocks = [load(checkpoint.save(tmp_path), (rank, 2)) for rank in range(2)]

    def body(call, group):
        x, block = np.split(X, 2)[group.rank], blocks[group.rank]
        return _expert_parallel.moe_block(call, group, x, block, None, options_of(mode))

    y = np.concatenate(run_ranks(HOST, 2, body))
    assert_close(y, checkpoint.output(X), narrowings=NARROWINGS)


@pytest.mark.parametrize("mode", ["high_throughput", "all_gather"])
@pytest.mark.parametrize(("dialect", "world"), [("gptq", 2), ("gptq", 4), ("ct-int4", 4)])
def test_ranks_may_hold_different_formats(tmp_path, mode, dialect, world):
    """Of four ranks the first has none in the commonest format, and two have no other."""
    checkpoint = Checkpoint("mixtral", dialect)
    remake(checkpoint, Plain(), [0, 1, 5])
    checkpoint.save(tmp_path)
    blocks = [load(tmp_path, (rank, world)) for rank in range(world)]

    def body(call, group, mode=mode):
        x = np.split(X, world)[group.rank]
        return _expert_parallel.moe_block(
            call, group, x, blocks[group.rank], None, options_of(mode)
        )

    y = np.concatenate(run_ranks(HOST, world, body))
    assert_close(y, checkpoint.output(X), narrowings=NARROWINGS)
    with pytest.raises(ValueError, match="mixed formats need mode 'high_throughput' or"):
        run_ranks(HOST, world, lambda call, group: body(call, group, "low_latency"))


@each_kind
def test_a_state_round_trips_between_the_frameworks(tmp_path, make):
    make().save(tmp_path / "mixed")
    saved = tm.MoeBlock(tm.load_block(tmp_path / "mixed", 1))
    state = saved.state_dict()
    empty = tm.MoeBlock(tm.load_block(tmp_path / "mixed", 1)).to("meta")
    empty.load_state_dict(state, assign=True)
    x = torch.from_numpy(X.astype("f4")).bfloat16()
    assert torch.equal(empty(x), saved(x))

    block = twinmoe.jax.load_block(tmp_path / "mixed", 1, "cpu")
    other = MoeBlock(jax.tree.map(jax.numpy.zeros_like, block))
    other.load_state_dict(MoeBlock(block).state_dict())
    assert other.state_dict().keys() == state.keys()
    assert_same_bits(np.asarray(other(X)).astype("f4"), saved(x).float().numpy())

    uniform = Checkpoint(intermediate=saved.block.experts.intermediate_size).save(
        tmp_path / "uniform"
    )
    with pytest.raises(RuntimeError, match=r"description: experts\.(down_)?format is"):
        tm.MoeBlock(tm.load_block(uniform, 1)).load_state_dict(state, strict=False)


def test_requantizing_keeps_downs_format(tmp_path):
    checkpoint = wide_down()
    module = tm.MoeBlock(tm.load_block(checkpoint.save(tmp_path), 1))
    gate, up, down = tm.dequantize(module.block.experts)
    module.requantize(gate, up, -down)
    assert module.block.experts.down_format == "int8_asym"
    assert oracle.relative_error(tm.dequantize(module.block.experts)[2], -down) < 0.01


def repeat_second(array):
    return array[np.minimum(np.maximum(np.arange(len(array)), 1), len(array) - 1)]


@frameworks
@pytest.mark.parametrize(
    "move", [lambda a: np.flip(a, 0), lambda a: np.roll(a, 3, 0), repeat_second]
)
def test_a_tree_map_reorders_mixed_experts(backend, tmp_path, move):
    checkpoint = three_formats()
    block = load(checkpoint.save(tmp_path / "mixed"))
    moved, order = tree_map(lambda a: move(a).copy(), block.experts), move(np.arange(8))
    wanted = tuple(each[order] for each in checkpoint.experts)
    assert_same_bits(backend.dequantize(moved), wanted)
    ids, weights = np.arange(48, dtype="i4").reshape(24, 2) % 7, np.full((24, 2), 0.5, "f4")
    want = backend.moe(X, block.experts, order[ids].astype("i4"), weights)
    assert_same_bits(backend.moe(X, moved, ids, weights), want)

    def save():
        saving.save_block(lambda _, a: a, replace(block, experts=moved), tmp_path / "saved", 1)

    if move is repeat_second:
        with pytest.raises(ValueError, match="cannot be saved once one has replaced another"):
            save()
    else:
        save()
        assert_same_bits(HOST.dequantize(load(tmp_path / "saved").experts), wanted)


@pytest.fixture
def folders(tmp_path):
    """Two layers of one form."""
    other = three_formats()
    other.tensors |= {n: -a for n, a in other.tensors.items() if n.endswith("weight_scale")}
    return three_formats().save(tmp_path / "one"), other.save(tmp_path / "other")


@pytest.mark.parametrize("count", [1, 4, 8])
def test_experts_overwritten_array_by_array_are_all_new_or_fail(folders, tmp_path, count):
    one, two = (tm.MoeBlock(tm.load_block(each, 1)) for each in folders)
    block = one.block
    for old, new in zip(*map(jax.tree.leaves, (block.experts, two.block.experts)), strict=True):
        old[:count] = new[:count]

    def overwrite(path, old, new):
        return old.at[:count].set(new[:count]) if "experts" in str(path) else old

    first, second = (MoeBlock(twinmoe.jax.load_block(each, 1, "cpu")) for each in folders)
    nnx.update(first, jax.tree.map_with_path(overwrite, nnx.state(first), nnx.state(second)))
    x = from_numpy(X)
    results = to_numpy(one(x)), np.asarray(nnx.jit(lambda module: module(X))(first))
    if count == 8:
        want = to_numpy(tm.moe_block(x, replace(block, experts=two.block.experts)))
        assert_same_bits(results, (want, want))
        return
    for result in *results, to_numpy(tm.dequantize(block.experts)[1]):
        assert not np.isfinite(result.astype("f4")).any()
    for call in (
        lambda: one.block,
        lambda: first.block,
        lambda: tm.save_block(block, tmp_path / "s"),
    ):
        with pytest.raises(ValueError, match="overwritten in part by another layer's"):
            call()


@pytest.mark.parametrize("way", ["torch", "jax", "jit"])
def test_new_weights_keep_each_experts_format(tmp_path, device, way):
    checkpoint = three_formats(biased=True)
    checkpoint.save(tmp_path)
    module, kind, update, convert = (
        (tm, tm.MoeBlock, tm.update_weights, from_numpy)
        if way == "torch"
        else (twinmoe.jax, MoeBlock, update_weights, jax.numpy.asarray)
    )
    gate, up, down = checkpoint.experts
    weights = {"experts.gate_up_proj": np.concatenate([gate, up], 1), "experts.down_proj": -down}
    weights |= {f"{n}_bias": np.ones(array.shape[:2], "f4") for n, array in weights.items()}
    update = nnx.jit(update) if way == "jit" else update

    def updated(order):
        block = module.load_block(tmp_path, 1, device)
        moved = jax.tree.map(lambda a: a[np.array(order)] if len(a) > 1 else a, block.experts)
        model = kind(replace(block, experts=moved))
        update(model, {name: convert(array[order]) for name, array in weights.items()})
        return model.block.experts

    order = [5, 3, 0, 7, 1, 2, 6, 4]
    got = (each.cpu() if way == "torch" else each for each in module.dequantize(updated(order)))
    for ours, wanted in zip(got, (gate, up, -down), strict=True):
        errors = oracle.relative_error(np.asarray(ours), wanted[order], axis=(1, 2))
        assert not errors[[0, 2]].any()  # the plain experts
        assert errors[4] < 0.01
        assert errors.max() < 0.15
    with pytest.raises(ValueError, match=r"experts in mixed formats (take no new|were overwr)"):
        updated([0, 1, 2, 3, 4, 2, 6, 7])


def test_a_tree_map_takes_no_experts_from_another_layer(folders):
    def copy_third(a, b):
        return np.concatenate([b[3:4], a[1:]]) if len(a) > 1 else a

    for load_block, kind, map_trees in (
        (tm.load_block, tm.MoeBlock, torch.utils._pytree.tree_map),
        (twinmoe.jax.load_block, MoeBlock, jax.tree.map),
    ):
        one, two, again = (load_block(each, 1, "cpu") for each in (*folders, folders[0]))
        module = kind(again)
        assert map_trees(copy_third, one.experts, module.block.experts).num_experts == 8
        module.load_state_dict(kind(two).state_dict())
        assert map_trees(copy_third, two.experts, module.block.experts).num_experts == 8
        for block in two, module.block:
            with pytest.raises(ValueError, match=r"ismatch.*MixedExperts|join no other experts"):
                map_trees(copy_third, one.experts, block.experts)


def test_adapters_follow_their_experts_when_one_replaces_another(tmp_path):
    experts, seed = tm.load_block(three_formats().save(tmp_path), 1).experts, torch.Generator()
    shapes = (8, 4, experts.intermediate_size), (8, 128, 4)
    a, b = (torch.randn(shape, generator=seed.manual_seed(0)) for shape in shapes)
    lora, order = tm.Lora(down_a=a, down_b=b), torch.tensor([0, 1, 2, 3, 4, 2, 6, 7])
    moved = torch.utils._pytree.tree_map(lambda t: t[order] if len(t) > 1 else t, (experts, lora))
    x, ids = torch.from_numpy(X.astype("f4")).bfloat16(), torch.arange(24)[:, None] % 8
    want = tm.moe(x, experts, order[ids], torch.ones(24, 1), lora=lora)
    assert torch.equal(tm.moe(x, moved[0], ids, torch.ones(24, 1), lora=moved[1]), want)


@frameworks
def test_what_cannot_take_mixed_experts_says_so(backend, tmp_path):
    experts = load(three_formats().save(tmp_path)).experts
    ids, weights = np.zeros((24, 1), "i4"), np.ones((24, 1), "f4")
    for cut in (
        lambda a: a[:4],
        lambda a: a[4:],
        lambda a: a[::2].copy(),
        lambda a: np.resize(a, (8, *a.shape[1:])),
        lambda a: np.stack([a] * 8),
        lambda a: a[None],
    ):
        with pytest.raises(ValueError, match="mixed formats cannot be sliced"):
            backend.moe(X, tree_map(cut, experts), ids, weights)
    with pytest.raises(ValueError, match="clamp of experts in mixed formats cannot be replaced"):
        backend.moe(X, replace(experts, clamp=0.5), ids, weights)
    for call in (
        lambda: backend.moe(X, experts, ids, weights, expert_map=np.arange(8, dtype="i4")),
        lambda: backend.moe_batched(X.reshape(8, 3, -1), experts, np.ones(8, "i4")),
        lambda: backend.grouped_matmul(X, experts, np.ones(8, "i4"), "gate_up"),
        lambda: backend.unpack_experts(experts),
    ):
        with pytest.raises(TypeError, match="not MixedExperts"):
            call()
    with pytest.raises(ValueError, match="quantize needs plain weights"):
        backend.module.load_block(tmp_path, 1, quantize="int8")


def test_a_mesh_is_refused(tmp_path):
    mesh = jax.make_mesh((2,), ("ep",), devices=jax.devices("cpu")[:2])
    with pytest.raises(ValueError, match=r"experts\.1\.gate_proj.* another format"):
        twinmoe.jax.load_block(
            three_formats().save(tmp_path), 1, jax.NamedSharding(mesh, jax.P("ep"))
        )


def test_a_bias_is_still_needed_in_every_format(tmp_path):
    checkpoint = three_formats(biased=True)
    for name in "gate", "up":
        del checkpoint.tensors[f"{PREFIX}.experts.1.{name}_proj.bias"]
    with pytest.raises(ValueError, match=r"experts\.1\.gate_proj.*bias is missing"):
        load(checkpoint.save(tmp_path))


@each_kind
def test_the_commands(tmp_path, capsys, make):
    folder = str(make().save(tmp_path))
    assert main(["check", folder]) == main(["explain", folder]) == 0
    printed = capsys.readouterr().out
    assert "mma.int8" in printed
    assert "down in int8_asym" in printed or "2 in unquantized" in printed
