"""What `from_pretrained` returns under peft and Trainer, against transformers' own model."""

import copy

import numpy as np
import pytest
import torch

pytest.importorskip("peft")

import peft

import twinmoe.torch as tm
from examples import finetune
from tests.support import oracle
from tests.support.every_model import load_any_reference, round_projections, save_any_model
from tests.support.pretrained import load
from tests.support.small_models import TOKENS, logits, make_tokenizer, save_model
from twinmoe.torch._packed_module import _PackedModule

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SHARED = {"target_modules": ["shared_experts.gate_up_proj"]}
each_way = pytest.mark.parametrize("way", ["load_adapter", "peft", "beside"])


def adapt(model, seed=0, **options):
    """With a LoRA that is not zero."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 2, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def with_adapter(way, folder, adapter, **options):
    if way == "beside":
        for file in adapter.glob("adapter_*"):
            file.rename(folder / file.name)
        return load(folder, **options)
    if way == "peft":
        return peft.PeftModel.from_pretrained(load(folder, **options), adapter)
    model = load(folder, **options)
    model.load_adapter(str(adapter))
    return model


def assert_close(got, want, limit=0.01):
    """The median, since rounding may flip a near tie in one token's routing."""
    assert np.median(oracle.relative_error(logits(got), logits(want), axis=-1)) < limit


def find_gradients(model, **options):
    tokens = TOKENS.to(model.device)
    model.zero_grad()
    (1024 * model(tokens, labels=tokens, **options).loss).backward()  # or float16 underflows
    return {n: p.grad.float().cpu() for n, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_moe", EXPERTS),
        ("mixtral", {"target_modules": ["o_proj", "w1", "w2", "w3"]}),  # which peft fuses
        ("gpt_oss", EXPERTS),
        ("llama4_text", EXPERTS),
        ("nemotron_h", {"target_parameters": ["experts.up_proj"]}),
        ("qwen2_moe", {"target_modules": "all-linear"}),  # with the router and the shared gate
        ("deepseek_v3", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("minimax_m3_vl_text", {"target_parameters": ["gate.weight", "gate_up_proj"], **SHARED}),
        ("dots1", EXPERTS | {"rank_pattern": {"down_proj": 8}}),  # which keeps its own router
    ],
)
def test_an_adapter_trains_here_and_runs_on_the_plain_model(tmp_path, device, model_type, options):
    # A value that rounds across a clamp loses its whole gradient, and few tokens make that show.
    settings = {"swiglu_limit": 70.0} if model_type.startswith("minimax") else {}
    folder = save_any_model(tmp_path / "model", model_type, **settings)
    twin = round_projections(folder)
    model = adapt(load(folder, device_map=device), **{"target_modules": ["o_proj"]} | options)
    model.save_pretrained(tmp_path / "adapter")
    plain = load_any_reference(twin)
    reference = peft.PeftModel.from_pretrained(
        plain, tmp_path / "adapter", is_trainable=True
    ).eval()
    assert_close(model, reference)
    got, want = find_gradients(model), find_gradients(reference)
    assert got.keys() == want.keys()
    assert any(".experts." in name for name in got)
    assert max(oracle.relative_error(got[name], want[name]) for name in want) < 0.02
    with model.disable_adapter(), reference.disable_adapter():
        assert_close(model, reference)
        without = logits(model)
    assert oracle.relative_error(logits(model), without) > 0.03


@each_way
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], r".*\.(o|down)_proj"])
def test_the_plain_models_adapter_runs_here(plain, twin, tmp_path, device, way, targets):
    reference = adapt(load_any_reference(twin), target_modules=targets, lora_alpha=8)
    reference.save_pretrained(tmp_path / "adapter")
    assert oracle.relative_error(logits(reference), logits(load_any_reference(twin))) > 0.05
    assert_close(with_adapter(way, plain, tmp_path / "adapter", device_map=device), reference)


