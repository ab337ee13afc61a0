"""`from_pretrained`, against transformers' own float32 model of the same weights."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

import transformers

import twinmoe.torch as tm
from tests.support import oracle
from tests.support.pretrained import assert_same_model, load, modules_of
from tests.support.real_checkpoints import CASES
from tests.support.small_checkpoints import BF16, INDEX, read_tensors, write_tensors
from tests.support.small_models import (
    FAMILIES,
    TOKENS,
    load_reference,
    quantize_model,
    read_model,
    save_model,
    write_model,
)
from twinmoe.torch._modules import Linear


def generate(model, **options):
    prompt = TOKENS.to(model.device)
    mask = torch.ones_like(prompt)
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    return model.generate(prompt, attention_mask=mask, **options).tolist()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_plain_model_of_each_family(tmp_path, model_type):
    folder = save_model(tmp_path, model_type)
    model, reference = load(folder), load_reference(folder)
    assert isinstance(model, type(reference))
    assert modules_of(model, tm.MoeBlock)
    assert not any("experts" in name for name, _ in model.named_parameters())
    assert_same_model(model, reference)


@pytest.mark.parametrize(
    ("model_type", "dialect"),
    [
        ("deepseek_v3", "modelopt-nvfp4"),
        ("glm_moe_dsa", "fp8"),
        ("mixtral", "gptq-int8-orders"),
        ("qwen2_moe", "awq"),
        ("qwen3_moe", "ct-int4"),
    ],
)
def test_quantized_model(tmp_path, device, model_type, dialect):
    folder = save_model(tmp_path / "model", model_type)
    reference = load_reference(quantize_model(folder, dialect))
    model, report = load(folder, device_map=device, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    left_plain = (name for name, each in model.named_modules() if type(each) is torch.nn.Linear)
    assert all(name.endswith("weights_proj") for name in left_plain)
    for name, module in modules_of(model, tm.MoeBlock).items():
        want = tm.load_block(folder, int(name.split(".")[2]), device).experts._input_scales
        assert (want is None) == (dialect != "modelopt-nvfp4")
        torch.testing.assert_close(module.block.experts._input_scales, want, rtol=0, atol=0)
    assert_same_model(model, reference)
    assert generate(model) == generate(reference)


def expand(folder, target):
    """A real checkpoint's twin, under the names that transformers reads."""
    config, tensors = read_model(folder)
    del config["quantization_config"]
    modules = {
        name.rpartition(".")[0]
        for name in tensors
        if name.endswith((".weight_scale", ".weight_scale_inv", ".qweight"))
    }
    for module in modules:
        own = [name for name in tensors if name.startswith(f"{module}.") and "bias" not in name]
        tensors = {name: array for name, array in tensors.items() if name not in own}
        tensors[f"{module}.weight"] = tm.dequantize(tm.load_weight(folder, module)).numpy()
    if config["model_type"] == "gpt_oss":
        gate, up, down = tm.dequantize(tm.load_block(folder, 0).experts)
        tensors = {n: a for n, a in tensors.items() if not n.endswith(("_blocks", "_scales"))}
        both = torch.stack([gate, up], 2).flatten(1, 2)
        tensors["model.layers.0.mlp.experts.gate_up_proj"] = both.mT.numpy()
        tensors["model.layers.0.mlp.experts.down_proj"] = down.mT.numpy()
    if config["model_type"] == "mixtral":
        for new, old in ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"):
            tensors = {name.replace(old, new): array for name, array in tensors.items()}
    return write_model(target, config, tensors), modules


@pytest.mark.parametrize("name", CASES)
def test_real_checkpoint(checkpoints, tmp_path, name):
    folder = checkpoints / name
    model = tm.from_pretrained(folder)
    (block,) = modules_of(model, tm.MoeBlock).values()
    want = read_tensors(folder / "expected.safetensors")
    y = tm.MoeBlock.forward(block, torch.tensor(want["hidden_states"]).to(model.dtype))
    assert oracle.relative_error(y.float().numpy(), want["output"]) < 0.01
    assert block.block.experts.format != "unquantized"
    assert np.shape(generate(model)) == (2, 12)

    expanded, quantized = expand(folder, tmp_path)
    assert set(modules_of(model, Linear)) == {each for each in quantized if "expert" not in each}
    assert_same_model(load(folder), load_reference(expanded))


