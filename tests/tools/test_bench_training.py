"""The training benchmark, whose baselines must compute what twinmoe does."""

import re
from dataclasses import replace

import pytest

from bench import training
from bench.contenders import training_model
from bench.contenders.ragged_dots import keep_installed
from bench.serving.models import TINY


@pytest.mark.parametrize("name", ["qwen3-30b-int4", "gpt-oss-20b-mxfp4"])
def test_every_contender_agrees_and_is_listed(name, monkeypatch, capsys):
    small = replace(training.CASES[name], experts=8, hidden=128, intermediate=128)
    monkeypatch.setitem(training.CASES, name, small)
    names = keep_installed(training.CONTENDERS)
    options = ["--tokens", "9", "--device", "cpu", "--model-tokens"]
    training.main(["--cases", name, *options, "--contenders", *names])
    checks, *_, header, _, row, _ = capsys.readouterr().out.splitlines()
    saved, error = map(float, re.findall(r"\d\.\d\d", checks))
    assert 0.5 < saved <= 1
    assert 0 < error < 1
    assert all(column in header for column in (*names, *training.RATIOS))
    assert all(cell.strip() for cell in row.strip("|").split("|"))


def test_a_backward_pass_that_is_lost_in_the_noise_has_no_mean():
    table = training.tabulate({("a", 1): {"forward": 4, "twinmoe": 3}}, ["forward", "twinmoe"])
    assert table.splitlines()[2:] == [
        "| a | 1 | 4 | 3 | -0.25 |",
        "| Geometric mean |  |  |  | nan |",
    ]


def test_the_model_learns():
    config = training.MODEL | TINY | {"num_experts": 8, "num_experts_per_tok": 2}
    first, second, third = training_model.train(config, 16, "cpu").losses
    assert first > second > third