@each_way
def test_the_plain_models_adapter_for_the_rest_of_a_block_runs_here(tmp_path, way):
    folder = save_model(tmp_path / "model", "deepseek_v3")
    targets = {"target_modules": ["shared_experts.up_proj"], "target_parameters": ["gate.weight"]}
    reference = adapt(load_any_reference(folder), lora_alpha=8, **targets)
    reference.save_pretrained(tmp_path / "adapter")
    assert oracle.relative_error(logits(reference), logits(load_any_reference(folder))) > 0.05
    assert_close(with_adapter(way, folder, tmp_path / "adapter"), reference)


@each_way
def test_an_adapter_with_a_whole_router_is_refused(tmp_path, way):
    folder = save_model(tmp_path / "model", "deepseek_v3")
    options = EXPERTS | {"target_modules": ["o_proj"], "modules_to_save": ["gate"]}
    adapt(load_any_reference(folder), **options).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.gate.* packed layers are frozen"):
        with_adapter(way, folder, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("gpt_oss", {"bias": "all"}, r"cannot train .*\.bias"),
        ("gpt_oss", {"bias": "lora_only"}, r"cannot train .*o_proj\.bias"),
        ("gpt_oss", {"target_parameters": ["down_proj_bias"]}, "cannot adapt down_proj_bias"),
        ("gpt_oss", {"target_parameters": ["q_proj.weight"]}, "q_proj is packed; name it in"),
        ("llama4_text", {"target_modules": ["up_proj"], "lora_dropout": 0.1}, "no lora_dropout"),
    ],
)
def test_what_peft_asks_of_a_packed_layer_is_not_passed_over(
    tmp_path, model_type, options, message
):
    round_projections(folder := save_any_model(tmp_path / "model", model_type))
    with pytest.raises(ValueError, match=message):
        adapt(load(folder), **{"target_modules": ["o_proj"]} | options).train()(TOKENS)


def test_an_adapted_block_compiles_and_gives_its_adapted_router_logits(tmp_path):
    folder = save_any_model(tmp_path, "qwen2_moe")
    model, reference = (
        adapt(each(folder), target_modules="all-linear") for each in (load, load_any_reference)
    )
    model.load_state_dict({n: t for n, t in reference.state_dict().items() if "lora" in n}, False)
    got, want = (
        each(TOKENS, output_router_logits=True).router_logits[0] for each in (model, reference)
    )
    assert oracle.relative_error(got.detach().float(), want.detach()) < 0.01
    block, x = model.get_decoder().layers[0].mlp, torch.ones(1, 3, 128).half()
    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))
    x = torch.randn(1, 64, 128).half()
    with torch.autocast("cpu", torch.float16):
        narrowed = block(x)
    assert torch.equal(narrowed, block(x))


@pytest.mark.parametrize("name", ["gate", "q_proj"])
def test_a_packed_module_cannot_be_trained_whole(plain, twin, name):
    with pytest.raises(ValueError, match=rf"peft cannot train .*{name}\.weight"):
        adapt(load(plain), target_modules=["o_proj"], modules_to_save=[name])


def test_a_packed_head_cannot_be_resized(tmp_path):
    round_projections(folder := save_any_model(tmp_path / "model", "qwen3_moe"))
    with pytest.raises(ValueError, match="a packed layer has no plain weight"):
        load(folder).resize_token_embeddings(80)


def test_all_linear_adapts_the_experts_too(plain, tmp_path):
    model = adapt(load(plain), target_modules="all-linear")
    assert any(".experts." in name for name, _ in model.named_parameters())
    model.save_pretrained(tmp_path / "adapter")
    assert_close(with_adapter("peft", plain, tmp_path / "adapter"), model)


@each_way
def test_saving_and_loading_adapters_unpacks_nothing(plain, twin, tmp_path, monkeypatch, way):
    model = adapt(load(plain), target_modules=["q_proj"], modules_to_save=["model.norm"], **EXPERTS)
    assert any(name.endswith("experts.gate.codes") for name in model.state_dict())
    monkeypatch.delattr(_PackedModule, "_unpack")
    model.save_pretrained(tmp_path / "adapter")
    again = with_adapter(way, plain, tmp_path / "adapter")
    assert_close(again, model)
    again.save_pretrained(tmp_path / "again")


