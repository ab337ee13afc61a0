"""`from_pretrained` of every MoE model type in the installed transformers."""

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

import transformers

import twinmoe.torch as tm
from tests.support.every_model import (
    MODEL_TYPES,
    load_any_reference,
    round_projections,
    save_any_model,
)
from tests.support.pretrained import assert_same_model, load, modules_of
from tests.support.small_dialects import BF16, DIALECTS, E4M3, E8M0
from tests.support.small_models import TOKENS, logits, read_model, write_model
from twinmoe._checkpoints.families import FAMILIES
from twinmoe._progress import ProgressBar
from twinmoe.torch._model_layers import PackedExperts

REFUSED = {"diffusion_gemma": "tied to one set", "ernie4_5_vl_moe": "experts of two sizes"}


def experts_of(model):
    blocks = modules_of(model, tm.MoeBlock).values()
    return [
        each.experts
        for each in (*modules_of(model, PackedExperts).values(), *(b.block for b in blocks))
    ]


def round_stacks(reference):
    """As `quantize="int4", group_size=32` does."""
    for name, stack in reference.named_parameters():
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            transposed = reference.config.model_type.startswith(("gpt_oss", "llama4"))
            for weight in stack.detach().mT if transposed else stack.detach():
                weight.copy_(tm.dequantize(tm.quantize_weight(weight, "int4", 32)))


@pytest.mark.parametrize("model_type", sorted({*MODEL_TYPES} - {*REFUSED}))
def test_every_model_type(tmp_path, device, model_type):
    """Its matrices are int4, routers too. Experts that it stacks are quantized on the way."""
    folder = save_any_model(tmp_path / "model", model_type)
    reference, options = load_any_reference(round_projections(folder)), {}
    if not any(".experts.0." in name for name in read_model(folder)[1]):
        options = {"quantize": "int4", "group_size": 32}
        round_stacks(reference)
    model, report = load(folder, device_map=device, output_loading_info=True, **options)
    assert isinstance(model, type(reference))
    assert not report["unexpected_keys"]
    assert {experts.format for experts in experts_of(model)} == {"int4"}
    assert not any(".experts." in name for name, _ in model.named_parameters())
    with_blocks = FAMILIES.keys() - {"gemma4"}  # whose decoder layer holds router and experts
    assert bool(modules_of(model, tm.MoeBlock)) == (model_type.removesuffix("_text") in with_blocks)
    assert_same_model(model, reference)


def test_the_model_types_are_found():
    assert (
        len(
            {*MODEL_TYPES}
            & {*transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
        )
        >= 48
    )


@pytest.mark.parametrize(("model_type", "reason"), [*REFUSED.items(), ("jetmoe", "no experts")])
def test_a_refused_type_is_named_without_its_weights(tmp_path, model_type, reason):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"not supported: {model_type}: .*{reason}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "activation"),
    [
        ("dots1", {"hidden_act": "gelu"}, ("gelu", None)),
        ("dots1", {"hidden_act": "gelu_new"}, ("gelu_tanh", None)),
        ("hy_v4", {"swiglu_limit": 0.3}, ("silu", 0.3)),
        ("gpt_oss", {}, ("swiglu_oai", 7)),  # interleaved and transposed, with biases
        ("minimax_m3_vl_text", {}, ("swiglu_oai", 1.25)),
        ("nemotron_h", {"moe_latent_size": 64}, ("relu2", None)),
    ],
)
def test_the_models_own_gating_is_found(tmp_path, monkeypatch, model_type, settings, activation):
    for known in "gpt_oss", "minimax_m3_vl":
        monkeypatch.delitem(FAMILIES, known)
    folder = save_any_model(tmp_path, model_type, **settings)
    model = load(folder)
    assert modules_of(model, PackedExperts)
    assert {(each.hidden_act, each.clamp) for each in experts_of(model)} == {activation}
    assert_same_model(model, load_any_reference(folder))


@pytest.mark.parametrize(
    "gating",
    [
        lambda gate, up: gate.relu() * up,
        lambda gate, up: torch.nn.functional.silu(up) * gate,
        lambda gate, up: torch.nn.functional.silu(gate) * up.clamp(-50, 50),
        lambda gate, up: torch.nn.functional.silu(gate).clamp(max=7) * up.clamp(-7, 7),
        lambda gate, up: torch.nn.functional.silu(gate) * up.flip(-1),
        lambda gate, up: gate * torch.sigmoid(1.7 * gate) * (up + 1),
    ],
    ids=["relu", "swapped", "one-clamp", "late-clamp", "mixed-channels", "alpha"],
)
def test_another_gating_is_refused(tmp_path, monkeypatch, gating):
    folder = save_any_model(tmp_path, "dots1")
    experts = transformers.models.dots1.modeling_dots1.Dots1Experts
    monkeypatch.setattr(experts, "_apply_gate", lambda _, both: gating(*both.chunk(2, -1)))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts .* has an activation that is"):
        load(folder)


def test_stacks_that_qwen3_vl_was_released_with(tmp_path):
    """They are transposed. Here gate and up are square, so only down's shape tells."""
    folder = save_any_model(tmp_path / "model", "qwen3_vl_moe")
    config, tensors = read_model(folder)
    turned = {n: a.swapaxes(1, 2) if ".experts." in n else a for n, a in tensors.items()}
    assert_same_model(load(write_model(tmp_path, config, turned)), load_any_reference(folder))


