"""How `python -m bench` runs its contenders, and what it reports."""

import dataclasses
import json
import os
import statistics
from contextlib import closing

import pytest

from bench import __main__ as command
from bench.harness import jobs, report, runner
from bench.harness.results import Results, Row
from bench.harness.worker import Worker, WorkerError
from bench.suites.cases import (
    CASES,
    LINEAR_CASES,
    LINEAR_TOKENS,
    OTHER_CASES,
    Settings,
)
from tests.support.bench_cases import ON_CPU, SMALL


def test_worker_outlives_an_exception_a_crash_and_a_hang():
    with closing(Worker(timeout=60, module="os")) as worker:
        first = worker.call("getpid")
        assert worker.call("getpid") == first != os.getpid()
        with pytest.raises(WorkerError, match="TypeError"):
            worker.call("getpid", 1)
        with pytest.raises(WorkerError, match="exit code 3"):
            worker.call("_exit", 3)
        assert worker.call("getpid") != first
    with pytest.raises(WorkerError, match="stopped after 1 s"):
        Worker(timeout=1, module="time").call("sleep", 60)


def test_run_goes_on_after_a_failure(tmp_path, capsys):
    cases = {"bad": dataclasses.replace(SMALL, hidden=250), "good": SMALL}
    results = runner.run(["twinmoe-jax"], cases, ON_CPU, tmp_path / "out.json")
    assert [failure.split(":")[0] for failure in results.failures] == ["twinmoe-jax on bad"]
    assert "FAILED" in capsys.readouterr().out
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["tokens"] == [1, 9]
    assert list(saved["microseconds"]["good"]) == ["floor", "twinmoe-jax"]
    assert list(saved["failure"]["bad"]) == ["twinmoe-jax"]
    assert (saved["unfinished"], saved["versions"]["torch"][:2]) == (None, "2.")
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_rounds_take_turns_and_give_medians(monkeypatch):
    steady = [Row([3, 10], errors=[0.002, 0.003]), Row([1, 90]), Row([2, 20])]
    answers = {"twinmoe": steady, "twinmoe-queued": [Row([5, 6]), Row([5], failure="fault")]}
    asked = []

    def measure(worker, name, case, settings):
        assert settings.host_time == settings.check
        asked.append((name, settings.check))
        return answers[name].pop(0)

    monkeypatch.setattr(runner, "measure", measure)
    settings = dataclasses.replace(ON_CPU, rounds=3, host_time=True)
    rows = dict(runner.take_turns(None, list(answers), SMALL, settings))
    assert rows["twinmoe"] == Row([2, 20], errors=[0.002, 0.003], spread=[1, 4])
    assert rows["twinmoe-queued"].failure == "fault"
    turns = [(name, check) for check in (True, False) for name in answers]
    assert asked == [*turns, ("twinmoe", False)]


def test_later_turns_keep_their_layer_and_options_change_the_settings(monkeypatch):
    built, build = [], jobs._build

    def note(name, case, settings):
        built.append((name, case.experts, settings.dtype))
        return dataclasses.replace(build(name, case, settings), clock=len)

    monkeypatch.setattr(jobs, "_build", note)
    monkeypatch.setattr(jobs, "_kept", {})
    monkeypatch.setattr(jobs.gc, "collect", lambda: 0)
    monkeypatch.setattr(runner, "measure", lambda _, *arguments: jobs.measure(*arguments))
    names, settings = ["twinmoe", "twinmoe-float16"], dataclasses.replace(ON_CPU, rounds=2)
    for experts in 7, 5:
        case = dataclasses.replace(SMALL, experts=experts)
        rows = dict(runner.take_turns(None, names, case, settings))
        assert max(rows["twinmoe-float16"].errors) < min(rows["twinmoe"].errors) / 4
    turns = ("twinmoe", "bfloat16"), ("twinmoe-float16", "float16")
    assert built == [(name, experts, dtype) for experts in (7, 5) for name, dtype in turns]
    assert len(jobs._kept) == 2


