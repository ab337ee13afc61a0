"""Runs the examples of the README and the manual: Python blocks, and `twinmoe` commands.

They run in a folder where the paths and Hugging Face ids that they name are small models. Without
a GPU, "cuda" reads as "cpu". `make` and `pip` commands are left to .ci/run.
"""

import os
import shlex
import subprocess
import sys

import jax
import pytest

pytest.importorskip("transformers")

from tests.support.examples import find_blocks
from tests.support.pallas_cases import HAS_MOSAIC, OLD_MOSAIC, mosaic_interpreter  # noqa: F401
from tests.support.small_models import make_tokenizer, quantize_model, save_model
from twinmoe._cli import runners
from twinmoe._cli.main import main

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

EXAMPLES = [
    pytest.param(page, "\n" * line + code, id=f"{page.name}:{line}")
    for page, line, code in find_blocks("python")
    if "init_process_group" not in code
]
COMMANDS = [
    line
    for *_, code in find_blocks("sh")
    for line in code.splitlines()
    if line.startswith("twinmoe ")
]

# A group that is still held keeps gloo's threads, which only now and then abort Python's exit.
DESTROY = "dist.destroy_process_group()\n"
DESTROY_AND_CHECK = f"""
import weakref
held = weakref.ref(dist.group.WORLD)
{DESTROY}
assert held() is None, "the process group outlives destroy_process_group"
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sizes = {"num_hidden_layers": 4, "num_experts": 8, "mlp_only_layers": []}
    quantize_model(save_model(folder / "quantized", "qwen3_moe", **sizes), "ct-int4")
    make_tokenizer().save_pretrained(save_model(folder / "granite", "granitemoe"))
    return {"path/to/checkpoint": folder / "quantized", GRANITE: folder / "granite"}


@pytest.fixture
def workplace(models, tmp_path, monkeypatch):
    for name, folder in models.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(page, code, device):
    """Each example stands alone, and a traceback points into its page."""
    with jax.default_device(jax.devices(device)[0]):
        exec(compile(code.replace('"cuda"', f'"{device}"'), page, "exec"), {})


def test_the_examples_are_found():
    assert {"README.md", "api.md"} <= {example.values[0].name for example in EXAMPLES}
    assert COMMANDS


@pytest.mark.parametrize(("page", "code"), EXAMPLES)
def test_example(workplace, device, page, code):
    if device == "cpu" and "@triton.jit" in code:
        pytest.skip("torch.compile runs Triton kernels on a GPU alone; see test_triton.py")
    if "import peft" in code:
        pytest.importorskip("peft")
    if "load_rows" in code and (device == "cpu" or not HAS_MOSAIC):
        pytest.skip(f"it has no interpreter, and {OLD_MOSAIC}; see test_pallas_codecs.py")
    run(page, code, device)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), [e for e in EXAMPLES if GRANITE in e.values[1]])
def test_example_with_the_real_model(workplace, device, capsys, page, code):
    (workplace / GRANITE).unlink()
    run(page, code, device)
    assert ("Paris" in capsys.readouterr().out) == ("France" in code)


@pytest.mark.parametrize(
    "code",
    [pytest.param(c, id=p.name) for p, _, c in find_blocks("python") if "init_process_group" in c],
)
def test_torchrun_example(workplace, code):
    assert code.endswith(DESTROY)
    (workplace / "example.py").write_text(code.removesuffix(DESTROY) + DESTROY_AND_CHECK)
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, "example.py"], env=environment, check=True, timeout=300)


@pytest.mark.parametrize("command", COMMANDS)
def test_command(workplace, monkeypatch, command):
    monkeypatch.setattr(runners, "_TIMING_SECONDS", 0)
    assert main(shlex.split(command, comments=True)[1:]) == 0