def test_deepseek_v4_as_it_was_released(tmp_path):
    """Experts are MXFP4 in int8 and attention is FP8, each beside a `scale` in E8M0."""
    config, twin = read_model(save_any_model(tmp_path, "deepseek_v4"))
    random, tensors = np.random.default_rng(0), dict(twin)
    for name, plain in twin.copy().items():
        module = name.removesuffix(".weight")
        if ".experts." in name:
            stored, twin[name] = DIALECTS["ct-mxfp4"][0]().make(random, *plain.shape)
            tensors[name] = stored["weight_packed"].view(np.int8)
            tensors[f"{module}.scale"] = stored["weight_scale"].view(E8M0)
        elif module.endswith((".wq_a", ".wo_a", ".wo_b", ".w1", ".w2", ".w3")):
            tensors[name] = (plain.astype(np.float32) * 256).astype(E4M3)
            tensors[f"{module}.scale"] = np.full((1, 1), 1 / 256).astype(E8M0)
            twin[name] = tensors[name].astype(np.float32) / 256
    reference = load_any_reference(write_model(tmp_path, config, twin))
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    tensors = {name.removeprefix("model."): array for name, array in tensors.items()}
    config |= {"quantization_config": settings, "expert_dtype": "fp4"}
    model = load(write_model(tmp_path / "released", config, tensors))
    block = model.model.layers[0].mlp.block
    assert (block.experts.format, block.shared.format) == ("mxfp4", "fp8_block")
    assert_same_model(model, reference)


EXPERTS = "model.layers.1.mlp.experts"


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        (f"{EXPERTS}.2.up", {}, "experts.2.up_proj.weight is missing"),
        (EXPERTS, {}, f"the tensors of {EXPERTS} are missing"),
        (None, {f"{EXPERTS}.4.up_proj.weight": (64, 128)}, "4.up_proj.weight cannot be applied"),
        (None, {f"{EXPERTS}.{e}.down_proj.bias": (128,) for e in range(4)}, "has no such bias"),
    ],
)
def test_a_wrong_expert_is_named(tmp_path, dropped, added, message):
    config, tensors = read_model(save_any_model(tmp_path, "dots1"))
    tensors = {n: a for n, a in tensors.items() if not (dropped and n.startswith(dropped))}
    tensors |= {name: np.ones(shape, BF16) for name, shape in added.items()}
    with pytest.raises(ValueError, match=message):
        load(write_model(tmp_path, config, tensors))


def test_codes_are_not_taken_for_plain_weights(tmp_path):
    config, tensors = read_model(save_any_model(tmp_path, "inkling_text"))
    name = "model.layers.0.mlp.shared_experts.down_proj"
    tensors |= {name: tensors[name].astype(E4M3), f"{name}_scale": np.ones(1, BF16)}
    with pytest.raises(ValueError, match=f"{name} is float8_e4m3fn, but can only be plain"):
        load(write_model(tmp_path, config, tensors))


def test_packed_experts_are_a_module_like_the_others(tmp_path):
    folder = save_any_model(tmp_path / "model", "phimoe")
    reference, model, other = (
        load_any_reference(round_projections(folder)),
        load(folder),
        load(folder),
    )
    assert (
        model.model.layers[1].mlp.experts.stored_name == "model.layers.1.block_sparse_moe.experts"
    )
    options = {"attention_mask": torch.ones_like(TOKENS), "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **options), reference.generate(TOKENS, **options))
    for experts in experts_of(other):
        experts._down.codes.zero_()
    other.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(logits(other), logits(model))
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same_model(model, reference)


def test_an_override_under_an_alias_reaches_the_router(tmp_path):
    model = load(save_any_model(tmp_path, "ernie4_5_moe"), num_experts_per_tok=3)
    assert model.model.layers[1].mlp.block.router.top_k == 3


@pytest.mark.parametrize("model_type", ["dots1", "qwen2_moe"])
def test_one_progress_bar_counts_all_packed_layers(tmp_path, monkeypatch, model_type):
    folder, bars = save_any_model(tmp_path / "model", model_type), set()
    round_projections(folder)
    steps = []
    monkeypatch.setattr(
        ProgressBar, "update", lambda bar, n: (bars.add((id(bar), bar.total)), steps.append(n))
    )
    load(folder)
    ((_, total),) = bars
    assert len(steps) > 2
    assert sum(steps) == total


def test_a_quantized_head_of_a_real_vocabulary(tmp_path):
    """It is wider than `linear` can be."""
    folder = save_any_model(tmp_path / "model", "qwen3_moe", vocab_size=2**16 + 16, hidden_size=32)
    reference = load_any_reference(round_projections(folder))
    assert_same_model(load(folder), reference)


def test_a_quantized_layer_of_an_odd_width_is_named(tmp_path):
    config, tensors = read_model(save_any_model(tmp_path, "dots1", intermediate_size=72))
    name = "model.layers.0.mlp.down_proj"
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"].astype(E4M3)
    tensors[f"{name}.weight_scale"] = np.ones(1, np.float32)
    config["quantization_config"] = {"quant_method": "fp8"}
    with pytest.raises(ValueError, match=f"inputs of {name} must be a multiple of 16, not 72"):
        load(write_model(tmp_path, config, tensors))


def test_token_ids_must_be_laid_out_as_the_tokens_are(tmp_path):
    block = load(save_any_model(tmp_path, "deepseek_v4")).model.layers[0].mlp
    x, ids = torch.ones(2, 3, 128).half(), torch.arange(6).view(2, 3)
    with pytest.raises(ValueError, match=r"token_ids must have shape \[2, 3\], not \[3, 2\]"):
        block(x, token_ids=ids.T)


def test_a_tied_head_that_has_a_bias(tmp_path):
    folder = save_any_model(tmp_path, "ernie4_5_moe", use_bias=True)
    assert [name for name in read_model(folder)[1] if "lm_head" in name] == ["lm_head.bias"]
    assert_same_model(load(folder), load_any_reference(folder))
