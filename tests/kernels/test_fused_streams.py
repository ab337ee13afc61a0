"""The fused mode on a GPU, with ranks as streams that the host never holds up."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import twinmoe.torch as tm
from bench.suites.kernels.stream_ranks import StreamRanks
from tests.support import quantizing_oracle
from tests.support.harness import Torch, assert_close, assert_same_bits, tree_map
from tests.support.layers import INT4, NVFP4, calibrate, random_layer
from tests.support.threaded_ranks import Group, run_ranks
from tests.support.torch_cases import capture
from twinmoe import _expert_parallel
from twinmoe._expert_parallel import Options
from twinmoe._expert_parallel.terms import MODES
from twinmoe.torch._arguments import describe_all
from twinmoe.torch._binding import call

pytestmark = pytest.mark.gpu

STEPS = 1000


def put(tree):
    return tree_map(Torch("cuda").put, tree)


def changing_routing(step, world, max_tokens, experts, top_k):
    """Each rank's count, and all their ids: uniform, skewed, all alike, on one rank, or none."""
    rng = np.random.default_rng(step)
    counts = rng.choice([0, 1, max_tokens, rng.integers(max_tokens)], world) * (step % 11 > 0)
    scores = rng.random((counts.sum(), experts))
    scores = [scores, scores ** (1 + rng.permutation(experts)), scores[:1].repeat(len(scores), 0)]
    ids = (-scores[step % 3]).argsort(1)[:, :top_k].astype(np.int32)
    if step % 7 == 0:
        ids %= experts // world
    return counts.tolist(), np.where(rng.random(ids.shape) < (0.1, 0, 0, 0, 1)[step % 5], -1, ids)


class TensorGroup(Group):
    describe, join = staticmethod(describe_all), staticmethod(torch.cat)

    def gather_sizes(self, counts):
        return torch.stack(self.share(counts)).cpu()