def test_quantizes_while_loading(tmp_path, device):
    folder = save_model(tmp_path, "granitemoe")
    model, reference = (
        load(folder, "int4", group_size=32, device_map=device),
        load_reference(folder),
    )
    for layer in reference.model.layers:
        experts = layer.block_sparse_moe.experts
        weights = *experts.gate_up_proj.detach().chunk(2, 1), experts.down_proj.detach()
        rounded = tm.dequantize(tm.quantize_experts(*weights, "int4", 32))
        for weight, values in zip(weights, rounded, strict=True):
            weight.copy_(values)
    assert {each.block.experts.format for each in modules_of(model, tm.MoeBlock).values()} == {
        "int4"
    }
    assert_same_model(model, reference)


def test_generates_with_a_static_cache(plain, twin, device):
    """On a GPU, transformers then compiles the model and replays it as a CUDA graph."""
    model = load(plain, device_map=device)
    assert generate(model, cache_implementation="static") == generate(load_reference(twin))


def test_compiles_into_one_graph(plain, twin):
    model = load(plain)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same_model(model, load_reference(twin))


def test_moves_and_casts(plain, twin, device):
    model = load(plain, dtype="bfloat16").to(device, torch.float16)
    assert_same_model(model, load_reference(twin))


def test_state_dict_restores_another_model(plain, twin, tmp_path):
    other = save_model(tmp_path / "other", "qwen3_moe", initializer_range=0.5)
    quantize_model(other, "ct-int4")
    model = load(other)
    for name, tensor in model.named_buffers():
        if "codes" in name:
            tensor.zero_()
    model.load_state_dict(load(plain).state_dict())
    assert_same_model(model, load_reference(twin))


def test_tensors_come_from_where_the_index_says(plain, twin):
    """The later shard holds older copies of two tensors, and two that the index omits."""
    _, tensors = read_model(plain)
    norm, head = "model.norm.weight", "model.embed_tokens.weight"
    stale = {name: tensors[name][::-1] * BF16.type(3) for name in (norm, head)}
    stale |= {
        "model.layers.0.self_attn.q_proj.weight": np.ones((128, 128), BF16),
        "model.norm.bias": tensors[norm],
    }
    moved = "model.layers.0.input_layernorm.weight"
    write_tensors(plain / "b.safetensors", stale | {moved: tensors[moved]})
    (plain / "model.safetensors").rename(plain / "a.safetensors")
    files = dict.fromkeys(tensors, "a.safetensors") | {moved: "b.safetensors"}
    (plain / INDEX).write_text(json.dumps({"weight_map": files}), encoding="utf-8-sig")
    assert_same_model(load(plain), load_reference(twin))


def test_autogptq_file_name(plain):
    reference = load_reference(quantize_model(plain, "gptq"))
    (plain / "model.safetensors").rename(plain / "gptq_model-4bit-128g.safetensors")
    (plain / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128}))
    assert_same_model(copy.deepcopy(load(plain)), reference)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_defaults_are_those_of_transformers(plain, file):
    config, tensors = read_model(plain)
    del config["dtype"]
    (write_model(plain, config, tensors) / "generation_config.json").unlink()
    settings = {"do_sample": True, "top_k": 7, "eos_token_id": [3, 4]}
    text = json.dumps(config | settings if file == "config.json" else settings, indent=1)
    (plain / file).write_text(text)
    want = transformers.AutoModelForCausalLM.from_pretrained(plain)
    (plain / file).write_text(text, encoding="utf-8-sig", newline="\r\n")
    model = tm.from_pretrained(plain)
    assert (model.dtype, model.name_or_path) == (torch.bfloat16, str(plain))
    assert model.generation_config.top_k == 7
    assert model.generation_config.to_dict() == want.generation_config.to_dict()


