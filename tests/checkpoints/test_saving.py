"""`save_block`, read back by `load_block` and by the compressed-tensors package."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import twinmoe.jax
import twinmoe.torch as tm
from tests.support import harness, oracle
from tests.support.mixed_checkpoints import three_formats, wide_down
from tests.support.real_checkpoints import CASES
from tests.support.small_checkpoints import BF16, PREFIX, PROJECTIONS, Checkpoint
from tests.support.small_dialects import DIALECTS
from tests.support.torch_cases import assert_same, make_block, make_inputs, make_weights
from twinmoe._checkpoints import writing
from twinmoe._weights.formats import QUANTIZED_FORMATS


def assert_same_weights(got, want, rtol=0):
    for a, b in zip(tm.dequantize(got), tm.dequantize(want), strict=True):
        torch.testing.assert_close(a, b, rtol=rtol, atol=0)


def read_with_their_package(folder):
    """Each projection's float32 weight, by the scheme that the package finds for its module."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match
    from safetensors.torch import load_file

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    groups = QuantizationConfig.model_validate(settings).config_groups.values()
    modules = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, key = name.rpartition(".")
        modules.setdefault(module, {})[key] = tensor
    weights, linear = {}, torch.nn.Linear(1, 1)
    for module, tensors in modules.items():
        schemes = [group for group in groups if is_match(module, linear, group.targets)]
        assert len(schemes) == ("weight_scale" in tensors), module
        for scheme in schemes:
            tensors = BaseCompressor.get_value_from_registry(scheme.format).decompress(
                tensors, scheme
            )
        weights[module.split(".mlp.")[1]] = tensors["weight"]
    return weights


def assert_their_package_reads(folder, block):
    theirs = read_with_their_package(folder)
    shared = "shared_experts" if block.shared_gate is None else "shared_expert"
    for module, experts in ("experts.{}", block.experts), (shared, block.shared):
        for name, stack in zip(
            PROJECTIONS, tm.dequantize(experts) if experts else (), strict=False
        ):
            for index, want in enumerate(stack):
                got = theirs[f"{module.format(index)}.{name}"]
                # It rounds to the dtype that it returns, and for NVFP4 in float32 before that.
                limits = torch.finfo(got.dtype)
                tiny = limits.smallest_normal * limits.eps
                torch.testing.assert_close(got.float(), want, rtol=limits.eps, atol=tiny)


def with_experts(experts):
    router = tm.Router(weight=torch.ones(experts.num_experts, experts.hidden_size), top_k=2)
    return tm.Block(router=router, experts=experts)


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_each_format(tmp_path, device, format):
    weights = make_weights(device, experts=3, hidden=256, intermediate=160)
    weights[0][1] = 0
    group_size = 128 if format.endswith("asym") else None
    block = with_experts(tm.quantize_experts(*weights, format, group_size))
    tm.save_block(block, tmp_path, 5)
    loaded = tm.load_block(tmp_path, 5, device)
    assert loaded.experts.format == format
    assert_same_weights(loaded.experts, block.experts)
    if device == "cpu":
        assert_their_package_reads(tmp_path, block)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect(tmp_path, dialect):
    checkpoint = Checkpoint(dialect=dialect, hidden=192, intermediate=96, quantize_shared=True)
    block = tm.load_block(checkpoint.save(tmp_path / "in"), 1)
    tm.save_block(block, tmp_path / "out", 1)
    loaded = tm.load_block(tmp_path / "out", 1)
    rtol = 2**-22 if dialect == "modelopt-nvfp4" else 0  # its multiplier becomes a divisor
    assert_same_weights(loaded.experts, block.experts, rtol)
    assert_same_weights(loaded.shared, block.shared, rtol)
    if dialect != "plain" and "order" not in dialect:  # the package has dropped act-order
        assert_their_package_reads(tmp_path / "out", block)


@pytest.mark.parametrize("make", [wide_down, three_formats])
def test_mixed_formats(tmp_path, make):
    block = tm.load_block(make().save(tmp_path / "in"), 1)
    tm.save_block(block, tmp_path / "out", 1)
    loaded = tm.load_block(tmp_path / "out", 1)
    assert repr(loaded.experts) == repr(block.experts)
    assert_same_weights(loaded.experts, block.experts)
    assert_their_package_reads(tmp_path / "out", block)


