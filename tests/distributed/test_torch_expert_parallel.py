"""Expert parallelism between real processes: over gloo, and over NCCL on one GPU."""

import gc
import os
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import twinmoe.torch as tm
from tests.support.harness import Torch, assert_close, tree_map
from tests.support.layers import full_block
from tests.support.parallel_cases import each_mode
from tests.support.threaded_ranks import shard
from tests.support.torch_cases import assert_same, capture
from tests.support.torch_ranks import (
    COUNTS,
    TIMEOUT,
    as_one_device,
    fails,
    prepare,
    put,
    ranks,
    two_ranks,
)

__all__ = ["ranks"]


def assert_near(y, want):
    get = Torch(y.device.type).get
    assert_close(get(y), get(want), narrowings=7)  # both narrow


def _matches(rank, world, mode):
    for counts in COUNTS[world]:
        arguments, whole = prepare(rank, counts)
        for activations, max_tokens in (None, None), ("fp8", 8), ("nvfp4", None):
            options = {"activations": activations, "max_tokens": max_tokens}
            y = tm.expert_parallel_moe(*arguments, None, mode, batch_invariant=True, **options)
            assert_same(y, as_one_device(arguments, whole, activations=activations))
        y = tm.expert_parallel_moe(*arguments, dist.group.WORLD, mode)
        assert_near(y, as_one_device(arguments, whole))


@each_mode
def test_matches_one_device(ranks, mode):
    ranks.run(_matches, mode)


def _checks_what_is_like_a_good_call(rank, world):
    (x, experts, ids, weights), _ = prepare(rank, (1, 1))
    good = {"x": x, "ids": ids, "weights": weights, "batch_invariant": True, "max_tokens": 1}
    for name, value in (
        ("batch_invariant", 1),
        ("max_tokens", True),
        ("max_tokens", 1.0),
        ("x", x.float()),
        ("x", x.to_sparse()),
        ("ids", ids.to("meta")),
        ("weights", weights[:, 1:]),
        ("weights", None),
        ("padding", [False]),
    ):
        tm.expert_parallel_moe(experts=experts, group=None, **good)
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            tm.expert_parallel_moe(experts=experts, group=None, **good | {name: value})
    kept = weakref.ref(experts)
    del experts
    gc.collect()
    assert kept() is None


@two_ranks
def test_a_call_that_is_like_a_good_one_is_still_checked(ranks):
    ranks.run(_checks_what_is_like_a_good_call)