def test_device_map_of_several_devices(plain, twin, device):
    """Two spellings of one device make accelerate hook the layers as it does for two devices."""
    other = {"cpu": "cpu:0", "cuda": 0}[device]
    model = load(plain, device_map={"model": torch.device(device), "lm_head": other})
    assert model.lm_head._hf_hook.execution_device == other
    assert_same_model(model, load_reference(twin))


def test_automatic_device_map_plans_with_packed_sizes(tmp_path):
    folder = save_model(tmp_path, "mixtral", num_local_experts=64)
    size = (folder / "model.safetensors").stat().st_size
    options = {"device_map": "auto", "max_memory": {"cpu": size * 2 // 3}}
    assert modules_of(load(folder, "int4", **options), tm.MoeBlock)
    with pytest.raises(ValueError, match="device_map would offload"):
        load(folder, **options)


def test_config_overrides_reach_the_router(plain):
    options = {"num_experts_per_tok": 3, "norm_topk_prob": False}
    model = load(plain, attn_implementation="eager", **options)
    assert model.config._attn_implementation == "eager"
    assert model.model.layers[1].mlp.block.router.top_k == 3
    assert_same_model(model, load_reference(plain, **options))


def test_files_as_people_save_them(plain, twin, tmp_path, monkeypatch):
    """In shards and a subfolder, with a BOM, settings beside the config, and a spare layer."""
    config, tensors = read_model(plain)
    tensors["model.layers.2.mlp.gate.weight"] = tensors["model.layers.1.mlp.gate.weight"]
    folder = tmp_path / "home" / "a model" / "int4"
    folder.mkdir(parents=True)
    files = {name: f"part{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        write_tensors(folder / file, {n: a for n, a in tensors.items() if files[n] == file})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    config["output_router_logits"] = True
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (plain / "generation_config.json").rename(folder / "generation_config.json")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert_same_model(load("~/a model", subfolder="int4"), load_reference(twin))


def test_a_hub_id_in_the_cache(plain, twin, tmp_path):
    repository = tmp_path / "cache" / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "int4").write_text("0" * 40)
    (repository / "snapshots").mkdir()
    plain.rename(repository / "snapshots" / ("0" * 40))
    model = load("some/model", revision="int4", cache_dir=repository.parent, local_files_only=True)
    assert_same_model(model, load_reference(twin))


def test_a_quantized_head_is_not_tied(tmp_path):
    folder = save_model(tmp_path / "model", "qwen3_moe")
    reference = load_reference(quantize_model(folder, "ct-int4"))
    assert_same_model(load(folder, tie_word_embeddings=True), reference)


def test_kimi_k2_runs_as_deepseek_v3(tmp_path):
    folder = save_model(tmp_path / "model", "deepseek_v3")
    reference = load_reference(quantize_model(folder, "ct-int4"))
    config, tensors = read_model(folder)
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "absent.Model"}}
    assert_same_model(load(write_model(folder, config, tensors)), reference)


def test_language_model_within_a_vision_model(tmp_path):
    folder = save_model(tmp_path / "model", "deepseek_v3")
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    outer = transformers.AutoConfig.for_model(
        "kimi_k25",
        text_config=read_model(folder)[0],
        vision_config=vision | {"num_attention_heads": 2},
        projection_hidden_size=32,
        tie_word_embeddings=False,
    )
    whole = tmp_path / "whole"
    transformers.AutoModelForImageTextToText.from_config(outer).save_pretrained(whole)
    reference = load_reference(quantize_model(folder, "ct-int4"))
    (text, language), (config, tensors) = read_model(folder), read_model(whole)
    config["text_config"] = text | {"model_type": "kimi_k2"}
    tensors = {n: a for n, a in tensors.items() if not n.startswith("language_model.")}
    tensors |= {f"language_model.{name}": array for name, array in language.items()}
    assert_same_model(load(write_model(whole, config, tensors)), reference)


def test_transformers_is_imported_only_when_needed():
    program = """
import sys, twinmoe.torch
assert not {"transformers", "accelerate"} & set(sys.modules)
sys.modules["transformers"] = None
twinmoe.torch.from_pretrained(".")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: from_pretrained needs twinmoe[transformers]" in done.stderr
