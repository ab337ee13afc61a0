"""examples/jax_generate.py against torch's `from_pretrained`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

import twinmoe.torch
from examples import jax_generate as example
from tests.support import harness, oracle
from tests.support.jax_cases import default_device  # noqa: F401
from tests.support.pretrained import load, modules_of
from tests.support.small_models import TOKENS, quantize_model, read_model, save_model, write_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUANTIZE = {"quantize": "int4", "group_size": 32}
COMMON = {"num_attention_heads": 4, "rms_norm_eps": 1e-3}
MODELS = {
    "qwen3_moe": {"mlp_only_layers": [], "head_dim": 64, "attention_bias": True},
    "mixtral": {"sliding_window": 4},
    "granitemoe": {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
}


def save(folder, model_type):
    """Gives the options to load it with. Qwen is quantized throughout, the others on loading."""
    save_model(folder, model_type, **COMMON | MODELS[model_type])
    config, tensors = read_model(folder)
    random = np.random.default_rng(0)
    for name in [name for name in tensors if "norm" in name]:  # which start as ones
        tensors[name] = random.uniform(0.5, 1.5, tensors[name].shape).astype(tensors[name].dtype)
    write_model(folder, config, tensors)
    if model_type != "qwen3_moe":
        return QUANTIZE
    quantize_model(folder, "ct-int4")
    return {}


def run_torch(model, tokens):
    """The logits, and each MoE layer's input and output."""
    get, seen = harness.Torch(model.device.type).get, []
    for module in modules_of(model, twinmoe.torch.MoeBlock).values():
        module.register_forward_hook(lambda _, x, y: seen.append((get(x[0]), get(y))))
    with torch.no_grad():
        return get(model(tokens.to(model.device)).logits.float()), seen


def run_jax(config, weights, tokens, prompt):
    """The logits after the first `prompt` tokens, and after each further one."""
    cache, logits, length = example.make_cache(config, weights, *tokens.shape), [], tokens.shape[1]
    for start, end in zip([None, *range(prompt, length)], range(prompt, length + 1), strict=True):
        step, cache = example.forward(
            config, weights, jnp.array(tokens[:, start:end]), cache, start
        )
        logits.append(step)
    return np.stack(logits, 1)


def assert_same_layers(weights, seen):
    inputs, outputs = map(np.stack, zip(*seen, strict=True))
    got = jax.lax.map(lambda entry: example.mix_experts(*entry), (weights["layers"], inputs))
    harness.assert_same_bits(np.asarray(got), outputs)


@pytest.mark.parametrize("model_type", MODELS)
def test_it_is_the_torch_model(tmp_path, device, model_type):
    options = save(tmp_path / "model", model_type)
    want, seen = run_torch(load(tmp_path / "model", device_map=device, **options), TOKENS)
    config, weights = example.load(tmp_path / "model", dtype="float16", **options)
    prompt = 5 if model_type == "mixtral" else 8  # decoding compiles again, so one model tries it
    logits = run_jax(config, weights, TOKENS.numpy(), prompt)
    assert oracle.relative_error(logits, want[:, prompt - 1 :], axis=-1).max() < 0.01
    assert_same_layers(weights, seen)


def test_a_gpus_attention_is_asked_for_the_same(tmp_path, monkeypatch):
    attention = jax.nn.dot_product_attention

    def without_cudnn(*arrays, implementation, **options):
        return attention(*(a.astype("float32") for a in arrays), **options).astype("float16")

    monkeypatch.setattr(jax.nn, "dot_product_attention", without_cudnn)
    config, weights = example.load(tmp_path, dtype="float16", **save(tmp_path, "mixtral"))
    got, want = (
        run_jax(config._replace(on_gpu=on_gpu), weights, TOKENS.numpy(), prompt=8)
        for on_gpu in (True, False)
    )
    assert oracle.relative_error(got, want, axis=-1).max() < 0.01


def test_on_a_mesh(tmp_path):
    options, tokens = save(tmp_path, "mixtral"), TOKENS.numpy()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("ep", "tp"))
    want, _ = run_torch(load(tmp_path, **options), TOKENS)
    logits = run_jax(*example.load(tmp_path, mesh, "float16", **options), tokens, prompt=8)
    assert oracle.relative_error(logits, want[:, 7:], axis=-1).max() < 0.01


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gpt_oss", {}, "model_type 'gpt_oss'"),
        ("qwen3_moe", {}, "layer 0 is dense"),
        ("mixtral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type"),
    ],
)
def test_other_models_are_refused(tmp_path, model_type, settings, message):
    with pytest.raises(ValueError, match=message):
        example.load(save_model(tmp_path, model_type, **settings))


@pytest.mark.slow
def test_granite_answers(device, capsys):
    example.main([GRANITE, "What is the capital of France?", "--quantize=int4", "--group-size=32"])
    assert "Paris" in capsys.readouterr().out


@pytest.mark.slow
def test_granite_is_the_torch_model(device):
    tokenizer = example.transformers.AutoTokenizer.from_pretrained(GRANITE)
    tokens = tokenizer("The capital of France is Paris, and that of", return_tensors="pt").input_ids
    want, seen = run_torch(load(GRANITE, device_map=device, **QUANTIZE), tokens)
    config, weights = example.load(GRANITE, dtype="float16", **QUANTIZE)
    logits = run_jax(config, weights, tokens.numpy(), prompt=5)
    errors = oracle.relative_error(logits, want[:, 4:], axis=-1)
    print(f"\nthe logits differ by {np.median(errors):.4f}, and at most {errors.max():.4f}")
    assert (logits.argmax(-1) == want[:, 4:].argmax(-1)).all()
    assert np.median(errors) < 0.01  # among 24 layers, rounding flips some near tie of a router
    assert_same_layers(weights, seen)
