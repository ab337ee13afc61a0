"""The fused mode's kernels and handshake. Other files run it from the frameworks."""

import ctypes
import time
from dataclasses import replace

import numpy as np
import pytest

from tests.support import oracle
from tests.support.fused_ranks import FusedRanks, each_kind
from tests.support.harness import HOST, assert_close, assert_same_bits
from tests.support.layers import (
    INT4,
    INT4_ASYM,
    LOADS,
    NVFP4,
    Scheme,
    calibrate,
    full_block,
    random_layer,
)
from tests.support.parallel_cases import WRONG_EXPERTS, each_mode, loaded, padded_case
from tests.support.threaded_ranks import Group, own_rows, run_on_ranks, shard
from twinmoe import _expert_parallel
from twinmoe._expert_parallel import regions

INT4_LONG = Scheme("int4", 128, "float16")


def split(tokens, world):
    return [len(part) for part in np.array_split(np.arange(tokens), world)]


@each_kind
@pytest.mark.parametrize("world", [1, 2, 4])
def test_one_buffer_serves_changing_steps_and_layers(kind, world):
    layers = random_layer(8, 80, 48), random_layer(8, 80, 144, NVFP4, seed=1)
    ranks = FusedRanks(kind, world, layers[0].experts, 3, 9)
    for step, counts in enumerate([(3, 9, 0, 1), (0, 0, 0, 0), (0, 5, 0, 0), (9, 1, 9, 9)]):
        layer, counts = layers[step % 2], counts[:world]
        inputs = layer.inputs(sum(counts), 3)
        assert_close(ranks.run(inputs, counts, experts=layer.experts), layer.expected(*inputs))


@each_kind
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(
    ("scheme", "dtype"), [(INT4, "bfloat16"), (INT4_LONG, "float16"), (NVFP4, "float16")], ids=str
)
def test_every_tile(kind, dtype, load, scheme):
    """The wider ones fold the scales of the first scheme."""
    layer = random_layer(10, 144, 48, scheme)
    inputs = layer.loaded_inputs(LOADS[load], dtype)
    counts = split(len(inputs[0]), 2)
    ranks = FusedRanks(kind, 2, layer.experts, 1, counts[0])
    assert_close(ranks.run(inputs, counts), layer.expected(*inputs))


@each_kind
@pytest.mark.parametrize(
    ("activations", "load"),
    [
        (None, "decode16"),
        ("fp8", "decode8"),
        ("fp8", "prefill112"),
        ("nvfp4", "decode8"),
        ("nvfp4", "prefill176"),
        ("nvfp4_dynamic", "decode8"),
    ],
)
def test_invariant_bits_are_those_of_one_device(kind, load, activations):
    layer = random_layer(10, 144, 144, NVFP4)
    experts, inputs = calibrate(layer), layer.loaded_inputs(LOADS[load])
    options = {"activations": activations, "batch_invariant": True}
    counts = split(len(inputs[0]), 2)
    ranks = FusedRanks(kind, 2, experts, 1, counts[0])
    assert_same_bits(
        ranks.run(inputs, counts, **options),
        ranks.backend.moe(inputs[0], experts, *inputs[1:], **options),
    )


@each_kind
@pytest.mark.parametrize("activations", ["fp8", "nvfp4"])
def test_quantized_activations_meet_folded_scales(kind, activations):
    """Both take the same tile here, so their bits agree without `batch_invariant`."""
    layer = random_layer(2, 144, 144)
    x, ids, weights = layer.inputs(120, 2)
    ranks = FusedRanks(kind, 2, layer.experts, 2, 60)
    want = ranks.backend.moe(x, layer.experts, ids, weights, activations=activations)
    assert_same_bits(ranks.run((x, ids, weights), (60, 60), activations=activations), want)


@each_kind
@each_mode
def test_invariant_bits_are_those_of_the_collective_modes(kind, mode):
    layer, counts = random_layer(8, 144, 48), (2, 1, 1, 4, 0, 2, 1, 1)
    inputs = layer.inputs(sum(counts), 3)
    ranks = FusedRanks(kind, 8, layer.experts, 3, 4)
    want = run_on_ranks(ranks.backend, layer.experts, inputs, counts, mode, batch_invariant=True)
    assert_same_bits(ranks.run(inputs, counts, batch_invariant=True), want)