def _block_in_a_subgroup(rank, world, mode):
    """Ranks of the same parity form a group, so a group's ranks differ from the world's."""
    # A subgroup does not inherit the world's timeout, and by default outwaits the test.
    members = [[*range(i, world, 2)] for i in range(2)]
    group, _ = dist.new_subgroups_by_enumeration(members, timeout=TIMEOUT)
    block, x = full_block(4, 80, 48), prepare(rank, COUNTS[world][0])[0][0]
    own = replace(block, experts=shard(block.experts, rank // 2, world // 2))
    y = tm.moe_block(x, put(own), batch_invariant=True, group=group, mode=mode)
    assert_same(y, tm.moe_block(x, put(block), batch_invariant=True))
    # Each NCCL communicator holds GPU memory. A rank that finds none leaves its peer waiting.
    dist.destroy_process_group(group)


@each_mode
def test_a_block_in_a_subgroup(ranks, mode):
    for _ in range(int(os.environ.get("TWINMOE_REPEATS", "2"))):
        ranks.run(_block_in_a_subgroup, mode)


def _module(rank, world, mode):
    block, x = full_block(4, 80, 48), prepare(rank, COUNTS[world][0])[0][0]
    own = put(replace(block, experts=shard(block.experts, rank, world)))
    module = tm.MoeBlock(own, group=dist.group.WORLD, mode=mode, max_tokens=8)
    padding = torch.arange(len(x), device=x.device) == 1
    want = tm.moe_block(x, put(block), batch_invariant=True).masked_fill(padding[:, None], 0)
    compiled = torch.compile(module, backend="eager", fullgraph=mode != "high_throughput")
    for run in module, compiled:
        assert torch.equal(run(x[None], batch_invariant=True, padding=padding[None])[0], want)
    with pytest.raises(ValueError, match="need a group"):
        tm.MoeBlock(own, mode=mode)
    with pytest.raises(ValueError, match="need a group"):
        tm.MoeBlock(put(block))(x, padding=padding)


@two_ranks
@pytest.mark.parametrize("mode", ["low_latency", "high_throughput"])
def test_a_module_takes_a_group(ranks, mode):
    ranks.run(_module, mode)


def _in_halves(rank, world, mode):
    arguments, whole = prepare(rank, COUNTS[world][0])
    padding = torch.arange(len(arguments[0]), device=arguments[0].device) == 1
    sent = tm.dispatch(*arguments, None, mode, batch_invariant=True, padding=padding)
    if mode == "low_latency":
        outputs = tm.moe_batched(
            sent.x, arguments[1], sent.counts, None, True, weights=sent.weights
        )
    else:
        outputs = tm.moe(sent.x, arguments[1], sent.ids, sent.weights, None, True)
    with pytest.raises(TypeError, match=r"^outputs must have dtype bfloat16"):
        tm.combine(outputs.float(), sent, None)
    want = as_one_device(arguments, whole).masked_fill(padding[:, None], 0)
    assert_same(tm.combine(outputs, sent, None), want)


@two_ranks
@each_mode
def test_dispatch_and_combine(ranks, mode):
    ranks.run(_in_halves, mode)


def _compiled(rank, world, mode, max_tokens, dynamic):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()

    def layer(*arguments):
        options = {"activations": "nvfp4", "max_tokens": max_tokens}
        y = tm.expert_parallel_moe(*arguments, dist.group.WORLD, mode, **options)
        return y + 0 * arguments[0]  # traces only if a refused result has the right shape

    compiled = torch.compile(layer, fullgraph=mode != "high_throughput", dynamic=dynamic)
    for counts in [(5, 7), (9, 6)] if max_tokens or mode == "high_throughput" else [(5, 5), (9, 9)]:
        arguments, _ = prepare(rank, counts)
        assert_same(compiled(*arguments), layer(*arguments))
    if mode == "high_throughput":
        return
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == (1 if dynamic else 2)
    wrong, right = (prepare(rank, counts)[0] for counts in ((7, 11), (9, 9)))
    assert "max_tokens" in fails(lambda: compiled(*wrong), lambda: compiled(*right))
    assert_same(compiled(*right), layer(*right))


@two_ranks
@pytest.mark.parametrize(
    ("mode", "max_tokens", "dynamic"),
    [("low_latency", 10, True), ("all_gather", None, None), ("high_throughput", None, None)],
)
def test_compiled(ranks, mode, max_tokens, dynamic):
    ranks.run(_compiled, mode, max_tokens, dynamic)


def _compiled_block(rank, world):
    block, x = full_block(4, 80, 48), prepare(rank, (5, 5))[0][0]
    own = put(replace(block, experts=shard(block.experts, rank, world)))
    compiled = torch.compile(tm.moe_block, fullgraph=True, backend="aot_eager")
    y = compiled(x, own, batch_invariant=True, group=dist.group.WORLD)
    assert_same(y, tm.moe_block(x, put(block), batch_invariant=True))


@two_ranks
def test_a_compiled_block(ranks):
    ranks.run(_compiled_block)


def _disagreeing(rank, world):
    arguments, whole = prepare(rank, (3, 3))
    tm.expert_parallel_moe(*arguments, None)  # after which the hosts compare the next call
    agreed = dict(zip(("x", "experts", "ids", "weights"), arguments, strict=True), group=None)
    x, _, ids, weights = arguments
    for change, message in [
        ({"x": x.half()}, "disagree on dtype: rank 0 has 'bfloat16' and rank 1 'float16'"),
        ({"ids": ids[:, :2], "weights": weights[:, :2]}, "disagree on top_k"),
        ({"experts": tree_map(lambda a: a[:3], whole, torch.Tensor)}, "disagree on num_experts"),
        ({"experts": replace(arguments[1], _input_scales=None)}, "disagree on calibrated"),
        ({"experts": replace(arguments[1], hidden_act="bogus")}, "disagree on hidden_act"),
        ({"experts": replace(arguments[1], clamp=2)}, "clamp: rank 0 has None and rank 1 2.0"),
        ({"mode": "high_throughput"}, "disagree on mode"),
        ({"max_tokens": 13}, "disagree on max_tokens"),
        ({"batch_invariant": True}, "disagree on batch_invariant"),
        ({"x": x[:, :16]}, r"x must have shape \[T, 80\]"),
        ({"mode": "é" * 900}, "mode must be"),
        ({"max_tokens": -1}, "max_tokens must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            tm.expert_parallel_moe(**agreed | (change if rank else {}), activations="nvfp4")
    with pytest.raises(ValueError, match="weights must have shape"):
        tm.expert_parallel_moe(
            **agreed | {"weights": weights[rank:]}, mode="all_gather", max_tokens=14
        )
    block = put(full_block(4, 80, 48))
    with pytest.raises(ValueError, match="holds 4 experts on each of 2 ranks"):
        tm.moe_block(x, block, group=dist.group.WORLD)
    assert_near(tm.expert_parallel_moe(**agreed), as_one_device(arguments, whole))


@two_ranks
def test_every_rank_hears_of_a_disagreement(ranks):
    ranks.run(_disagreeing)


def _count_collectives(rank, world):
    arguments, _ = prepare(rank, (3, 2))
    tm.expert_parallel_moe(*arguments, None, max_tokens=6)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tm.expert_parallel_moe(*arguments, None, max_tokens=6)
    names = [event.name for event in profile.events()]
    assert not {"aten::item", "aten::_to_copy"} & set(names)
    return sum(name.startswith("c10d::") for name in names)


@two_ranks
def test_a_repeated_call_takes_two_collectives_and_reads_nothing_back(ranks):
    assert ranks.run(_count_collectives) == [2, 2]


def _replayed(rank, world, mode):
    arguments, whole = prepare(rank, (3, 5))
    buffer = tm.fused_buffer(None, arguments[1], 3, 8, timeout=60) if mode == "fused" else None
    tm.expert_parallel_moe(*arguments, None, mode, batch_invariant=True, buffer=buffer)
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        y = tm.expert_parallel_moe(*arguments, None, mode, batch_invariant=True, buffer=buffer)
    for seed in 1, 2:
        fresh, _ = prepare(rank, (3, 5), seed)
        for index in 0, 2, 3:
            arguments[index].copy_(fresh[index])
        graph.replay()
        assert_same(y, as_one_device(fresh, whole))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [("cuda", 2)], indirect=True)
@pytest.mark.parametrize("mode", ["low_latency", "all_gather", "fused"])
def test_replays_in_a_cuda_graph(ranks, mode):
    ranks.run(_replayed, mode)


def test_arguments_that_need_a_group():
    block, x = tree_map(Torch("cpu").put, (full_block(4, 80, 48), np.ones((2, 80), "f2")))
    with pytest.raises(ValueError, match="need a group"):
        tm.moe_block(x, block, mode="all_gather")
    with pytest.raises(TypeError, match=r"^group must be a ProcessGroup"):
        tm.expert_parallel_moe(x, block.experts, *tm.route(x, block.router), None)