def test_a_router_has_its_jitter_in_training(tmp_path):
    folder = save_model(tmp_path, "mixtral", router_jitter_noise=0.5)
    x = torch.randn(1, 16, 128, generator=torch.Generator().manual_seed(0)).half()
    block = load(folder).model.layers[0].mlp
    torch.manual_seed(0)
    want = block(x * torch.empty_like(x).uniform_(0.5, 1.5))
    torch.manual_seed(0)
    assert torch.equal(block.train()(x), want)


def test_several_adapters_states_and_what_needs_plain_weights(plain, twin):
    options = EXPERTS | {"target_modules": ["q_proj"]}
    model, reference = adapt(load(plain), **options), adapt(load_any_reference(twin), **options)
    for each in model, reference:
        torch.manual_seed(1)
        each.add_adapter("second", peft.LoraConfig(r=2, init_lora_weights=False, **options))
        each.base_model.set_adapter(["default", "second"])
    model.load_state_dict({n: t for n, t in reference.state_dict().items() if "lora" in n}, False)
    assert_close(model, reference)
    assert all(parameter.numel() for parameter in model.parameters())
    copied = copy.deepcopy(model).half()
    copied.load_state_dict(model.state_dict())
    assert_close(copied, model)
    with pytest.raises(ValueError, match="adapter_names is not supported"):
        model(TOKENS, adapter_names=["default", "second"])
    with pytest.raises(ValueError, match="a packed layer has no plain weight"):
        adapt(load(plain), target_modules=["q_proj"], use_dora=True)


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
def test_a_refused_merge_leaves_the_adapter_whole(plain, merge):
    """Plain layers come before the first packed one."""
    model = adapt(load(plain, "int8"), target_modules=["q_proj"], **EXPERTS)
    names, want = peft.get_peft_model_state_dict(model).keys(), logits(model)
    with pytest.raises(ValueError, match=r"1\.mlp\.experts.* cannot be merged: a packed layer"):
        getattr(model, merge)()
    assert peft.get_peft_model_state_dict(model).keys() == names
    np.testing.assert_array_equal(logits(model), want)
    np.testing.assert_array_equal(logits(model.unload()), logits(load(plain, "int8")))


def test_an_adapter_on_plain_layers_is_merged_and_saved(plain, tmp_path):
    model = adapt(load(plain, "int8"), target_modules=["q_proj"])
    model.add_adapter("other", peft.LoraConfig(target_modules=["k_proj"], **EXPERTS))
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(load(tmp_path / "merged"), model)


def test_a_vision_towers_layers_are_not_taken_for_packed_ones(tmp_path):
    folder = save_any_model(tmp_path / "model", "minimax_m3_vl")
    reference = adapt(load_any_reference(folder), target_modules=["fc1", "q_proj"])
    reference.save_pretrained(tmp_path / "adapter")
    model = with_adapter("peft", folder, tmp_path / "adapter")
    got, want = map(peft.get_peft_model_state_dict, (model, reference))
    assert any("layers.0.mlp.fc1" in name for name in want)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-6)  # they pass through float16


def test_another_method_on_a_packed_dense_layer(plain, twin, tmp_path):
    config = peft.LoHaConfig(target_modules=["q_proj"], init_weights=False)
    (model := peft.get_peft_model(load(plain), config)).save_pretrained(tmp_path / "adapter")
    reference = peft.PeftModel.from_pretrained(load_any_reference(twin), tmp_path / "adapter")
    assert_close(model.eval(), reference)


@pytest.mark.parametrize("model_type", ["qwen2_moe", "dots1"])
def test_new_weights_keep_their_names_under_an_adapter(tmp_path, model_type):
    folder = save_any_model(tmp_path, model_type)
    model = adapt(load(folder, "int8"), target_modules=["q_proj"], **EXPERTS).get_base_model()
    want, state = logits(model), load_any_reference(folder).bfloat16().state_dict()
    tm.update_weights(model, {name: 0 * tensor for name, tensor in state.items()})
    assert not logits(model).any()
    tm.update_weights(model, state)
    np.testing.assert_array_equal(logits(model), want)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "deepseek_v4", "phimoe"])
