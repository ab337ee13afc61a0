"""The commands that time model families and whole models."""

import re

import pytest

from bench import families, loading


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
    pytest.importorskip("transformers")
    loading.main(["--tiny", "--layers", "1", "--repeats", "1", "--device", device])
    timed = re.findall(r"(.*), [\d.]+ GB: [\d.]+ GB/s", capsys.readouterr().out)
    assert timed == ["torch load_blocks", "torch from_pretrained", "JAX load_blocks"]
