"""What `from_pretrained` and its models refuse."""

import copy
import re

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")


import twinmoe.torch as tm
from tests.support.pretrained import load
from tests.support.small_checkpoints import BF16
from tests.support.small_models import (
    read_model,
    save_model,
    write_model,
)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lm_head.weight.scales", None, "Missing key"),
        ("model.spare", torch.ones(1), "Unexpected key"),
        ("model.norm.weight", torch.ones(3), "norm.weight must be a tensor of shape"),
        ("model.layers.1.mlp.router.weight", torch.ones(3), "router.weight must have"),
    ],
)
def test_a_refused_state_changes_no_layer(plain, twin, name, value, message):
    model = load(plain)
    before = copy.deepcopy(model.state_dict())
    state = {n: 2 * t if t.is_floating_point() else t for n, t in before.items() if n != name}
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state if value is None else state | {name: value})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_file_that_is_too_long_is_named(plain):
    with (plain / "model.safetensors").open("ab") as file:
        file.write(bytes(8))
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated or damaged"):
        load(plain)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "glm4_moe", "qwen3_moe", "mixtral"])
def test_an_override_of_the_number_of_experts_is_not_ignored(tmp_path, model_type):
    with pytest.raises(ValueError, match=r"num_local_experts disagree|implies \[2, 128\]"):
        load(save_model(tmp_path, model_type), num_local_experts=2)


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        ("model.norm.weight", {}, "model.norm.weight is missing"),
        (f"{Q}.weight_scale", {}, f"{Q}.weight_scale is missing"),
        (f"{Q}.weight_", {}, f"{Q}.weight is missing"),
        ("model.layers.1.mlp.experts.3.", {}, "experts.3.gate_proj.weight_packed is missing"),
        (f"{Q}.weight_p", {f"{Q}.weight": (128, 128)}, f"{Q}.weight_scale cannot be applied"),
        (None, {"model.norm.transform.weight": (1,)}, "transform.weight cannot be applied"),
        (None, {"model.embed_tokens.scale": (1,)}, "embed_tokens.scale cannot be applied"),
    ],
)
def test_a_wrong_tensor_is_named(plain, twin, dropped, added, message):
    config, tensors = read_model(plain)
    tensors = {n: a for n, a in tensors.items() if not (dropped and n.startswith(dropped))}
    tensors |= {name: np.ones(shape, BF16) for name, shape in added.items()}
    with pytest.raises(ValueError, match=re.escape(message)):
        load(write_model(plain, config, tensors))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "is already int4"),
        ({"quantize": "int3"}, "quantize must be"),
        ({"group_size": 32}, "group_size needs quantize"),
        ({"dtype": torch.float32}, "pass dtype='bfloat16'"),
        ({"device_map": {"": "disk"}}, "device_map would offload"),
        ({"trust_remote_code": True}, "trust_remote_code is not supported"),
        ({"use_safetensors": False}, "pickled weights are never read"),
        ({"quantization_config": {}}, "quantization_config is not supported"),
        ({"attention_bias": True}, "model.layers.0.self_attn.k_proj.bias is missing"),
        (
            {"vocab_size": 128},
            "lm_head.weight_packed has shape [64, 16], but the config implies [128",
        ),
    ],
)
def test_a_wrong_option_is_named(plain, twin, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(plain, **options)


def test_device_points_to_device_map(plain):
    with pytest.raises(TypeError, match="pass device_map"):
        tm.from_pretrained(plain, device="cpu")


def test_what_is_not_a_moe_checkpoint_is_named(plain, tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        load(tmp_path / "absent")
    config, tensors = read_model(plain)
    with pytest.raises(ValueError, match="model_type is not supported"):
        load(write_model(plain, config | {"model_type": "llama"}, tensors))