def test_router_logits_and_the_load_balancing_loss(tmp_path, device, model_type):
    folder = save_any_model(tmp_path, model_type)
    model, reference = load(folder, device_map=device), load_any_reference(folder)
    model.gradient_checkpointing_enable()
    outputs = [
        each.train(each is model and model_type != "phimoe")(
            TOKENS.to(each.device), output_router_logits=True, use_cache=False
        )
        for each in (model, reference)
    ]
    got, want = (torch.stack(each.router_logits).detach().float().cpu() for each in outputs)
    assert np.median(oracle.relative_error(got, want, axis=-1)) < 0.01
    assert outputs[0].aux_loss.item() == pytest.approx(outputs[1].aux_loss.item(), 0.01)
    for each in outputs:
        (256 * each.aux_loss).backward()
    got, want = (
        each.get_input_embeddings().weight.grad.float().cpu() for each in (model, reference)
    )
    assert oracle.relative_error(got, want) < 0.05
    assert not model(TOKENS.to(device)).router_logits


def test_a_checkpoints_own_router_logits_count_in_training(tmp_path):
    folder = save_any_model(
        tmp_path, "qwen3_moe", output_router_logits=True, router_aux_loss_coef=1.0
    )
    model, reference = load(folder), load_any_reference(folder)
    got, want = (each.train()(TOKENS, labels=TOKENS).loss.item() for each in (model, reference))
    assert got == pytest.approx(want, 0.01)
    options = {"attention_mask": torch.ones_like(TOKENS), "max_new_tokens": 2}
    assert torch.equal(model.generate(TOKENS, **options), model.eval().generate(TOKENS, **options))
    assert model(TOKENS, labels=TOKENS).loss < want - 1
    model.save_pretrained(tmp_path / "saved")
    assert load(tmp_path / "saved").train()(TOKENS, labels=TOKENS).loss.item() == got


def test_router_logits_follow_the_option_or_are_refused(tmp_path):
    model = load(save_model(tmp_path / "model", "granitemoe"), output_router_logits=True)
    assert 2 <= model(TOKENS, labels=TOKENS).aux_loss < 4  # from even routing to the least so
    layer = model.model.layers[1]
    layer.block_sparse_moe = tm.MoeBlock(layer.block_sparse_moe.block)
    with pytest.raises(ValueError, match=r"layers\.1\.block_sparse_moe was replaced"):
        model(TOKENS)
    with pytest.raises(ValueError, match="output_router_logits is not supported"):
        load(save_model(tmp_path / "other", "deepseek_v3"))(TOKENS, output_router_logits=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_routing(plain, reentrant):
    model = adapt(load(plain), target_modules=["q_proj"], **EXPERTS).train()
    with tm.record_routing(model) as routing:
        own = find_gradients(model)
    ids = (routing.ids + 1) % 4
    with tm.replay_routing(model, ids):
        want = find_gradients(model)
    assert not any(torch.equal(want[name], own[name]) for name in own)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with tm.replay_routing(model, ids), tm.record_routing(model) as again:
        torch.testing.assert_close(find_gradients(model), want, rtol=0, atol=0)
        late = model(TOKENS, labels=TOKENS).loss
    assert again.ids.shape[1] == 2 * TOKENS.shape[1]
    with pytest.raises(RuntimeError, match="backward must run within the same replay_routing"):
        late.backward()


def test_the_example_tracks_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(finetune, "topics", {"": " ".join(f"w{n * n % 61}" for n in range(32))})
    make_tokenizer().save_pretrained(folder := save_model(tmp_path / "model", "granitemoe"))
    options = ["--steps", "6", "--tokens", "16", "--passages", "1", "--compare"]
    losses = finetune.main([str(folder), "--output", str(tmp_path / "adapter"), *options])
    assert losses["twinmoe"][-1] < losses["twinmoe"][0] - 0.2
    np.testing.assert_allclose(losses["twinmoe"], losses["transformers"], 0.01)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