@pytest.fixture
def results():
    missing = Row(skipped="not installed: needs triton")
    rows = {
        "a": {
            "twinmoe": Row([10, 40], errors=[0.002, 0.003], host_microseconds=12.34),
            "marlin": Row([20, 20]),
            "humming": Row([5, 80]),
            "triton": missing,
        },
        "b": {
            "twinmoe": Row([10, 10]),
            "marlin": Row([80, 10]),
            "humming": Row([1], failure="RuntimeError: no"),
            "triton": missing,
        },
    }
    return Results("GPU", Settings(tokens=(1, 8)), rows)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_tables_say_why_a_row_is_short(results):
    assert words(report.case_table("a", (1, 8), results.rows["a"]))[:2] == [
        "a 1 8",
        "twinmoe 10.0 40.0 error 0.30% host 12.3 us",
    ]
    assert words(report.case_table("b", (1, 8), results.rows["b"]))[3:] == [
        "humming 1.0 FAILED: RuntimeError: no",
        "triton not installed: needs triton",
    ]


def test_summary_compares_common_cells(results):
    best = {("a", 1): 2, ("a", 8): 2, ("b", 1): 0.125, ("b", 8): 1}
    assert report.ratios(results, report.BEST_PEER) == best
    lines = words(report.summary(results))
    assert "marlin 0.250 1.414 0.595 4" in lines
    assert "humming 2.000 0.500 1.000 2" in lines
    assert "triton no cell in common" in lines
    assert f"best peer 0.500 1.414 {statistics.geometric_mean(best.values()):.3f} 4" in lines
    assert "marlin 2.000 a T=8, 1.000 b T=8, 0.500 a T=1" in lines


def test_summary_gives_the_cost_of_a_variant(results):
    results.rows["a"]["twinmoe-act-order"] = Row([11, 40])
    lines = words(report.summary(results))
    assert "act-order / twinmoe 1.100 1.000 1.049 2" in lines
    assert "act-order / twinmoe 1.100 a T=1, 1.000 a T=8" in lines


@pytest.mark.parametrize(
    "line",
    [
        "--cases llama",
        "--cases 4096x4096-int4",
        "--cases mixtral-awq --dense",
        "--only cutlass",
        "--only humming --dense",
        "--tokens 0",
        "--tokens 1.5",
        "--rounds 0",
        "--dtype float32",
        "--peers no/such/folder",
        "--json no/such/folder/out.json",
        "--json .",
        "--host-time --only marlin",
        "--kernels gemm",
        "--tokens 1 --kernels",
        "--batch-invariant --kernels masked",
        "--activations fp8 --kernels",
        "--activations fp8 --dense",
    ],
)
def test_bad_arguments_are_refused_by_name(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(line.split())
    assert f"argument {line.split()[0]}:" in capsys.readouterr().err


def test_arguments_reach_the_run(monkeypatch, results):
    calls = []
    monkeypatch.setattr(runner, "run", lambda *arguments: calls.append(arguments) or results)
    line = "--only marlin twinmoe --cases mixtral-awq --tokens 8 1 8 --dtype float16 --check"
    assert command.main([*line.split(), "--batch-invariant", "--host-time"]) == 1  # one row failed
    settings = Settings((8, 1), "float16", batch_invariant=True, check=True, host_time=True)
    assert calls == [(["twinmoe", "marlin"], {"mixtral-awq": CASES["mixtral-awq"]}, settings, None)]
    command.main(["--dense"])
    assert calls[1] == (["twinmoe", "marlin"], LINEAR_CASES, Settings(LINEAR_TOKENS), None)
    command.main([])
    command.main(["--cases", "others", "mixtral-awq"])
    assert [list(call[1]) for call in calls[2:]] == [[*CASES], [*OTHER_CASES, "mixtral-awq"]]


def test_command_says_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert command.main([]) == 1
    assert "no CUDA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_command_times_twinmoe(tmp_path):
    line = "--only twinmoe --cases qwen3-30b-int4 --tokens 1 512 --check --host-time --json"
    assert command.main([*line.split(), str(tmp_path / "out.json")]) == 0
    times = json.loads((tmp_path / "out.json").read_text())["microseconds"]["qwen3-30b-int4"]
    assert times["floor"] == pytest.approx([6.3, 101.8], abs=0.051)
    assert 0 < times["twinmoe"][0] < times["twinmoe"][1]