def run_collectively(shards, steps, activations, max_tokens):
    """Each rank's result of each step, from the other modes in turn."""

    def body(_, group):
        own, results = shards[group.rank], []
        for step, (counts, *inputs) in enumerate(steps):
            # Every seventh step repeats ids, whose weights low_latency adds first.
            modes = MODES if step % 7 else ("high_throughput", "all_gather")
            options = Options(modes[step // 3 % len(modes)], activations, True, max_tokens)
            x, *routing = (t.split(counts)[group.rank] for t in inputs)
            results.append(_expert_parallel.moe(call, group, x, own, *routing, None, options))
        return results

    return run_ranks(None, len(shards), body, TensorGroup)


@pytest.mark.parametrize("world", [2, 4, 8])
@pytest.mark.parametrize(
    ("scheme", "activations", "max_tokens"),
    [(NVFP4, "nvfp4", 3), (INT4, None, 24), (NVFP4, None, 160)],
    ids=str,
)
def test_a_thousand_changing_steps(world, scheme, activations, max_tokens):
    layer = random_layer(16, 528, 272, scheme)
    on_host = calibrate(layer) if activations else layer.experts
    experts = put(on_host)
    x, _, weights = put(layer.inputs(world * max_tokens + STEPS, 4))
    steps = []
    for step in range(STEPS):
        counts, ids = changing_routing(step, world, max_tokens, 16, 4)
        rows = slice(step, step + len(ids))
        steps.append((counts, x[rows], put(ids), weights[rows]))
    ranks, results = StreamRanks(world, experts, 4, max_tokens), []
    torch.cuda.synchronize()

    for step, (counts, *inputs) in enumerate(steps):
        results.append([])
        for rank, own in enumerate(zip(*(t.split(counts) for t in inputs), strict=True)):
            with torch.cuda.stream(ranks.streams[rank]):
                results[-1].append(
                    ranks.moe(rank, *own, activations, batch_invariant=step % 50 > 0)
                )
    torch.cuda.synchronize()
    ranks.buffer.check()

    get = Torch("cuda").get
    collective = run_collectively(ranks.experts, steps, activations, max_tokens)
    for step, ((_, *inputs), parts) in enumerate(zip(steps, results, strict=True)):
        y = torch.cat(parts)
        if step % 50:
            assert_same_bits(get(y), get(torch.cat([own[step] for own in collective])))
        if step % 50 == 0 or step % 13 == 0:
            inputs = [*map(get, inputs)]
            want, certain = layer.expected(*inputs), slice(None)
            if activations:
                scales = on_host._input_scales
                want, certain = quantizing_oracle.moe(layer, *inputs, activations, scales)
            assert_close(get(y)[certain], want[certain])


def test_one_sender_repeats_exactly():
    """Zeros and ones that change with each step, so that a stale or an early read would show."""
    layer = random_layer(8, 7168, 64)
    experts, (x, ids, weights) = put((layer.experts, layer.inputs(1024, 2)))
    inputs = [(x > 0).to(x.dtype), (x <= 0).to(x.dtype)]
    wanted = [tm.moe(x, experts, ids, weights, batch_invariant=True) for x in inputs]
    ranks, wrong = StreamRanks(4, experts, 2, 1024), ids.new_zeros((), dtype=torch.int64)

    def step(rank):
        for x, want in zip(inputs, wanted, strict=True):
            own = (t[: 1024 * (rank == 0)] for t in (x, ids, weights))
            y = ranks.moe(rank, *own, batch_invariant=True)
            if rank == 0:
                wrong.add_((y != want).sum())

    graphs = [torch.cuda.CUDAGraph() for _ in ranks.streams]
    ranks.each(lambda rank: ranks.moe(rank, x[:0], ids[:0], weights[:0], batch_invariant=True))
    for rank, graph in enumerate(graphs):
        with capture(graph):
            step(rank)
    for _ in range(STEPS // 2):
        ranks.each(lambda rank: graphs[rank].replay())
    assert wrong.item() == 0
    ranks.buffer.check()


@pytest.mark.parametrize("tokens", [2, 300])
def test_an_occupied_sm_holds_nothing_up(tokens):
    layer = random_layer(8, 528, 272)
    inputs = layer.inputs(tokens, 2)
    ranks, given = StreamRanks(1, put(layer.experts), 2, tokens), put(inputs)
    ranks.moe(0, *given)
    with torch.cuda.stream(ranks.streams[0]):
        torch.cuda._sleep(4 * 10**9)
    y = Torch("cuda").get(ranks.moe(0, *given))
    assert not ranks.streams[0].query()
    assert_close(y, layer.expected(*inputs))
    torch.cuda.synchronize()


def test_a_graph_without_its_peer_gives_nan_and_an_error():
    layer = random_layer(4, 80, 48)
    ranks, inputs = StreamRanks(2, put(layer.experts), 2, 3, timeout=1), put(layer.inputs(3, 2))
    ranks.each(lambda rank: ranks.moe(rank, *inputs))
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        y = ranks.moe(0, *inputs)
    for _ in range(2):
        y.zero_()
        graph.replay()
        assert y.isnan().all()
        with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
            ranks.buffer.check()


def as_graph(run):
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        y = run()
    return lambda: (graph.replay(), y)[1]


def on_stream(stream, run):
    with torch.cuda.stream(stream):
        return run()


OVERLAP = "rank 0 used the buffer from two streams at once"


@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize("tokens", [3, 300])
def test_two_streams_at_once_give_nan_and_an_error(tokens, replayed):
    """Rank 1 stays away, so the first of rank 0's calls is still waiting when the other starts."""
    layer = random_layer(4, 80, 48)
    inputs = layer.inputs(tokens, 2)
    ranks, given = StreamRanks(2, put(layer.experts), 2, tokens), put(inputs)
    own, peer = (partial(ranks.moe, rank, *given) for rank in range(2))
    ranks.each(lambda rank: ranks.moe(rank, *given))
    streams = ranks.streams[0], torch.cuda.Stream()
    calls = [partial(on_stream, s, as_graph(own) if replayed else own) for s in streams]
    torch.cuda.synchronize()
    for run in calls * 2:  # in turns they may share it
        y, _ = run(), on_stream(ranks.streams[1], peer)
        torch.cuda.synchronize()
        assert_close(Torch("cuda").get(y), layer.expected(*inputs))
    ranks.buffer.check()

    results = [run() for run in calls]
    torch.cuda.synchronize()
    results.append(peer())
    assert all(y.isnan().all() for y in results)
    with pytest.raises(RuntimeError, match=OVERLAP):
        ranks.buffer.check()


@pytest.mark.parametrize("tokens", [2, 300])
def test_streams_that_race_give_no_wrong_number(tokens):
    """The second starts later each time. Whether they overlap is up to the GPU."""
    layer = random_layer(8, 528, 272)
    experts, inputs = put((layer.experts, layer.inputs(2 * tokens, 2)))
    halves = list(zip(*(t.chunk(2) for t in inputs), strict=True))
    wanted = [tm.moe(x, experts, *routing, batch_invariant=True) for x, *routing in halves]
    streams = torch.cuda.Stream(), torch.cuda.Stream(priority=-1)
    for delay in range(0, 120_000, 4000):  # in cycles
        ranks, results = StreamRanks(1, experts, 2, tokens), []
        torch.cuda._sleep(4 * 10**6)  # until both are queued
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for stream, own, cycles in zip(streams, halves, (0, delay), strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles)
                results.append(ranks.moe(0, *own, batch_invariant=True))
        torch.cuda.synchronize()
        for y, want in zip(results, wanted, strict=True):
            assert ((y == want) | y.isnan()).all()
        failed = any(y.isnan().any() for y in results)
        with pytest.raises(RuntimeError, match=OVERLAP) if failed else nullcontext():
            ranks.buffer.check()