@pytest.mark.parametrize(
    "model_type", ["deepseek_v2", "deepseek_v3", "qwen2_moe", "qwen3_moe", "mixtral", "gpt_oss"]
)
def test_each_family(tmp_path, model_type):
    checkpoint = Checkpoint(model_type, "gptq-order", biased=True)
    block = tm.load_block(checkpoint.save(tmp_path / "in"), 1)
    tm.save_block(block, tmp_path / "out")
    loaded = tm.load_block(tmp_path / "out", 0)
    assert repr(loaded) == repr(block)
    x = np.random.default_rng(0).standard_normal((16, 128)).astype(BF16)
    backend = harness.Torch("cpu")
    y = backend.get(tm.moe_block(backend.put(x), loaded))
    assert oracle.relative_error(y, checkpoint.output(x)) < 0.01


@pytest.mark.parametrize("name", CASES)
def test_real_checkpoint(checkpoints, tmp_path, name):
    layer = json.loads((checkpoints / name / "case.json").read_text())["layer"]
    block = tm.load_block(checkpoints / name, layer)
    tm.save_block(block, tmp_path)
    loaded, x = tm.load_block(tmp_path, 0), make_inputs("cpu", 8)[0].repeat(1, 2)
    if "modelopt" in name:
        assert_same_weights(loaded.experts, block.experts, 2**-22)
    else:
        assert_same(tm.moe_block(x, loaded), tm.moe_block(x, block))
    if not name.endswith(("actorder", "descact")):
        assert_their_package_reads(tmp_path, block)


@pytest.mark.parametrize("dialect", ["gptq", "gptq-order", "fp8"])
def test_tensor_shard(tmp_path, dialect):
    folder = Checkpoint("mixtral", dialect, intermediate=384).save(tmp_path / "in")
    block = tm.load_block(folder, 1, tensor_shard=(1, 4))
    tm.save_block(block, tmp_path / "out")
    assert_same_weights(tm.load_block(tmp_path / "out", 0).experts, block.experts)


def test_a_shard_whose_shared_width_is_no_multiple_is_named(tmp_path):
    folder = Checkpoint(intermediate=96, shared=2).save(tmp_path / "in")
    block = tm.load_block(folder, 1, tensor_shard=(0, 2))
    assert (block.experts.intermediate_size, block.shared.intermediate_size) == (64, 96)
    with pytest.raises(ValueError, match=r"cannot give its block\.shared\.intermediate_size;"):
        tm.save_block(block, tmp_path / "out")


def test_shared_expert_in_another_format(tmp_path):
    shared = tm.quantize_experts(*make_weights("cpu", experts=1), "nvfp4")
    block, x = dataclasses.replace(make_block("cpu"), shared=shared), make_inputs("cpu", 4)[0]
    tm.save_block(block, tmp_path)
    assert_same(tm.moe_block(x, tm.load_block(tmp_path, 0)), tm.moe_block(x, block))
    assert_their_package_reads(tmp_path, block)


def test_experts_without_a_gate(tmp_path):
    experts = tm.quantize_experts(None, *make_weights("cpu")[1:], "int8", hidden_act="relu2")
    tm.save_block(with_experts(experts), tmp_path)
    assert_same_weights(tm.load_block(tmp_path, 0).experts, experts)


def test_global_scale_of_zero(tmp_path):
    checkpoint = Checkpoint("mixtral", "modelopt-nvfp4")
    checkpoint.tensors[f"{PREFIX}.experts.2.up_proj.weight_scale_2"] = np.zeros((), np.float32)
    block = tm.load_block(checkpoint.save(tmp_path / "in"), 1)
    tm.save_block(block, tmp_path / "out")
    assert_same_weights(tm.load_block(tmp_path / "out", 0).experts, block.experts, 2**-22)


def test_both_frameworks_write_the_same_bytes(tmp_path, device):
    folder = Checkpoint("qwen2_moe", "awq").save(tmp_path / "in")
    for name, frontend in ("torch", tm), ("jax", twinmoe.jax):
        frontend.save_block(frontend.load_block(folder, 1, device), tmp_path / name)
    for file in "config.json", "model.safetensors":
        assert (tmp_path / "torch" / file).read_bytes() == (tmp_path / "jax" / file).read_bytes()


@pytest.mark.parametrize("path", ["full", "full/config.json", "link", "dangling"])
def test_nothing_is_overwritten(tmp_path, path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "config.json").write_text("mine")
    (tmp_path / "link").symlink_to("full")
    (tmp_path / "dangling").symlink_to("absent")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(FileExistsError, match=f"{path} already exists"):
        tm.save_block(make_block("cpu"), tmp_path / path)
    assert set(tmp_path.rglob("*")) == before
    assert (tmp_path / "full" / "config.json").read_text() == "mine"


