"""`save_pretrained` and `num_parameters` of what `from_pretrained` returns."""

import copy
import gc
import json
import os
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

import twinmoe.torch as tm
from tests.support import oracle
from tests.support.every_model import (
    load_any_reference,
    model_class,
    round_projections,
    save_any_model,
)
from tests.support.pretrained import load
from tests.support.small_checkpoints import INDEX, read_tensors
from tests.support.small_models import logits, quantize_model, read_model, save_model, write_model
from twinmoe._checkpoints import writing
from twinmoe._checkpoints.saving import weights
from twinmoe.torch._load import from_numpy


def assert_reads_back(model, folder):
    again = tm.from_pretrained(folder, device_map=model.device)
    np.testing.assert_array_equal(logits(again), logits(model))
    return again


def assert_transformers_reads(model, folder):
    pytest.importorskip("compressed_tensors")
    kind = model_class(model.config.model_type)
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    # The median, since rounding may flip a near tie in one token's routing.
    assert np.median(oracle.relative_error(logits(theirs), logits(model), axis=-1)) < 0.02


@pytest.mark.parametrize(
    ("format", "group_size", "in_transformers"),
    [
        (None, None, True),
        ("int4", 32, True),
        ("int4", 128, True),  # longer than down's rows
        ("int8", None, True),
        ("fp8", None, True),
        ("fp8_tensor", None, True),
        ("mxfp4", None, True),
        ("int4_asym", 64, False),
        ("fp8_block", None, False),
    ],
)
def test_load_quantize_save(plain, tmp_path, device, format, group_size, in_transformers):
    model = tm.from_pretrained(plain, format, group_size=group_size, device_map=device)
    model.save_pretrained(tmp_path / "saved")
    assert_reads_back(model, tmp_path / "saved")
    experts = tm.load_block(tmp_path / "saved", 1, device).experts
    torch.testing.assert_close(
        tm.dequantize(experts),
        tm.dequantize(model.model.layers[1].mlp.block.experts),
        rtol=0,
        atol=0,
    )
    if in_transformers:
        assert_transformers_reads(model, tmp_path / "saved")


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen2_moe", "deepseek_v3", "ernie4_5_moe", "qwen3_5_moe", "phimoe"]
)
def test_names_and_parameters_are_the_checkpoints(tmp_path, model_type):
    folder = save_any_model(tmp_path / "model", model_type)
    model, reference = tm.from_pretrained(folder, "int8"), load_any_reference(folder)
    model.save_pretrained(tmp_path / "saved")
    names = {re.sub("_(packed|scale|shape)$", "", n) for n in read_model(tmp_path / "saved")[1]}
    assert names == set(read_model(folder)[1])
    assert_reads_back(model, tmp_path / "saved")
    assert_transformers_reads(model, tmp_path / "saved")
    for options in {}, {"exclude_embeddings": True}:
        assert model.num_parameters(**options) == reference.num_parameters(**options)
    assert model.model.num_parameters() == reference.model.num_parameters()
    assert model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("model_type", ["qwen2_moe", "glm4v_moe", "jamba"])
def test_quantized_dense_layers_and_routers(tmp_path, model_type):
    folder = save_any_model(tmp_path / "model", model_type)
    reference, model = load_any_reference(round_projections(folder)), load(folder)
    assert model.num_parameters() == reference.num_parameters()
    model.save_pretrained(tmp_path / "saved")
    assert_reads_back(model, tmp_path / "saved")
    assert_transformers_reads(model, tmp_path / "saved")


@pytest.mark.parametrize("model_type", ["deepseek_v4", "nemotron_h", "llama4_text"])
def test_hash_routing_no_gate_and_weighted_inputs(tmp_path, model_type):
    model = tm.from_pretrained(save_any_model(tmp_path / "model", model_type), "int8")
    model.save_pretrained(tmp_path / "saved")
    assert_reads_back(model, tmp_path / "saved")


@pytest.mark.parametrize("dialect", ["awq", "gptq-2bit", "ct-bytes", "ct-mxfp8", "fp8"])
def test_another_dialect_becomes_compressed_tensors(plain, tmp_path, dialect):
    quantize_model(plain, dialect)
    model = load(plain)
    model.save_pretrained(tmp_path / "saved")
    assert_reads_back(model, tmp_path / "saved")