@each_kind
@pytest.mark.parametrize("tokens", [4, 70])
@pytest.mark.parametrize(
    "options",
    [
        {"bias": "float32", "hidden_act": "swiglu_oai", "clamp": 2.0},
        {"hidden_act": "relu2", "weight_inputs": True},
        {"hidden_act": "gelu", "act_order": "down"},
    ],
    ids=lambda options: options["hidden_act"],
)
def test_options(kind, tokens, options):
    layer = random_layer(4, 80, 144, **options)
    inputs = layer.inputs(2 * tokens, 2)
    y = FusedRanks(kind, 2, layer.experts, 2, tokens).run(inputs, (tokens, tokens))
    assert_close(y, layer.expected(*inputs))


@each_kind
def test_wide_rows_and_many_slots(kind):
    """The first take a warp several turns, and the second are counted in a launch of their own."""
    for experts, hidden, tokens, top_k in (2, 7184, 2, 1), (2, 3600, 14, 1), (16, 16, 1030, 8):
        layer = random_layer(experts, hidden, 16)
        inputs = layer.inputs(2 * tokens, top_k)
        inputs[1][28:-28] = -1  # which spares the emulator
        y = FusedRanks(kind, 2, layer.experts, top_k, tokens).run(inputs, (tokens, tokens))
        assert_close(y, layer.expected(*inputs))


@each_kind
@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("sizes", [(32, 128), (None, 32)], ids=str)
def test_up_and_down_in_different_groups(kind, tokens, sizes):
    """Their steps differ in size, and share one ring."""
    up, down = (random_layer(2, 272, 144, Scheme("int4", size)) for size in sizes)
    experts, inputs = replace(up.experts, _down=down.experts._down), up.inputs(2 * tokens, 1)
    y = FusedRanks(kind, 2, experts, 1, tokens).run(inputs, (tokens, tokens))
    assert_close(y, oracle.moe(inputs[0], *up.values[:2], down.values[2], *inputs[1:], up.biases))


@pytest.mark.parametrize("kind", ["guarded-cpu", "emulated-hopper"])
def test_the_most_ranks(kind):
    """As streams they would need every queue that a GPU has."""
    layer = random_layer(32, 16, 16)
    inputs = layer.inputs(32, 2)
    y = FusedRanks(kind, 32, layer.experts, 2, 1).run(inputs, (1,) * 32)
    assert_close(y, layer.expected(*inputs))


@each_kind
def test_no_token_is_dropped(kind):
    """Every slot of every rank names one expert, which is the most that the scratch must hold."""
    layer = random_layer(8, 32, 32)
    x, ids, weights = layer.inputs(20, 4)
    inputs = x, np.full(ids.shape, 3, np.int64), weights.astype("bfloat16")
    y = FusedRanks(kind, 4, layer.experts, 4, 5).run(inputs, (5,) * 4)
    assert_close(y, layer.expected(*inputs))


@each_kind
def test_padding_reaches_nothing(kind):
    experts, inputs, padding, want = padded_case()
    ranks = FusedRanks(kind, 2, experts, 2, 300)
    for max_tokens in 5, None:
        assert_close(ranks.run(inputs, (4, 5), padding, max_tokens=max_tokens), want)


@each_kind
def test_a_whole_block(kind):
    layer = random_layer(4, 80, 48)
    block, x = replace(full_block(4, 80, 48), experts=layer.experts), layer.inputs(7, 1)[0]
    padding = np.arange(7) == 4
    x[padding] = np.nan
    ranks = FusedRanks(kind, 2, layer.experts, 2, 4)
    want = ranks.backend.moe_block(x, block, batch_invariant=True)
    want[padding] = 0

    def body(rank):
        own = replace(block, experts=shard(block.experts, rank, 2))
        tokens, flags = own_rows([x, padding], (3, 4), rank)
        options = ranks.options(batch_invariant=True)
        return _expert_parallel.moe_block(*ranks.seat(rank), tokens, own, flags, options)

    assert_same_bits(np.concatenate(ranks.each(body)), want)


SMALL, SECOND = random_layer(4, 32, 32), random_layer(4, 32, 32, seed=1)