@pytest.mark.parametrize("path", [".", "new"])
def test_a_file_that_appears_meanwhile_is_kept(tmp_path, monkeypatch, path):
    folder = tmp_path / path

    def intrude(_):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text("mine")

    monkeypatch.setattr(os, "fsync", intrude)
    with pytest.raises(FileExistsError):
        tm.save_block(make_block("cpu"), folder)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"config.json": "mine"}


@pytest.mark.parametrize("path", [".", "new"])
def test_a_killed_save_does_not_block_the_next(tmp_path, path):
    program = """
import os, pathlib, signal, sys
from twinmoe._checkpoints.sample import write_sample
os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
write_sample(pathlib.Path(sys.argv[1]))
"""
    folder, block = tmp_path / path, make_block("cpu")
    assert subprocess.run([sys.executable, "-c", program, folder]).returncode == -signal.SIGTERM
    assert [each.name[0] for each in tmp_path.iterdir()] == ["."]
    tm.save_block(block, folder)
    assert_same_weights(tm.load_block(folder, 0).experts, block.experts)
    left = {each.name for each in tmp_path.rglob("*")}
    assert left - {path} == {"config.json", "model.safetensors"}


def test_files_get_the_usual_permissions(tmp_path):
    writing.write_checkpoint(tmp_path / "ours", {}, {"a": np.ones(1)})
    (tmp_path / "usual").mkdir()
    (tmp_path / "usual" / "file").touch()
    for ours, usual in ("ours", "usual"), ("ours/model.safetensors", "usual/file"):
        assert (tmp_path / ours).stat().st_mode == (tmp_path / usual).stat().st_mode


@pytest.mark.parametrize("framework", [harness.Torch, harness.Jax])
@pytest.mark.parametrize("format", ["int4", "int8_asym", "fp8_block", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_would_not_load_is_not_saved(tmp_path, framework, format, value):
    backend, weights = framework("cpu"), [weight.numpy() for weight in make_weights("cpu")]
    weights[1][5, 3, 7] = value
    experts = backend.module.quantize_experts(*map(backend.put, weights), format)
    router = tm.Router(weight=backend.put(np.ones((8, 128), np.float32)), top_k=2)
    first = "gate" if format == "nvfp4" else "up"  # with which up shares a scale
    message = rf"would not load: model\.layers\.0\.mlp\.experts\.5\.{first}_proj\.weight"
    with pytest.raises(ValueError, match=message):
        backend.module.save_block(tm.Block(router=router, experts=experts), tmp_path / "a" / "b")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("path", [".", "new/and deep"])
def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch, error, path):
    def fail(_):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        tm.save_block(make_block("cpu"), tmp_path / path)
    assert list(tmp_path.iterdir()) == []


def replace(block, part, **changes):
    return dataclasses.replace(
        block, **{part: dataclasses.replace(getattr(block, part), **changes)}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b.experts, "block must be of type Block"),
        (lambda b: replace(b, "experts", weight_inputs=True), "block.experts.weight_inputs"),
        (lambda b: replace(b, "router", bias=torch.ones(8)), "block.router.bias"),
        (lambda b: replace(b, "shared", clamp=3.0), "block.shared.clamp"),
        (lambda b: replace(b, "router", weight=torch.ones(16, 128)), "holds 8 experts but"),
        (
            lambda b: replace(b, "router", selection_bias=[0]),
            "router.selection_bias must be of type",
        ),
        (
            lambda b: replace(b, "router", selection_bias=torch.ones(3)),
            "selection_bias must have shape",
        ),
        (
            lambda b: replace(b, "router", weight=b.router.weight / 0),
            "gate.weight holds NaN or Inf",
        ),
        (lambda b: replace(b, "router", top_k=9), "router.top_k must be from 1 to 8"),
        (
            lambda b: with_experts(
                tm.quantize_experts(*make_weights("cpu", intermediate=80), "int4", 32)
            ),
            "has no short groups",
        ),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, change, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        tm.save_block(change(make_block("cpu")), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="path must be a folder"):
        tm.save_block(tmp_path, make_block("cpu"))
    with pytest.raises(ValueError, match="layer must be from 0"):
        tm.save_block(make_block("cpu"), tmp_path, -1)