def test_gpt_oss_keeps_its_own_mxfp4(tmp_path):
    model = tm.from_pretrained(save_model(tmp_path / "model", "gpt_oss"), "mxfp4")
    model.save_pretrained(tmp_path / "saved")
    assert read_model(tmp_path / "saved")[0]["quantization_config"]["quant_method"] == "mxfp4"
    assert_reads_back(model, tmp_path / "saved")
    assert_transformers_reads(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("model_type", "format", "message", "readers"),
    [
        ("granitemoe", "int4", r"random ones.*readers=\['vllm'\]", ["vllm"]),  # its head is tied
        ("gpt_oss", "int4", r"random ones; vLLM 0.33 finds gpt-oss's .*readers=\[\]", []),
        ("mixtral", "nvfp4", "ignores the global scales", ["vllm"]),
    ],
)
def test_what_a_reader_would_misread_is_refused(tmp_path, model_type, format, message, readers):
    model = tm.from_pretrained(save_model(tmp_path / "model", model_type), format)
    assert_refused(model, tmp_path, message)
    model.save_pretrained(tmp_path / "saved", readers=readers)
    assert ("lm_head.weight" in read_model(tmp_path / "saved")[1]) == (model_type != "granitemoe")
    assert_reads_back(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("model_type", "kept", "message"),
    [
        ("qwen3_moe", ".experts.", "no plain experts beside integer or FP4 layers"),
        ("minimax_m3_vl", "self_attn", "no quantized shared expert"),  # whose gate and up it joins
    ],
)
def test_dense_layers_that_make_transformers_misread(tmp_path, model_type, kept, message):
    plain = read_model(folder := save_any_model(tmp_path / "model", model_type))[1]
    round_projections(folder)
    config, tensors = read_model(folder)
    tensors = {n: a for n, a in tensors.items() if kept not in n}
    model = load(write_model(folder, config, tensors | {n: plain[n] for n in plain if kept in n}))
    assert_refused(model, tmp_path, message)
    model.save_pretrained(tmp_path / "saved", readers=["vllm"])
    assert_reads_back(model, tmp_path / "saved")


def test_gate_and_up_share_a_global_scale_as_vllm_assumes(plain, tmp_path):
    config, tensors = read_model(plain)
    tensors |= {name: 8 * array for name, array in tensors.items() if "up_proj" in name}
    loaded = tm.from_pretrained(plain, "nvfp4")
    tm.update_weights(loaded, {name: from_numpy(a.copy()) for name, a in tensors.items()})
    models = loaded, tm.from_pretrained(write_model(plain, config, tensors), "nvfp4")
    module = "model.layers.1.mlp.experts.2"
    for name, model in zip(("updated", "loaded"), models, strict=True):
        model.save_pretrained(tmp_path / name, readers=["vllm"])
        saved = read_model(tmp_path / name)[1]
        gate, up = (saved[f"{module}.{role}_proj.weight_global_scale"] for role in ("gate", "up"))
        largest = np.abs(np.float32(tensors[f"{module}.up_proj.weight"])).max()
        assert gate == up == np.float32(2688) / largest
    block = model.model.layers[1].mlp
    weights, (gate, up, down) = (
        tm.dequantize(block.block.experts),
        tm.unpack_experts(block.block.experts),
    )
    assert (
        oracle.relative_error(weights[0][2], np.float32(tensors[f"{module}.gate_proj.weight"]))
        < 0.11
    )
    apart = replace(gate, global_divisor=gate.global_divisor / 2)
    block.requantize(*weights, scales=(apart, up, down))
    assert_refused(model, tmp_path, "global scale for up's, which differs", readers=["vllm"])


def test_layers_and_projections_in_several_formats(tmp_path):
    folder = save_model(tmp_path / "model", "mixtral", num_hidden_layers=4)
    config, tensors = read_model(folder)
    groups = {}
    patterns = {
        "int4": r"layers\.0.*w[13]",
        "int8": r"layers\.(0.*w2|1.*experts|3.*experts\.[013])",
    }
    for format, pattern in patterns.items():
        tm.from_pretrained(folder, format).save_pretrained(tmp_path / format)
        own, stored = read_model(tmp_path / format)
        tensors = {n: a for n, a in tensors.items() if not re.search(pattern, n)}
        tensors |= {n: a for n, a in stored.items() if re.search(pattern, n)}
        settings = own["quantization_config"]
        groups[format] = settings["config_groups"]["group_0"] | {"targets": [f"re:.*{pattern}"]}
    config["quantization_config"] = settings | {"config_groups": groups}
    model = tm.from_pretrained(write_model(folder, config, tensors))
    assert_refused(model, tmp_path, "decodes all routed experts in one format")
    model.save_pretrained(tmp_path / "saved", readers=[])
    layers = assert_reads_back(model, tmp_path / "saved").model.layers
    experts = [layer.mlp.block.experts for layer in layers]
    formats = [(each.format, each.down_format) for each in experts]
    assert formats == [("int4", "int8"), ("int8",) * 2, ("unquantized",) * 2, ("int8",) * 2]
    assert not isinstance(experts[3], tm.Experts)  # as one of them is plain


