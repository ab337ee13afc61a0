"""Ranks that hold the wrong experts, or fall out of step, between real processes."""

import json
import os
import signal
import threading
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_map

import twinmoe.torch as tm
from tests.support.layers import NVFP4, random_layer
from tests.support.threaded_ranks import shard
from tests.support.torch_cases import assert_same, capture
from tests.support.torch_ranks import fails, put, ranks, two_ranks

__all__ = ["ranks"]

COLLECTIVE = "low_latency", "all_gather", "high_throughput"
every_mode = pytest.mark.parametrize("mode", [*COLLECTIVE, "fused"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two checkpoints of one shape, each with layers 0 and 1."""
    made = [tmp_path_factory.mktemp("checkpoint") for _ in range(2)]
    for index, folder in enumerate(made):
        for layer in range(2):
            torch.manual_seed(2 * index + layer)
            gate, up, down = torch.randn(3, 4, 64, 64, dtype=torch.bfloat16) / 8
            router = tm.Router(weight=torch.randn(4, 64), top_k=2)
            block = tm.Block(router=router, experts=tm.quantize_experts(gate, up, down, "int4", 32))
            tm.save_block(block, folder / str(layer), layer)
    return made


def load(folder, layer, shard=None, **options):
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    return tm.load_block(folder / str(layer), layer, device, shard, **options)


def tokens(block, count=5):
    torch.manual_seed(dist.get_rank())
    x = torch.randn(count, block.experts.hidden_size, dtype=torch.bfloat16)
    return x.to(block.router.weight.device)


def options_for(mode, experts, top_k, max_tokens=16):
    buffer = tm.fused_buffer(None, experts, top_k, 32, timeout=60) if mode == "fused" else None
    options = {"group": dist.group.WORLD, "mode": mode, "max_tokens": max_tokens}
    return options | {"batch_invariant": True} | ({"buffer": buffer} if buffer else {})


def _wrong_experts(rank, world, mode, folders):
    first, second = folders
    whole, own = load(first, 1), load(first, 1, (rank, 2))
    x, options = tokens(whole), options_for(mode, own.experts, 2)
    want, run = tm.moe_block(x, whole, batch_invariant=True), partial(tm.moe_block, x, **options)
    weights = [w.bfloat16() for w in tm.dequantize(own.experts)]
    narrow = weights[0][:, :32], weights[1][:, :32], weights[2][..., :32]

    def on_rank_1(experts):
        return replace(own, experts=experts) if rank else own

    for block, message in [
        (load(first, 1, (0, 2)), "rank 1 holds expert 0 of 4 as id 2"),
        (load(first, 1, (1 - rank, 2)), "rank 0 holds expert 2 of 4 as id 0"),
        (load(first, rank, (rank, 2)), "rank 0 holds experts of layer 0 and rank 1 of layer 1"),
        (load(folders[rank], 1, (rank, 2)), "rank 0 and rank 1 hold layer 1 of different check"),
        (load(second, 1, (rank, 2), tensor_shard=(rank, 2)), "checkpoints or tensor shards"),
        (on_rank_1(tm.quantize_experts(*weights, "nvfp4")), "disagree on format"),
        (on_rank_1(tm.quantize_experts(*narrow, "int4", 32)), "disagree on intermediate_size"),
        (on_rank_1(replace(own.experts, clamp=0.5)), "disagree on clamp"),
    ]:
        assert message in fails(partial(run, block), partial(run, own))
        assert_same(run(own), want)

    order = torch.tensor([3, 0, 2, 1], device=x.device)
    moved = tree_map(lambda a: a[order].chunk(2)[rank].contiguous(), whole.experts).placed()
    ids, routing_weights = tm.route(x, whole.router)
    y = tm.expert_parallel_moe(x, moved, order.argsort()[ids], routing_weights, **options)
    assert_same(y, want)


@two_ranks
@every_mode
def test_wrong_experts_are_named_on_every_rank(ranks, mode, folders):
    ranks.run(_wrong_experts, mode, folders)


def refile(source, target, experts=range(4), tuned=False, apart=True):
    """Copies layer 1 with a file for each of `experts`. `tuned` changes the last one's weights,
    which lie beside the router unless they are `apart`."""
    tensors, target = load_file(source / "1" / "model.safetensors"), target / "1"
    target.mkdir(parents=True)
    (target / "config.json").write_text((source / "1" / "config.json").read_text())
    if tuned:
        name = next(name for name in tensors if name.endswith("3.down_proj.weight_packed"))
        tensors[name] ^= 1
    stems = {name: name.partition(".experts.")[2][:1] or "rest" for name in tensors}
    stems = {name: stem if apart else stem.replace("3", "rest") for name, stem in stems.items()}
    index = {"weight_map": {name: f"{stem}.safetensors" for name, stem in stems.items()}}
    (target / "model.safetensors.index.json").write_text(json.dumps(index))
    for stem in "rest", *map(str, experts):
        held = {name: tensor for name, tensor in tensors.items() if stems[name] == stem}
        save_file(held, target / f"{stem}.safetensors")
    return target.parent


def _fine_tuned(rank, world, mode, base, scratch):
    whole, own = load(base, 1), load(base, 1, (rank, 2))
    x, options = tokens(whole), options_for(mode, own.experts, 2)
    want, run = tm.moe_block(x, whole, batch_invariant=True), partial(tm.moe_block, x, **options)

    def copied(name, *given, **changes):
        return load(refile(base, scratch / f"{name}{rank}", *given, **changes), 1, (rank, 2))

    alone = 2 * rank, 2 * rank + 1
    refiled, only_own = copied("refiled"), copied("own", alone)
    tuned, only_own_tuned = copied("tuned", tuned=True), copied("own-tuned", alone, tuned=True)
    part = copied("part", alone, apart=False)
    part_tuned = copied("part-tuned", alone, tuned=True, apart=False)
    for pair in (
        (own, refiled),
        (own, only_own),
        (only_own, refiled),
        (only_own, only_own),
        (only_own, part),
        (part, part),
    ):
        assert_same(run(pair[rank]), want)
    for pair in (
        (own, tuned),
        (tuned, own),
        (own, only_own_tuned),
        (tuned, only_own),
        (part, part_tuned),
    ):
        assert "such as a fine-tune" in fails(partial(run, pair[rank]), partial(run, own))
        assert_same(run(own), want)


@two_ranks
@every_mode
def test_a_fine_tune_is_told_from_its_base_and_a_copy_is_not(ranks, mode, folders, tmp_path):
    ranks.run(_fine_tuned, mode, folders[0], tmp_path)


def _under_ddp(rank, world, folder):
    whole = load(folder, 1)
    shards = load(folder, 1, (rank, 2)), load(folder, 1, tensor_shard=(rank, 2))
    blocks = [tm.MoeBlock(tree_map(torch.clone, block)) for block in shards]
    weights = (w.bfloat16() for w in tm.dequantize(shards[1].experts))
    shards += (replace(whole, experts=tm.quantize_experts(*weights, "int4", 32)),)
    blocks.append(tm.MoeBlock(tree_map(torch.clone, shards[2]), tensor_group=dist.group.WORLD))
    x = tokens(whole)
    model = torch.nn.Linear(64, 64).to(x)
    model.blocks = torch.nn.ModuleList(blocks)
    torch.nn.parallel.DistributedDataParallel(model)(x)
    assert_same([module.block for module in blocks], shards)
    y = tm.moe_block(x, blocks[0].block, batch_invariant=True, group=dist.group.WORLD)
    assert_same(y, tm.moe_block(x, whole, batch_invariant=True))


@two_ranks
def test_ddp_leaves_each_rank_its_shard(ranks, folders):
    ranks.run(_under_ddp, folders[0])


def _count_broadcasts(rank, world, folder, compiled):
    first, own = (tree_map(torch.clone, load(folder, layer)) for layer in (0, rank))
    x = tokens(own)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64).to(x), tm.MoeBlock(own))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    assert_same(model[1].block, first)
    run = torch.compile(wrapped, backend="aot_eager") if compiled else wrapped
    with mock.patch.object(dist, "_broadcast_coalesced", wraps=dist._broadcast_coalesced) as spy:
        for _ in range(2):
            run(x).sum().backward()
        model.register_buffer("other", torch.full((3,), rank, device=x.device))
        wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
        wrapped(x).sum().backward()
    assert [tensor.tolist() for call in spy.call_args_list for tensor in call.args[1]] == [[0] * 3]


@two_ranks
@pytest.mark.parametrize("compiled", [False, True])
def test_ddp_broadcasts_packed_weights_only_at_the_start(ranks, folders, compiled):
    ranks.run(_count_broadcasts, folders[0], compiled)


class Model:
    """Three layers of experts that each rank quantized itself, so they do not know their layer."""

    def __init__(self, rank, mode, halves=False):
        layers = [random_layer(4, 80, 48, NVFP4, seed=seed) for seed in range(3)]
        self.wholes = put(tuple(layer.experts for layer in layers))
        self.own = put(tuple(shard(layer.experts, rank, 2) for layer in layers))
        self.inputs = put(layers[0].inputs(32, 2, seed=rank))
        self.options, self.halves = options_for(mode, self.own[0], 2), halves

    def layer(self, index, count=5, dtype=torch.bfloat16, **changes):
        x, ids, weights = (array[:count] for array in self.inputs)
        own, options = self.own[index], self.options | changes
        if not self.halves:
            return tm.expert_parallel_moe(x.to(dtype), own, ids, weights, **options)
        sent = tm.dispatch(x.to(dtype), own, ids, weights, **options)
        if sent.ids is None:
            outputs = tm.moe_batched(sent.x, own, sent.counts, None, True, weights=sent.weights)
        else:
            outputs = tm.moe(sent.x, own, sent.ids, sent.weights, None, True)
        return tm.combine(outputs, sent, None)

    def check(self, count=3, layer=None):
        x, *routing = (array[:5] for array in self.inputs)
        for index, whole in enumerate(self.wholes[:count]):
            assert_same((layer or self.layer)(index), tm.moe(x, whole, *routing, None, True))


def _out_of_step(rank, world, mode, halves):
    model = Model(rank, mode, halves)
    model.layer(0, max_tokens=8)  # so that it is no stranger
    for mistake, message in [
        ({"count": 32}, "more tokens than max_tokens"),
        ({"dtype": torch.float32}, "x must have dtype" if rank == 0 else "rank 0"),
        ({"dtype": torch.float16}, "disagree on dtype"),
        ({"activations": "fp8"}, "activations"),
        ({"max_tokens": None}, "max_tokens"),
        *[({"max_tokens": 8}, "max_tokens")] * (mode != "high_throughput"),  # which has no need
        *[({"mode": other}, "mode") for other in COLLECTIVE if mode not in (other, "fused")],
    ]:
        for failing in 0, 2:
            model.check()
            model.check(failing)
            wrong = partial(model.layer, failing, **mistake if rank == 0 else {})
            # After its error rank 0 takes its next batch, and rank 1 would go on with its own.
            assert message in fails(wrong, partial(model.layer, rank)), mistake
    model.check()


@two_ranks
@pytest.mark.parametrize(
    ("mode", "halves"), [*((m, h) for m in COLLECTIVE for h in (False, True)), ("fused", False)]
)
def test_a_mistake_on_one_rank_raises_on_all_and_they_recover(ranks, mode, halves):
    ranks.run(_out_of_step, mode, halves)


def _skipping(rank, world, mode, folder):
    blocks = [load(folder, layer, (rank, 2)) for layer in range(2)]
    x, options = tokens(blocks[0]), options_for(mode, blocks[0].experts, 2)
    first, second = (partial(tm.moe_block, x, block, **options) for block in blocks)
    want = first(), second()
    first()
    assert "are out of step" in fails(second if rank else first, first)
    assert_same((first(), second()), want)


@two_ranks
@every_mode
def test_a_rank_that_drops_a_batch_for_its_own_reasons_is_noticed(ranks, mode, folders):
    ranks.run(_skipping, mode, folders[0])


def _skipping_unknown_layers(rank, world, mode):
    model = Model(rank, mode)
    for done in 1, 1, 2:
        model.check()
        model.check(done)
        wrong = partial(model.layer, done if rank else 0)
        assert "are out of step" in fails(wrong, partial(model.layer, 0))
    model.check()
    model.check()

    # Rank 1 replaces a layer and goes back, with layers that repeat, and then drops a batch.
    good, new = model.own, put(shard(random_layer(4, 80, 48, NVFP4, seed=7).experts, 1, 2))
    model.own = (good[0], new if rank else good[1], tree_map(torch.clone, good[0]))
    for index in 0, 1, 2, 2, 0:
        assert model.layer(index).isfinite().all()
    assert "are out of step" in fails(partial(model.layer, rank), partial(model.layer, 0))

    # Rank 0 drops the first batch of all.
    fresh = [random_layer(4, 80, 48, NVFP4, seed=(8, i, len(mode))).experts for i in range(2)]
    model.own = [put(shard(experts, rank, 2)) for experts in fresh]
    assert model.layer(0).isfinite().all()
    assert "which are new" in fails(partial(model.layer, rank), partial(model.layer, 0))
    model.own = good
    model.check()


@two_ranks
@every_mode
def test_a_dropped_batch_is_noticed_with_experts_that_know_no_layer(ranks, mode):
    ranks.run(_skipping_unknown_layers, mode)


def _failing_experts(rank, world, mode):
    """Rank 0 has taken the other's tokens when its experts turn out to be corrupt."""
    model = Model(rank, mode)
    model.check()
    good = model.own
    if rank == 0:
        model.own = [replace(good[0], _down=replace(good[0]._down, scales=None))]
        with pytest.raises((TypeError, ValueError), match="scales"):
            model.layer(0)
        model.own = good
    else:
        assert model.layer(0).isnan().any(1).equal((model.inputs[1][:5] < 2).any(1))
    assert fails(partial(model.layer, rank), partial(model.layer, 0))
    model.check()


@two_ranks
@pytest.mark.parametrize("mode", COLLECTIVE)
def test_an_error_between_the_collectives_leaves_no_rank_waiting(ranks, mode):
    ranks.run(_failing_experts, mode)


def _compiled(rank, world, mode, folder):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    blocks = [load(folder, layer, (rank, 2)) for layer in range(2)]
    x, options = tokens(blocks[0], 32), options_for(mode, blocks[0].experts, 2)
    eager = partial(tm.moe_block, **options)
    layer = torch.compile(lambda *given: eager(*given), fullgraph=True, backend="aot_eager")
    right = partial(layer, x[:5], blocks[0])

    def check():
        for block in blocks:
            assert_same(layer(x[:5], block), eager(x[:5], block))

    check()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert "out of step" in fails(partial(layer, x[:5], blocks[rank]), right)
    check()
    assert "max_tokens" in fails(partial(layer, x[: 5 if rank else 32], blocks[0]), right)
    check()
    if rank == 0:
        with pytest.raises(Exception, match="x must have dtype"):  # while it is traced
            layer(x[:5].float(), blocks[0])
    assert fails(right, right)
    check()


@two_ranks
@pytest.mark.parametrize("mode", ["low_latency", "fused"])
def test_compiled_layers_share_a_graph_and_fail_alike(ranks, mode, folders):
    ranks.run(_compiled, mode, folders[0])


def _replayed(rank, world, mode, folder):
    block, other = load(folder, 1, (rank, 2)), load(folder, 1, (0, 2))
    x, graph = tokens(block), torch.cuda.CUDAGraph()
    run = partial(tm.moe_block, x, block, **options_for(mode, block.experts, 2))
    want, kept = run(), tree_map(torch.clone, block)
    with capture(graph):
        y = run()
    for weights in other, kept:
        tree_map(torch.Tensor.copy_, block, weights)
        graph.replay()
        assert y.isnan().all()
    with pytest.raises(RuntimeError, match="rank 1 holds expert 0 of 4 as id 2"):
        run()
    assert_same(run(), want)
    graph.replay()
    assert_same(y, want)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [("cuda", 2)], indirect=True)
@pytest.mark.parametrize("mode", ["low_latency", "all_gather", "fused"])
def test_a_replayed_graph_gives_nan_and_the_next_call_raises(ranks, mode, folders):
    ranks.run(_replayed, mode, folders[0])


def _interrupted(rank, world):
    model = Model(rank, "fused")
    if rank == 0:
        start, previous = time.monotonic(), signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model.layer(0)
        signal.signal(signal.SIGINT, previous)
        assert time.monotonic() - start < 30  # half the timeout
    dist.barrier()
    with pytest.raises(RuntimeError, match="rank 0 was interrupted"):
        model.layer(0)


@pytest.mark.parametrize("ranks", [("cpu", 2)], indirect=True)
def test_ctrl_c_ends_a_fused_wait(ranks):
    ranks.run(_interrupted)
