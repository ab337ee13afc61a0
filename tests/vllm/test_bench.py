import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.serving import command
from bench.serving.models import MODELS
from tests.support.vllm_engines import engine_options, environment


def test_the_table_compares_with_the_best_in_each_column():
    times = {"twinmoe": [1, 4], "marlin": [2, 9], "humming": [3, 8]}
    results = {
        name: {"kernels": "", "milliseconds": each, "start_seconds": 1}
        for name, each in times.items()
    }
    last = command.table("model", ["a", "b"], results).splitlines()[-1]
    assert last == "| best other / twinmoe, 2.00 as a geometric mean | 2.00 | 2.00 |  |"


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_a_tiny_run(tmp_path, model):
    extension = {"worker_extension_cls": engine_options(on_cpu=True)["worker_extension_cls"]}
    # The CPU's stand-in for attention has no sliding window.
    llm = json.dumps(
        extension | {"hf_overrides": {"sliding_window": 1024}} if "gpt" in model else extension
    )
    options = (
        f"--tiny --step time --backends twinmoe --batches 1 4 --prefill 64 --models {model}".split()
    )
    subprocess.run(
        [sys.executable, "-m", "bench.serving", *options, "--llm", llm, "--json", tmp_path / "out"],
        env=os.environ | environment("cpu", tmp_path),
        cwd=Path(__file__).parents[2],
        check=True,
    )
    result = json.loads((tmp_path / "out").read_text())["results"][model]["twinmoe"]
    assert result["kernels"] == "twinmoe StandardExperts"
    assert len(result["milliseconds"]) == 3