def outcome(ranks, rank, *inputs, **options):
    """The error of a call that must fail. On a GPU it gives NaN first."""
    with pytest.raises(RuntimeError) as raised:  # noqa: PT012
        assert np.isnan(ranks.moe(rank, *inputs, **options)).all()
        ranks.check(rank)
    return str(raised.value)


@each_kind
def test_a_late_rank_is_waited_for(kind):
    ranks, inputs = FusedRanks(kind, 2, SMALL.experts, 2, 3), SMALL.inputs(3, 2)

    def body(rank):
        time.sleep(2 * rank)
        return ranks.moe(rank, *inputs)

    for y in ranks.each(body):
        assert_close(y, SMALL.expected(*inputs))


@each_kind
def test_a_missing_rank_is_named_by_all(kind):
    ranks, inputs = FusedRanks(kind, 4, SMALL.experts, 2, 3, timeout=3), SMALL.inputs(3, 2)
    errors = ranks.each(lambda rank: rank != 2 and outcome(ranks, rank, *inputs))
    # It hears so itself, if it comes after all.
    errors[2] = outcome(ranks, 2, *inputs)
    assert all("rank 2 did not arrive within the timeout of 3000 ms" in error for error in errors)
    with pytest.raises(RuntimeError, match="rank 2 did not arrive"):
        ranks.moe(0, *inputs)


def test_a_rank_that_stops_halfway_is_named():
    ranks, inputs = (
        FusedRanks("emulated-hopper", 2, SMALL.experts, 2, 3, timeout=5),
        SMALL.inputs(3, 2),
    )
    ranks.each(lambda rank: ranks.moe(rank, *inputs))
    # Rank 1 announces the next step, and no more. Its last offers are still in place.
    staged = ranks.regions[0][136:].view(np.uint64)
    assert staged[1] >> 56 == 1
    staged[1] += 1 << 56
    assert "rank 1 arrived but did not answer" in outcome(ranks, 0, *inputs)


@each_kind
@pytest.mark.parametrize(
    "theirs", [{"activations": "fp8"}, {"max_tokens": 3}, {"batch_invariant": True}], ids=str
)
def test_ranks_that_disagree_fail_alike_and_recover(kind, theirs):
    ranks, inputs = FusedRanks(kind, 2, SMALL.experts, 2, 4), SMALL.inputs(3, 2)
    # A kernel that has to be loaded would wait for the one that is waiting for it.
    for options in {}, theirs:
        ranks.each(lambda rank, options=options: ranks.moe(rank, *inputs, **options))
    errors = ranks.each(lambda rank: outcome(ranks, rank, *inputs, **theirs if rank else {}))
    assert all(f"rank 0 and rank 1 disagree on {next(iter(theirs))}" in e for e in errors)
    assert_recovers(ranks)


def assert_recovers(ranks):
    inputs = SMALL.inputs(3, 2)
    for layer in SMALL, SECOND:
        for y in ranks.each(lambda r, own=layer.experts: ranks.moe(r, *inputs, experts=own)):
            assert_close(y, layer.expected(*inputs))
    ranks.each(ranks.check)


def mistake(ranks, rank, which):
    x, ids, weights = SMALL.inputs(4 if which == "overflow" else 3, 2)
    error, message = {
        "overflow": (ValueError, r"^x has more tokens than buffer's max_tokens, which is 3"),
        "dtype": (TypeError, r"^x must have dtype"),
    }[which]
    with pytest.raises(error, match=message):
        ranks.moe(rank, x.astype("float32") if which == "dtype" else x, ids, weights)


@each_kind
@pytest.mark.parametrize("which", ["overflow", "dtype"])
def test_a_mistake_on_one_rank_fails_the_call_on_all(kind, which):
    ranks, inputs = FusedRanks(kind, 4, SMALL.experts, 2, 3), SMALL.inputs(3, 2)
    ranks.each(lambda rank: mistake(ranks, rank, which))  # on all ranks it does no harm
    ranks.each(ranks.check)
    assert_recovers(ranks)
    errors = ranks.each(
        lambda r: mistake(ranks, r, which) if r == 2 else outcome(ranks, r, *inputs)
    )
    assert all("rank 2 left the call" in errors[rank] for rank in (0, 1, 3))
    assert_recovers(ranks)


