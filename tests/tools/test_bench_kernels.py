import json
import pickle
import sys
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

import twinmoe.torch as tm
from bench import __main__ as command
from bench import links
from bench.contenders import registry, vllm_ops
from bench.harness import jobs, kernel_runner, report, runner, timing
from bench.harness.results import Results, Row
from bench.suites import cases, workload
from bench.suites.cases import CASES, Case, Settings
from bench.suites.kernels import batched, exchange, masked
from bench.suites.kernels.cases import (
    PARTS,
    BatchedCase,
    BlockCase,
    ExchangeCase,
    FusedCase,
    MaskedCase,
)
from bench.suites.traffic import MODES, Exchange

SMALL = Case(16, 3, 256, 128, "int4", 32)
ON_CPU = Settings(tokens=(9,), device="cpu", check=True)


class InProcess:
    """A worker that sees the tests' patches."""

    def __init__(self, timeout):
        self.close = lambda: None

    def call(self, job, *arguments):
        return pickle.loads(
            pickle.dumps(getattr(jobs, job)(*pickle.loads(pickle.dumps(arguments))))
        )


@pytest.fixture
def small_runs(monkeypatch):
    monkeypatch.setattr(cases, "MOST_COPIES", 2)
    monkeypatch.setattr(jobs, "EVICTOR_BYTES", 64)
    monkeypatch.setattr(jobs.gc, "collect", lambda: 0)
    monkeypatch.setattr(kernel_runner, "Worker", InProcess)


@pytest.fixture
def settings(monkeypatch, small_runs, device):
    """On the CPU a capture just runs the calls, and every replay takes a millisecond."""
    if device == "cpu":
        event = MagicMock(**{"elapsed_time.return_value": 1.0})
        monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", MagicMock)
        monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    return replace(ON_CPU, device=device)


def shrunk(case):
    if isinstance(case, MaskedCase):
        return replace(case, sizes=(1, 8), experts=2, max_tokens=8, width=256)
    if isinstance(case, BatchedCase):
        layer = replace(SMALL, experts=4, top_k=min(case.layer.top_k, 2))
        return replace(case, sizes=(9, 40), layer=layer, tokens=9)
    if isinstance(case, BlockCase):
        return replace(case, sizes=(9, 10), layer=SMALL, shared=min(case.shared, 128))
    if isinstance(case, ExchangeCase):
        return replace(case, sizes=(2, 33), exchange=replace(case.exchange, layer=SMALL))
    if isinstance(case, FusedCase):
        return replace(case, sizes=(1, 40), layer=SMALL)
    return replace(case, sizes=(1, 5), width=256)


@pytest.mark.parametrize("part", PARTS)
def test_command_times_every_case(monkeypatch, settings, part, tmp_path, capsys):
    if part == "fused" and settings.device == "cpu":
        pytest.skip("its ranks are CUDA streams")
    distinct = {replace(case, label=""): case for case in map(shrunk, PARTS[part])}
    monkeypatch.setitem(PARTS, part, list(distinct.values()))
    run = kernel_runner.run
    monkeypatch.setattr(kernel_runner, "run", lambda cases, _, path: run(cases, settings, path))
    monkeypatch.setattr(kernel_runner, "find_vllm", lambda _: None)
    assert command.main(["--kernels", part, "--json", str(tmp_path / "out.json")]) == 0
    saved = json.loads((tmp_path / "out.json").read_text())
    assert len(saved["columns"]) == len(PARTS[part])
    for case in PARTS[part]:
        assert saved["columns"][case.label] == list(case.sizes)
        times = saved["microseconds"][case.label]
        assert set(times) == {"floor", "target", *case.contenders} - {"vllm"}
        assert all(len(row) == 2 and min(row) > 0 for row in times.values())
    printed = capsys.readouterr().out
    assert "bounds met" in printed
    assert ("needs vllm" in printed) == (part == "masked")
    assert (" MB" in printed) == (part == "exchange")


def test_floors_match_the_recorded_ones():
    fused = [case for case in PARTS["masked"] if case.op == "masked_act_quant"]
    floors = [case.floor_us(rows) for case in fused for rows in case.sizes]
    assert floors == pytest.approx([3.4, 27.2, 108.9, 1.3, 47.6], abs=0.06)
    assert PARTS["batched"][0].floor_us(256) == pytest.approx(88.2, rel=0.01)
    assert PARTS["nvfp4"][0].floor_us(1) == pytest.approx((14336 + 3584 + 448) / 3.1e6)


