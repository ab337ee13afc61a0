"""The `twinmoe` command."""

import json
import re
import subprocess
import sys

import jax
import pytest
import torch

from tests.support.small_checkpoints import Checkpoint
from tests.support.small_dialects import Integers, Plain
from twinmoe import _native
from twinmoe._cli import bench, runners
from twinmoe._cli import check as _check
from twinmoe._cli.main import main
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
        (
            "deepseek_v2",
            "ct-nvfp4",
            {"hidden_act": "gelu"},
            "nvfp4, group size 16, E4M3 scales, calibrated input scales",
        ),
        ("mixtral", "modelopt-fp8", {"hidden_act": "gelu_new"}, "fp8_tensor, float32 scales"),
        ("granitemoe", "plain", {}, "unquantized bfloat16"),
    ],
)
def test_other_families(capsys, on_cpu, tmp_path, monkeypatch, model_type, dialect, config, format):
    monkeypatch.setattr(runners, "FRAMEWORKS", ("torch",))
    checkpoint = Checkpoint(model_type, dialect, biased=True)
    checkpoint.config |= config
    assert main(["check", str(checkpoint.save(tmp_path))]) == 0
    assert report(capsys)["format"] == format


def test_real_checkpoints_pass(capsys, on_cpu, checkpoints, monkeypatch):
    monkeypatch.setattr(runners, "FRAMEWORKS", ("torch",))
    monkeypatch.setattr(runners, "_TIMING_SECONDS", 0)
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
    dequantize, counts = _check.unpacking.dequantize, []

    def counting(call, experts):
        counts.append(experts.num_experts)
        return dequantize(call, experts)

    monkeypatch.setattr(_check.unpacking, "dequantize", counting)
    monkeypatch.setattr(runners, "FRAMEWORKS", ("torch",))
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


@pytest.mark.parametrize("command", ["check", "bench"])
def test_no_framework(capsys, monkeypatch, folder, command):
    monkeypatch.setattr(runners, "FRAMEWORKS", ())
    assert main([command, folder]) == 2
    assert "install twinmoe[torch] or twinmoe[jax]" in capsys.readouterr().err


def test_info(capsys, device, request):
    if device == "cpu":
        request.getfixturevalue("on_cpu")
    assert main(["info", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["version"], info["versions"]["jax"]) == (1, jax.__version__)
    assert info["architectures"] == _native.cuda_architectures().split()
    name = "CPU" if device == "cpu" else torch.cuda.get_device_name(0)
    assert {found["device"] for found in info["frameworks"].values()} == {name}
    assert len(info["frameworks"]["torch"]["gpus"]) == torch.cuda.device_count()
    assert main(["info"]) == 0
    assert report(capsys)["jax"].startswith(f"{jax.__version__}, runs on {name}; GPUs seen:")


def test_info_describes_a_broken_framework(capsys, on_cpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "twinmoe.jax._check", None)
    assert main(["info"]) == 1
    lines = report(capsys)
    assert "cannot be used: ModuleNotFoundError" in lines["jax"]
    assert "runs on CPU" in lines["torch"]


def test_bench(capsys, device, request, monkeypatch, folder):
    if device == "cpu":
        request.getfixturevalue("on_cpu")
    monkeypatch.setattr(runners, "_TIMING_SECONDS", 0)
    assert main(["bench", folder, "--tokens", "1", "64", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["version"], results["layer"], results["format"]) == (1, 1, "int4")
    assert list(results["frameworks"]) == ["torch", "jax"]
    for result in results["frameworks"].values():
        assert (result["device"] == "CPU") == (device == "cpu")
        one, many = result["times"]
        assert (one["tokens"], one["experts_touched"], many["tokens"]) == (1, 3, 64)
        assert 0 < one["floor_microseconds"] < many["floor_microseconds"]
        assert one["microseconds"] > 0


def test_bench_reports_each_time_over_its_floor(capsys, on_cpu, monkeypatch, folder):
    monkeypatch.setattr(runners, "FRAMEWORKS", ("torch",))
    monkeypatch.setattr(bench, "_measure_device", lambda runner: (1e9, 1e11))
    monkeypatch.setattr(bench, "_time", lambda *_: 1e-3)
    assert main(["bench", folder, "--tokens", "1", "1000"]) == 0
    one, many = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    weights = 3 * 128 * 64
    # Three int4 experts with their scales, the plain shared one, the router, its bias, x and y.
    moved = 3 * (weights / 2 + 2 * 256) + 2 * weights + 2 * 8 * 128 + 4 * 8 + 2 * 2 * 128
    assert one == ["1", "1000.0", f"{moved / 1e3:.1f}", f"{1e6 / moved:.2f}", "memory"]
    assert many[2::2] == [f"{2 * 1000 * (4 * weights + 8 * 128) / 1e5:.1f}", "arithmetic"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["run"], "invalid choice"),
        (["check", "--layer", "one"], "invalid int value"),
        (["check", "{}/absent"], "there is no folder"),
        (["check", "{}", "--layer", "0"], "layer 0 is dense"),
        (["bench"], "required: CHECKPOINT"),
        (["bench", "{}/config.json", "--json"], "is a file"),
        (["bench", "{}", "--layer", "7"], "layer 7 does not exist"),
        (["bench", "{}", "--tokens", "0"], "--tokens: must be from 1"),
        (["info", "{}"], "unrecognized arguments"),
    ],
)
def test_mistake_is_one_line(folder, arguments, message):
    done = python("-m", "twinmoe", *(argument.format(folder) for argument in arguments))
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("twinmoe: ")
    assert message in line


def test_core_imports_no_framework():
    done = python("-c", "import sys, twinmoe._cli.main; print({'torch', 'jax'} & set(sys.modules))")
    assert done.stdout == "set()\n", done.stderr


def test_explain_prints_the_launches_for_a_gpu_that_is_not_there(capsys, folder):
    assert main(["explain", folder, "--tokens", "1", "4096", "--gpu", "A100"]) == 0
    _, one, many = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert one[0] == "moe_block on a100, T = 1"
    assert [line.split()[0] for line in one[2:4]] == ["router_logits", "router_top_k"]
    assert [line.split()[0] for line in one[-3:]] == [*["mma.int4.64x8"] * 2, "combine"]
    assert many[-2].startswith("mma.int4.256x80")


def test_explain_takes_the_options_of_loading_and_of_the_call(capsys, tmp_path):
    plain = str(Checkpoint(dialect=Plain()).save(tmp_path))
    options = ["--quantize", "fp8", "--activations", "fp8", "--tokens", "4096", "--json"]
    assert main(["explain", plain, *options]) == 0
    (plan,) = json.loads(capsys.readouterr().out)["plans"]
    assert plan["launches"][-2]["kernel"] == "wgmma.fp8.256x128.fp8_cores"
    assert plan["launches"][-2]["grid"] == [66, 2, 1]


def test_explain_names_the_gpus_that_it_knows(capsys, folder):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", folder, "--gpu", "tpu"])
    assert "h100" in capsys.readouterr().err