def test_a_host_that_hears_late_serves_no_wrong_layer():
    """As on a GPU, rank 0 gets NaN, and raises in its next call. Rank 1 has restarted by then."""
    ranks, inputs = FusedRanks("emulated-hopper", 2, SMALL.experts, 2, 3), SMALL.inputs(3, 2)

    def body(rank):
        if rank == 0:
            assert np.isnan(ranks.moe(0, *inputs)).all()
        else:
            mistake(ranks, 1, "overflow")
        with pytest.raises(RuntimeError, match=f"rank {1 - rank} left the call"):
            ranks.moe(rank, *inputs, experts=(SECOND, SMALL)[rank].experts)

    ranks.each(body)
    assert_recovers(ranks)


@each_kind
@pytest.mark.parametrize("case", WRONG_EXPERTS)
def test_wrong_experts_are_named(kind, case):
    ranks, inputs = FusedRanks(kind, 2, SMALL.experts, 2, 3), SMALL.inputs(3, 2)
    assert_recovers(ranks)
    change, message = WRONG_EXPERTS[case]
    wholes = loaded(SMALL.experts), change(loaded(SMALL.experts))
    errors = ranks.each(lambda rank: outcome(ranks, rank, *inputs, experts=wholes[rank]))
    assert all(message in error for error in errors)


def test_two_threads_cannot_share_a_rank():
    ranks, inputs = FusedRanks("guarded-cpu", 2, SMALL.experts, 2, 3, timeout=2), SMALL.inputs(3, 2)
    errors = ranks.each(lambda _: outcome(ranks, 0, *inputs))
    assert sum("buffer is in use" in error for error in errors) == 1


@pytest.mark.parametrize("kind", ["guarded-cpu", "emulated-hopper"])
@pytest.mark.parametrize("holder", [1 << 63 | 256, 1], ids=["staging", "summing"])
def test_a_call_that_finds_its_buffer_in_use_fails_on_all_ranks(kind, holder, monkeypatch):
    """Only a GPU has streams (test_fused_streams.py), so here the other call is just its lock."""
    addresses, reach = [], regions.reach
    monkeypatch.setattr(regions, "reach", lambda *a: addresses.append(reach(*a)) or addresses[-1])
    ranks, inputs = FusedRanks(kind, 2, SMALL.experts, 2, 3), SMALL.inputs(3, 2)
    lock = ctypes.c_uint64.from_address(
        (addresses[1] if addresses else ranks.regions[1].ctypes.data) + 16
    )
    assert_recovers(ranks)
    assert lock.value == 0
    lock.value = holder
    errors = ranks.each(lambda rank: outcome(ranks, rank, *inputs))
    assert all("rank 1 used the buffer from two streams at once" in error for error in errors)


def test_bad_arguments():
    ranks, (x, ids, weights) = FusedRanks("guarded-cpu", 1, SMALL.experts, 2, 3), SMALL.inputs(3, 2)
    for arguments, message in [
        (
            {"experts": random_layer(4, 32, 32, INT4_ASYM).experts},
            "nvfp4 or int4 .* not 'int4_asym'",
        ),
        ({"experts": random_layer(4, 32, 32, act_order="up").experts}, "not act-order"),
        (
            {"experts": random_layer(8, 32, 32).experts},
            "made for num_experts 4, but the call has 8",
        ),
        ({"ids": ids[:, :1], "weights": weights[:, :1]}, "made for top_k 2, but the call has 1"),
        ({"max_tokens": 4}, "^max_tokens is 4, but buffer holds 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            ranks.moe(0, **{"x": x, "ids": ids, "weights": weights} | arguments)

    tokens, group = (x, SMALL.experts, ids, weights, None), ranks.seat(0)[1]
    with pytest.raises(TypeError, match=r"^mode='fused' needs a buffer from fused_buffer"):
        _expert_parallel.moe(HOST.call, group, *tokens, ranks.options()._replace(buffer=None))
    with pytest.raises(ValueError, match=r"^mode='fused' is one kernel"):
        _expert_parallel.dispatch(HOST.call, Group(0, [None], None), *tokens, ranks.options())