def test_vllm_gets_the_buffers_that_it_writes(monkeypatch, small_runs):
    def kernel(x, counts, q, scales, power_of_two):
        want = tm.masked_act_quant(x, counts, column_major_scales=True)
        for ours, theirs in zip(want, (q, scales), strict=True):
            assert (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
            assert ours.dtype == theirs.dtype
        assert (counts.dtype, power_of_two) == (torch.int32, False)

    monkeypatch.setattr(vllm_ops, "load", lambda _: None)
    library = SimpleNamespace(persistent_masked_m_silu_mul_quant=kernel)
    monkeypatch.setattr(torch.ops, "_C", library, raising=False)
    calls = masked.build("vllm", shrunk(PARTS["masked"][-1]), 3, ON_CPU).each
    calls[0]()
    assert len({call.args[0].data_ptr() for call in calls}) == 2


def test_batched_rows_are_those_of_moe():
    case = BatchedCase("", (12,), replace(SMALL, experts=4), 9)
    want = batched.build("moe", case, 12, ON_CPU).each[0]().float().sum(0)
    for name, hint in ("twinmoe", None), ("twinmoe-expected-count", 9 * 3 / 4):
        call = batched.build(name, case, 12, ON_CPU).each[0]
        assert call.keywords["expected_count"] == hint
        valid = call()[torch.arange(12) < call.args[2][:, None]]
        assert workload.relative_distance(valid.float().sum(0), want) < 0.01
    with pytest.raises(ValueError, match="max_tokens is 2"):
        batched.build("twinmoe", case, 2, ON_CPU)


@pytest.mark.parametrize("case", PARTS["batched"], ids=lambda case: case.label)
def test_batched_cases_have_room_for_their_rows(case):
    for batch in workload.make_batches(replace(case.layer, hidden=16), case.tokens, ON_CPU):
        assert batch.ids.flatten().bincount().max() < 0.8 * min(case.sizes)


@pytest.mark.parametrize("mode", MODES)
def test_lone_rank_receives_its_tokens_and_counts_its_bytes(small_runs, mode):
    plan, tokens = Exchange(SMALL, 4, mode), 200
    calls = exchange.build("twinmoe", ExchangeCase("", (tokens,), plan), tokens, ON_CPU)
    dispatched, _ = calls.each[1]()
    x, ids, _ = workload.make_batches(SMALL, 4 * tokens, ON_CPU)[0]
    if mode == "low_latency":
        for expert, count in enumerate(dispatched.counts):
            assert torch.equal(dispatched.x[expert, :count], x[(ids == expert).any(1)])
    else:
        assert torch.equal(dispatched.x[(dispatched.ids >= 0).any(1)], x[(ids < 4).any(1)])
    slack = 0.05 if mode == "high_throughput" else 0
    assert calls.wire_bytes == pytest.approx(plan.wire_bytes(tokens), rel=slack)


@pytest.mark.parametrize(
    ("mode", "rows", "messages"),
    [("low_latency", 14, 3), ("high_throughput", 6, 4), ("all_gather", 6, 3)],
)
def test_memory_floor_of_tokens_that_need_every_rank(mode, rows, messages):
    plan = Exchange(replace(SMALL, experts=4, top_k=4), 2, mode, "fp8")
    assert plan.memory_bytes(10) == 10 * (rows * 512 + messages * 304)


def test_link_model_is_labelled_and_adds_up():
    assert "not a measurement" in links.assumptions()
    megabytes = 32 * 7 * (14400 + 14336) / 1e6
    cell = f"{megabytes:.1f} / {20 + megabytes / 0.36:.0f} / {50 + megabytes / 0.045:.0f}"
    assert f"| 32 | 16-bit | low_latency | {cell} |" in links.table()


def test_summary_names_what_is_over_a_bound():
    rows = {"target": Row([5, 9]), "twinmoe": Row([6, 8]), "vllm": Row([7, 7]), "moe": Row([99])}
    results = Results("GPU", Settings(), {"op": rows}, {"op": (1, 8)})
    assert kernel_runner.summary(results).splitlines() == [
        "2 of 4 bounds met",
        "MISSED: op at 1: twinmoe 6.0, target 5.0",
        "MISSED: op at 8: twinmoe 8.0, vllm 7.0",
    ]


def test_a_failure_costs_one_row(settings):
    case = replace(shrunk(PARTS["batched"][0]), sizes=(9, 1))
    rows = kernel_runner.run([case], settings, None).rows[case.label]
    assert "max_tokens is 1" in rows["twinmoe"].failure
    assert [len(rows[name].microseconds) for name in ("moe", "target", "twinmoe")] == [2, 2, 1]


@pytest.mark.parametrize(
    ("name", "activations"),
    [
        ("twinmoe", "fp8"),
        ("twinmoe", "nvfp4"),
        ("twinmoe-act-order", "fp8"),
        ("twinmoe-jax", "fp8"),
    ],
)
def test_layer_quantizes_its_activations(monkeypatch, settings, name, activations):
    monkeypatch.setattr(timing, "SAMPLES", 1)
    row = jobs.measure(name, SMALL, replace(settings, activations=activations))
    assert row.failure is None
    assert row.errors[0] > 0.02


@pytest.mark.parametrize("name", [name for name in registry.CONTENDERS if "humming" in name])
def test_humming_gets_scales_with_fp8_inputs_alone(monkeypatch, name):
    gemms = []

    class Gemm(MagicMock):
        def __call__(self, a, outputs, input_scale, **_):
            gemms.append((a.dtype, input_scale is not None, outputs.dtype))
            return outputs

    def make_layer(rows, columns, schema, inputs, num_experts, torch_dtype):
        layer = Gemm(shape_n=rows, torch_dtype=torch_dtype, humming_config=inputs)
        layer.named_parameters, layer.transform = list, list
        return layer

    def process(inputs, a, outputs=None, **_):
        dtype = torch.float8_e4m3fn if inputs else a.dtype
        assert outputs is None or outputs.dtype == dtype
        return a.to(dtype), None, torch.ones(1) if inputs else None

    stand_in = MagicMock(HummingLayer=make_layer, may_process_input=process)
    stand_in.get_heuristics_config.return_value = [(0, 99, {"block_shape": [8]})]
    stand_in.moe_permute_sort_workspace_size.return_value = 1
    for module in ("", ".config", ".forward", ".layer", ".tune"):
        monkeypatch.setitem(sys.modules, f"humming{module}", stand_in)
    monkeypatch.setitem(sys.modules, "bench.contenders.triton_int4", stand_in)
    monkeypatch.setattr(torch.ops, "_moe_C", stand_in, raising=False)
    monkeypatch.setattr(vllm_ops, "load", lambda _: None)
    monkeypatch.delitem(sys.modules, "bench.contenders.humming", raising=False)
    try:
        jobs._build(name, SMALL, ON_CPU).run(workload.make_batches(SMALL, 9, ON_CPU)[0])
    finally:
        sys.modules.pop("bench.contenders.humming", None)
    fp8 = "a8" in name
    assert gemms == [(torch.float8_e4m3fn if fp8 else torch.bfloat16, fp8, torch.bfloat16)] * 2


def test_activations_choose_the_peers_and_the_target(monkeypatch, capsys):
    def run(names, cases, settings, json_path):
        calls.append((names, settings.activations))
        times = dict.fromkeys(report.FP8_PEERS, (1, 24)) | {"deepgemm": [1, 12]}
        rows = {name: Row(times.get(name, [10, 10])) for name in names}
        return Results("GPU", settings, {"a": rows})

    calls = []
    monkeypatch.setattr(runner, "run", run)
    for flags in ([], ["--activations", "nvfp4"], ["--activations", "fp8_token"]):
        command.main(["--tokens", "1", "512", *flags])
    assert not any("a8" in name for name in calls[0][0])
    assert calls[1:] == [(["twinmoe"], "nvfp4"), (["twinmoe", *report.FP8_PEERS], "fp8_token")]
    assert capsys.readouterr().out.count("1.200, target 1.10: met") == 1
    assert CASES["glm-5-nvfp4"].format not in registry.CONTENDERS["humming-a8"].formats


def test_all_parts_run_by_default():
    assert command.parse(["--kernels"]).kernels == list(PARTS)
