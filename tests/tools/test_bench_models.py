"""The commands that time model families and whole models."""

import re

import numpy as np
import pytest

pytest.importorskip("transformers")

from bench import families, loading, models
from bench.contenders import model_jax
from bench.contenders.ragged_dots import RAGGED_DOTS, keep_installed
from bench.serving.models import TINY
from bench.suites.checkpoint import write_model
from tests.support import oracle


def test_each_family_is_timed_against_the_known_one(device, monkeypatch, capsys):
    monkeypatch.setattr(families, "VOCABULARY", 16)
    for name, layer in families.LAYERS.items():
        small = {"experts": 32, "hidden": 128, "intermediate": 128, "shared": layer.shared and 128}
        monkeypatch.setitem(families.LAYERS, name, layer._replace(**small))
    own, known = families.make_blocks(families.LAYERS["DeepSeek-V4-hashed"], device)
    assert (own.router.table.shape, own.experts.clamp, own.shared.clamp) == ((16, 6), 10, 10)
    assert (known.router.scoring, known.experts.clamp) == ("softmax", None)
    families.main(["--tokens", "33", "--device", device])
    assert capsys.readouterr().out.count("%)") == len(families.LAYERS)


def test_loading_is_timed_in_both_frameworks(device, capsys):
    loading.main(["--tiny", "--layers", "1", "--repeats", "1", "--device", device])
    timed = re.findall(r"(.*), [\d.]+ GB: [\d.]+ GB/s", capsys.readouterr().out)
    assert timed == ["torch load_blocks", "torch from_pretrained", "JAX load_blocks"]


def test_the_jax_models_compute_the_same(tmp_path):
    write_model(tmp_path, 2, **TINY, num_experts=8)
    scan, *others = (
        np.asarray(model_jax.build(name, tmp_path, [models.BATCHES["decode-1"]])[0](1))
        for name in ("scan", "unrolled", *keep_installed(RAGGED_DOTS))
    )
    assert all(oracle.relative_error(each, scan) < 0.03 for each in others)


def test_a_model_is_timed_or_its_failure_is_named(tmp_path, capsys):
    write_model(tmp_path, 1, **TINY, num_experts=8)
    options = ["--folder", str(tmp_path), "--batches=decode-1", "--contenders=torch-uncompiled"]
    assert models.main(options) == 0
    assert re.search(r"torch-uncompiled, decode-1: \d+ us a step", capsys.readouterr().out)
    assert models.main([*options, "--timeout=0"]) == 1
    assert "torch-uncompiled failed at decode-1: stopped after 0 s" in capsys.readouterr().out
