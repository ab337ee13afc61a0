"""`twinmoe check`."""

import re
import subprocess
import sys

import pytest

from small_checkpoints import Checkpoint
from small_dialects import Integers
from twinmoe import _check, _native
from twinmoe._cli import main
from twinmoe.jax._check import Runner as JaxRunner


@pytest.fixture
def folder(tmp_path):
    return str(Checkpoint(dialect=Integers(group_size=None)).save(tmp_path))


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(_native, "cuda_architectures", lambda: "")


def report(capsys):
    return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_generated_checkpoint_passes(capsys, device, request):
    if device == "cpu":
        request.getfixturevalue("on_cpu")
    assert main(["check"]) == 0
    lines = report(capsys)
    assert lines["format"] == "int4, group size 32, bfloat16 scales"
    for framework in "torch", "jax":
        name, error = re.match(r"(.+): error ([\d.]+)%, [\d.]+ ms", lines[framework]).groups()
        assert (name == "CPU") == (device == "cpu")
        assert 0 < float(error) < 1
    assert (lines["bits"], lines["result"]) == ("identical", "passed")


def test_default_layer_is_the_first_with_experts(capsys, on_cpu, folder):
    assert main(["check", folder]) == 0
    lines = report(capsys)
    assert lines["checkpoint"] == f"{folder}, layer 1"
    assert lines["format"] == "int4, per channel, float16 scales"


@pytest.mark.parametrize(
    ("model_type", "dialect", "config", "format"),
    [
        ("gpt_oss", "ct-mxfp4", {"swiglu_limit": 1}, "mxfp4, group size 32, E8M0 scales"),
        (
            "qwen2_moe",
            "gptq-int8-orders",
            {},
            "int8_asym, group size 32, float16 scales, act-order",
        ),
        ("deepseek_v2", "ct-nvfp4", {"hidden_act": "gelu"}, "nvfp4, group size 16, E4M3 scales"),
        ("mixtral", "modelopt-fp8", {"hidden_act": "gelu_new"}, "fp8_tensor, float32 scales"),
        ("granitemoe", "plain", {}, "unquantized bfloat16"),
    ],
)
def test_other_families(capsys, on_cpu, tmp_path, monkeypatch, model_type, dialect, config, format):
    monkeypatch.setattr(_check, "FRAMEWORKS", ("torch",))
    checkpoint = Checkpoint(model_type, dialect, biased=True)
    checkpoint.config |= config
    assert main(["check", str(checkpoint.save(tmp_path))]) == 0
    assert report(capsys)["format"] == format


def test_real_checkpoints_pass(capsys, on_cpu, checkpoints, monkeypatch):
    monkeypatch.setattr(_check, "FRAMEWORKS", ("torch",))
    monkeypatch.setattr(_check, "_TIMING_SECONDS", 0)
    codes = [main(["check", str(path.parent)]) for path in checkpoints.glob("*/case.json")]
    assert set(codes) == {0}, capsys.readouterr()


@pytest.mark.parametrize(
    ("spoil", "inaccurate"),
    [
        (lambda y: y.at[0, 0].multiply(1.02), False),
        (lambda y: y * 1.02, True),
        (lambda y: y.at[0, 0].set(float("nan")), True),
    ],
)
def test_wrong_output_fails(capsys, on_cpu, folder, monkeypatch, spoil, inaccurate):
    prepare = JaxRunner.prepare

    def spoiled(self, x, block):
        y = spoil(prepare(self, x, block)())
        return lambda: y

    monkeypatch.setattr(JaxRunner, "prepare", spoiled)
    assert main(["check", folder]) == 1
    lines = report(capsys)
    assert lines["bits"] == "DIFFERENT"
    assert lines["result"].startswith("FAILED")
    assert ("is over 1%" in lines["result"]) == inaccurate


def test_reference_unpacks_one_expert_at_a_time(on_cpu, tmp_path, monkeypatch):
    dequantize, counts = _check._packing.dequantize, []

    def counting(call, experts):
        counts.append(experts.num_experts)
        return dequantize(call, experts)

    monkeypatch.setattr(_check._packing, "dequantize", counting)
    monkeypatch.setattr(_check, "FRAMEWORKS", ("torch",))
    assert main(["check", str(Checkpoint("mixtral", count=64).save(tmp_path))]) == 0
    assert set(counts) == {1}
    assert len(counts) <= _check.TOKENS * 3


@pytest.mark.parametrize(("hidden", "left"), [("torch", "jax"), ("jax", "torch")])
def test_one_framework_is_enough(capsys, on_cpu, folder, monkeypatch, hidden, left):
    monkeypatch.setitem(sys.modules, hidden, None)
    assert main(["check", folder]) == 0
    lines = report(capsys)
    assert left in lines
    assert hidden not in lines
    assert lines["bits"].startswith("not compared")


def test_no_framework(capsys, monkeypatch):
    monkeypatch.setattr(_check, "FRAMEWORKS", ())
    assert main(["check"]) == 2
    assert "install twinmoe[torch] or twinmoe[jax]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["run"], "invalid choice"),
        (["check", "--layer", "one"], "invalid int value"),
        (["check", "{}/absent"], "there is no folder"),
        (["check", "{}", "--layer", "0"], "layer 0 is dense"),
    ],
)
def test_mistake_is_one_line(folder, arguments, message):
    done = python("-m", "twinmoe", *(argument.format(folder) for argument in arguments))
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("twinmoe: ")
    assert message in line


def test_core_imports_no_framework():
    done = python("-c", "import sys, twinmoe._cli; print({'torch', 'jax'} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr
