"""The training benchmark, whose baselines must compute what twinmoe does."""

from dataclasses import replace

import pytest

from bench import training


@pytest.mark.parametrize("name", ["qwen3-30b-int4", "gpt-oss-20b-mxfp4"])
def test_every_contender_agrees_and_is_listed(name, monkeypatch, capsys):
    small = replace(training.CASES[name], experts=8, hidden=128, intermediate=128)
    monkeypatch.setitem(training.CASES, name, small)
    names = [contender for contender in training.CONTENDERS if contender != "tokamax"]
    training.main(["--cases", name, "--tokens", "9", "--device", "cpu", "--contenders", *names])
    header, _, row, _ = capsys.readouterr().out.splitlines()[2:]
    assert all(column in header for column in (*names, *training.RATIOS))
    assert all(cell.strip() for cell in row.strip("|").split("|"))
