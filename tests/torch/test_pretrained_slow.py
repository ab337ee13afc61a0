"""`from_pretrained` at real sizes. These give the figures of docs/transformers.md.

TWINMOE_SLOW=1 pytest -s tests/torch/test_pretrained_slow.py
"""

import json
import math
import platform
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

import transformers

import twinmoe.torch as tm
from tests.support.small_checkpoints import INDEX, write_tensors
from tests.support.small_dialects import Integers
from tests.support.small_models import read_model, save_model

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOWS, WINDOW_TOKENS = 16, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(GRANITE)


@pytest.fixture(scope="module")
def windows(tokenizer):
    """Evenly spaced over the Python Software Foundation's language reference, as help() has it."""
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    tokens = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[0]
    starts = np.linspace(0, len(tokens) - WINDOW_TOKENS, WINDOWS).astype(int)
    return [tokens[None, start : start + WINDOW_TOKENS].to(DEVICE) for start in starts]


def perplexity(model, windows):
    with torch.no_grad():
        return math.exp(np.mean([model(each, labels=each).loss.item() for each in windows]))


@pytest.fixture(scope="module")
def baseline(windows):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, device_map=DEVICE
    )
    found = perplexity(model, windows)
    print(f"\nPython {platform.python_version()}, {DEVICE}; transformers in float32: {found:.3f}")
    return found


# 8 bits should cost next to nothing. Rounding to 4 bits, uncalibrated, costs a small model more.
@pytest.mark.parametrize(
    ("format", "group_size", "rise"),
    [
        (None, None, 0.01),
        ("int8", None, 0.01),
        ("fp8", None, 0.02),
        ("int4", 32, 0.15),
        ("nvfp4", None, 0.15),
    ],
)
def test_granite(tokenizer, windows, baseline, format, group_size, rise):
    model = tm.from_pretrained(GRANITE, format, group_size=group_size, device_map=DEVICE)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to(DEVICE), max_new_tokens=16, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    found, size = perplexity(model, windows), model.get_memory_footprint()
    print(f"\n{format}: {found:.3f} ({found / baseline - 1:+.1%}), {size / 1e9:.2f} GB, {answer!r}")
    assert "Paris" in answer
    assert 0.99 < found / baseline < 1 + rise


def with_rounded_weights(model):
    """A copy whose plain experts hold what the FP8 tensor cores would multiply."""
    copy = tm.from_pretrained(GRANITE, device_map=DEVICE)
    for source, target in zip(model.modules(), copy.modules(), strict=True):
        if isinstance(source, tm.MoeBlock):
            parts = map(torch.frexp, tm.dequantize(source.block.experts))
            target.requantize(*(torch.ldexp((16 * m).round(), e - 4).bfloat16() for m, e in parts))
    return copy


def test_granite_with_one_fp8_scale_a_token(windows):
    model = tm.from_pretrained(GRANITE, "int4", group_size=32, device_map=DEVICE)
    plain = perplexity(model, windows)
    model = model if DEVICE == "cuda" else with_rounded_weights(model)
    tm.set_options(model, activations="fp8_token")
    found = perplexity(model, windows)
    print(f"\n{DEVICE}: {found:.3f} with fp8_token, and {plain:.3f} with 16-bit activations")
    assert found != plain
    assert abs(found / plain - 1) < 0.01


_MEASURE = """
import re, sys, torch, twinmoe.torch as tm
model = tm.from_pretrained(sys.argv[1], device_map=sys.argv[2])
model.generate(torch.tensor([[1, 2]], device=model.device), max_new_tokens=2)
host = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(torch.cuda.max_memory_reserved() if sys.argv[2] == "cuda" else host)
"""


def test_peak_memory(tmp_path):
    """3.6 GB of int4, which would be 13 GB if expanded. On the CPU the whole process counts."""
    layers, count, hidden, intermediate = 8, 128, 2048, 1024
    folder = save_model(
        tmp_path, "qwen3_moe", hidden_size=hidden, num_hidden_layers=layers, mlp_only_layers=[]
    )
    config, tensors = read_model(folder)
    (folder / "model.safetensors").unlink()
    dialect, random = Integers(scale_dtype="bfloat16"), np.random.default_rng(0)
    wide, tall = (
        dialect.make(random, *shape)[0]
        for shape in ((intermediate, hidden), (hidden, intermediate))
    )
    shards = {"rest": {name: array for name, array in tensors.items() if ".mlp." not in name}}
    for layer in range(layers):
        block = f"model.layers.{layer}.mlp"
        shards[layer] = {
            f"{block}.experts.{expert}.{projection}_proj.{key}": array
            for expert in range(count)
            for projection, stored in (("gate", wide), ("up", wide), ("down", tall))
            for key, array in stored.items()
        } | {f"{block}.gate.weight": random.normal(0, 0.02, (count, hidden)).astype("bfloat16")}
    for stem, shard in shards.items():
        write_tensors(folder / f"{stem}.safetensors", shard)
    files = {name: f"{stem}.safetensors" for stem, shard in shards.items() for name in shard}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config |= {"num_local_experts": count, "moe_intermediate_size": intermediate}
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": dialect.settings})
    )

    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    peak = int(subprocess.check_output([sys.executable, "-c", _MEASURE, folder, DEVICE]))
    print(f"\n{DEVICE}: a peak of {peak / 1e9:.2f} GB for a checkpoint of {size / 1e9:.2f} GB")
    assert size * 0.99 < peak <= size * 1.2 + 2**30
