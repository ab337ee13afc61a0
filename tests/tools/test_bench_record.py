"""The command that takes the manual's runs."""

import pytest

from bench import record
from bench.contenders import registry
from bench.harness import runner
from bench.suites.runs import RUNS


@pytest.fixture
def steps(monkeypatch):
    """What gets compiled and run, as if every peer were installed."""
    steps = []
    monkeypatch.setattr(registry, "find_spec", lambda _: True)
    monkeypatch.setattr(registry, "find_vllm", lambda _: True)
    monkeypatch.setattr(runner, "compile_ahead", lambda jobs: steps.append(list(jobs)))
    monkeypatch.setattr(record, "execute", lambda *run: steps.append(run) or run[0].dense)
    return steps


def test_peers_compile_together_and_then_every_run_is_taken(steps, tmp_path):
    assert record.main(["--out", str(tmp_path / "new")]) == 1  # the dense run failed
    compiled, *runs = steps
    names = [name for name, *_ in compiled]
    assert (names.count("marlin"), names.count("humming"), names.count("humming-a8")) == (5, 8, 8)
    lines = {name: line for name, line in RUNS.items() if name != "sm80"}
    for (name, line), (args, settings) in zip(lines.items(), runs, strict=True):
        assert args.json == tmp_path / "new" / f"{name}.json"
        assert (settings.command, settings.compiled) == (f"python -m bench {line}", True)


def test_each_step_can_be_taken_alone(steps, tmp_path):
    for step in "compile", "time":
        assert record.main(["layer", "--step", step, "--out", str(tmp_path)]) == 0
    compiled, (args, _) = steps
    assert (len(compiled), args.json.name) == (20, "layer.json")


@pytest.mark.parametrize(
    ("run", "message"), [("speed", "speed is not one of layer"), ("sm80", "TWINMOE_ARCHS=80@90")]
)
def test_an_unknown_run_or_one_for_another_build_is_refused(capsys, run, message):
    with pytest.raises(SystemExit, match="2"):
        record.main([run])
    assert message in capsys.readouterr().err