@pytest.mark.parametrize(
    ("format", "inputs"), [("fp8", "FP8_DYNAMIC"), ("fp8_block", "FP8_BLOCK"), ("int8", "W8A16")]
)
def test_routed_experts_are_declared_as_vllm_takes_them(plain, tmp_path, format, inputs):
    theirs = pytest.importorskip("compressed_tensors.quantization")
    tm.from_pretrained(plain, format).save_pretrained(tmp_path / "saved")
    settings = read_model(tmp_path / "saved")[0]["quantization_config"]
    (group,) = theirs.QuantizationConfig.model_validate(settings).config_groups.values()
    assert group.input_activations == theirs.preset_name_to_scheme(inputs, []).input_activations
    (target,) = (each.removeprefix("re:") for each in group.targets)
    assert re.match(target, "language_model.model.layers.1.mlp.experts.0.w1")
    for other in "layers.0.mlp.experts.0", "layers.11.mlp.experts.0", "layers.1.mlp.shared_experts":
        assert not re.match(target, f"model.{other}.up_proj")
    assert {"lm_head", "model.layers.1.mlp.gate"} <= set(settings["ignore"])


def test_shards_are_written_as_they_are_unpacked(plain, tmp_path, monkeypatch):
    model, steps = tm.from_pretrained(plain, "int8"), []
    unpack, write = weights.unpack, writing.save_file
    monkeypatch.setattr(weights, "CHUNK_BYTES", 1)
    monkeypatch.setattr(weights, "unpack", lambda *a: steps.append(a[1].num_experts) or unpack(*a))
    monkeypatch.setattr(writing, "save_file", lambda *a: steps.append("-") or write(*a))
    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    assert re.fullmatch("-+(1-+){4}", "".join(map(str, steps)))
    index = json.loads((tmp_path / "saved" / INDEX).read_text())
    shards = {file.name: read_tensors(file) for file in (tmp_path / "saved").glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    sizes = [[array.nbytes for array in shard.values()] for shard in shards.values()]
    assert all(len(each) == 1 or sum(each) <= 20_000 for each in sizes)
    assert index["metadata"]["total_size"] == sum(map(sum, sizes))
    assert_reads_back(model, tmp_path / "saved")
    assert_transformers_reads(model, tmp_path / "saved")


def test_what_was_changed_since_loading_is_saved(plain, tmp_path):
    original = tm.from_pretrained(plain, "int4", group_size=32)
    model = copy.deepcopy(original)
    block = model.model.layers[1].mlp
    block.requantize(*(-each.bfloat16() for each in tm.dequantize(block.block.experts)))
    block.block.router.weight.neg_()
    model.resize_token_embeddings(80, mean_resizing=False)
    model.generation_config.temperature = 0.5
    model.save_pretrained(tmp_path / "saved")
    assert assert_reads_back(model, tmp_path / "saved").generation_config.temperature == 0.5
    assert model.config.quantization_config == original.config.quantization_config
    assert str(plain) not in (tmp_path / "saved" / "config.json").read_text()


@pytest.mark.parametrize("change", ["config", "head"])
def test_a_head_that_is_no_longer_tied_is_saved(tmp_path, change):
    model = load(save_model(tmp_path / "model", "mixtral", tie_word_embeddings=True), "int8")
    if change == "config":
        model.config.tie_word_embeddings = False
    else:
        model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    model.save_pretrained(tmp_path / "saved")
    assert_reads_back(model, tmp_path / "saved")


def test_a_packed_head_is_saved_untied(plain, twin, tmp_path):
    model = tm.from_pretrained(plain, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "saved")
    assert_transformers_reads(model, tmp_path / "saved")


def test_a_folder_keeps_its_other_files_and_its_model(plain, tmp_path):
    model, folder = tm.from_pretrained(plain, "int4"), tmp_path / "saved"
    folder.mkdir()
    (folder / "tokenizer.json").write_text("kept")
    model.save_pretrained(folder, safe_serialization=True)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert files.keys() == {"tokenizer.json", *os.listdir(plain)}
    assert files["tokenizer.json"] == b"kept"
    with pytest.raises(FileExistsError, match=r"config\.json already exists"):
        tm.from_pretrained(plain, "int8").save_pretrained(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == files


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("exists", [False, True])
def test_a_save_that_fails_leaves_nothing(plain, tmp_path, monkeypatch, error, exists):
    model, write, folder = tm.from_pretrained(plain, "int4"), writing.save_file, tmp_path / "saved"
    if exists:
        folder.mkdir()
        (folder / "tokenizer.json").touch()
    before = set(tmp_path.rglob("*"))

    def fail_later(tensors, path, *others):
        if len(os.listdir(path.parent)) > 4:
            raise error
        write(tensors, path, *others)

    monkeypatch.setattr(writing, "save_file", fail_later)
    with pytest.raises(error):
        model.save_pretrained(folder, max_shard_size=20_000)
    assert set(tmp_path.rglob("*")) == before


def assert_refused(model, folder, message, **options):
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(folder / "saved", **options)
    assert not list(folder.glob("*saved")) + list(folder.glob(".*"))


@pytest.mark.parametrize(
    ("dialect", "message"),
    [
        ("modelopt-nvfp4", "q_proj cannot be saved: it is ModelOpt's nvfp4"),
        ("ct-int4-order", "cannot be saved: it is int4_asym with act-order"),
    ],
)
def test_what_compressed_tensors_cannot_hold_is_refused(plain, tmp_path, dialect, message):
    quantize_model(plain, dialect)
    assert_refused(load(plain), tmp_path, message)


def test_other_models_that_cannot_be_saved(plain, tmp_path):
    narrow = save_model(tmp_path / "narrow", "mixtral", intermediate_size=48)
    assert_refused(load(narrow, "int4", group_size=32), tmp_path, "experts cannot .* short groups")
    granite = load(save_model(tmp_path / "granite", "granitemoe"))
    assert_refused(granite, tmp_path, "experts cannot be saved: it is plain")
    model = load(plain, "int4")
    assert_refused(model.model, tmp_path, "a part of a model")
    model.model.layers[1].mlp.block.experts._down.scales[2] = torch.nan
    assert_refused(model, tmp_path, r"experts\.2\.down_proj\.weight_scale holds NaN")
    model = load(plain, "int4")
    model.model.layers[1].mlp.block.router.weight[0, 0] = torch.inf
    assert_refused(model, tmp_path, r"mlp\.gate\.weight holds NaN or Inf")
    model = load(plain, "int4")
    model.model.layers[0].extra = torch.nn.Linear(2, 2)
    assert_refused(model, tmp_path, r"layers\.0\.extra\.weight cannot be saved")


def test_a_swapped_block_is_saved_only_if_the_config_describes_it(plain, tmp_path):
    model = load(plain, "int4")
    layer = model.model.layers[1]
    layer.mlp = load(plain, "int4", num_experts_per_tok=3).model.layers[1].mlp
    assert_refused(model, tmp_path, r"1\.mlp cannot be saved: its router\.top_k is 3, but .* 2")
    block = load(plain, "int8").model.layers[1].mlp.block
    layer.mlp = type(layer.mlp)(replace(block, experts=replace(block.experts, clamp=1.0)))
    assert_refused(model, tmp_path, r"experts\.clamp is 1\.0")
    layer.mlp = type(layer.mlp)(block)
    model.save_pretrained(tmp_path / "saved")
    assert_reads_back(model, tmp_path / "saved")


def test_a_swapped_block_may_have_a_shared_expert(tmp_path):
    model = load(save_model(tmp_path, "qwen2_moe"))
    want, layer = logits(model), model.model.layers[1]
    layer.mlp = type(layer.mlp)(layer.mlp.block)
    np.testing.assert_array_equal(logits(model), want)


def test_a_model_over_ranks_is_refused(plain, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"))
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert_refused(load(plain, group=torch.distributed.group.WORLD), tmp_path, "with group=")
    finally:
        torch.distributed.destroy_process_group()


def test_options(plain, tmp_path):
    model = load(plain, "int4")
    for option in {"push_to_hub": True}, {"variant": "v"}, {"state_dict": {}}, {"typo": None}:
        assert_refused(model, tmp_path, f"{next(iter(option))} is not supported", **option)
    for size in 0, "5 parsecs", None:
        assert_refused(model, tmp_path, "max_shard_size must be", max_shard_size=size)
    assert_refused(model, tmp_path, "each of readers", readers=["vLLM"])
    model.save_pretrained(tmp_path / "saved", is_main_process=False)
    assert not (tmp_path / "saved").exists()


def test_deleting_a_saved_model_frees_it_at_once(plain, tmp_path):
    model = load(plain, "int4")
    gc.collect()
    gc.disable()
    try:
        model.save_pretrained(tmp_path / "saved")
        block = weakref.ref(model.model.layers[1].mlp)
        del model
        assert block() is None
    finally:
        gc.enable()
