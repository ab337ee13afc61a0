"""examples/tunix_qwen3.py in the real Tunix, which `pip install google-tunix` brings."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tests.support import oracle
from tests.support.jax_cases import default_device  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def models(tmp_path, device):
    """The checkpoint, Tunix's config of it, and the torch model."""
    pytest.importorskip("tunix")
    from examples.tunix_qwen3 import ModelConfig
    from tests.support.pretrained import load
    from tests.support.small_models import quantize_model, save_model

    settings = {"mlp_only_layers": [], "num_attention_heads": 4, "head_dim": 32}
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}  # Tunix's only one
    quantize_model(folder := save_model(tmp_path / "model", "qwen3_moe", **settings), "ct-int4")
    reference = load(folder, device_map=device)
    heads = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 32}
    sizes = {"num_layers": 2, "vocab_size": 64, "embed_dim": 128, "hidden_dim": 64, **heads}
    config = ModelConfig(
        **sizes,
        rope_theta=1_000_000,
        norm_eps=reference.config.rms_norm_eps,
        num_experts=4,
        num_experts_per_tok=2,
        dtype=jnp.float16,
    )
    return folder, config, reference


def test_its_sampler_gives_the_torch_models_tokens(models, device):
    import tunix

    from examples.tunix_qwen3 import load_model
    from tests.support.small_models import make_tokenizer

    folder, config, reference = models
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "w1"
    cache = tunix.CacheConfig(cache_size=32, num_layers=2, num_kv_heads=2, head_dim=32)
    model = load_model(folder, config)
    model.num_embed = 64  # which the sampler needs to return logits, and Tunix's Qwen3 lacks
    sampler = tunix.Sampler(model, tokenizer, cache)
    prompts = ["w5 w9 w33 w12", "w40 w7 w3 w21"]  # padding gives NaN in Tunix's float16 attention
    output = sampler(prompts, max_generation_steps=6, return_logits=True)
    for prompt, tokens, logits in zip(prompts, output.tokens, output.logits, strict=True):
        start = tokenizer(prompt).input_ids
        assert len(tokens) == 6
        with torch.no_grad():
            ids = torch.tensor([start + tokens.tolist()], device=device)
            want = reference(ids).logits[0, len(start) - 1 : -1].float().cpu().numpy()
        assert oracle.relative_error(np.asarray(logits), want, axis=-1).max() < 0.01
        assert tokens.tolist() == want.argmax(-1).tolist()

    sampler = tunix.Sampler(
        load_model(folder, replace(config, dtype=jnp.bfloat16)), tokenizer, cache
    )
    padded = sampler(prompts, max_generation_steps=2, max_prompt_length=8)
    assert [each.tolist() for each in padded.tokens] == [
        each[:2].tolist() for each in output.tokens
    ]


def test_its_trainer_fits_a_lora_on_the_experts(models, device):
    import optax
    from flax import nnx
    from tunix.sft import peft_trainer, utils

    from examples.tunix_qwen3 import add_lora, load_model
    from tests.support.small_models import TOKENS

    folder, config, reference = models
    model = add_lora(load_model(folder, replace(config, dtype=jnp.bfloat16)), 8, nnx.Rngs(0))
    mask = jnp.ones(TOKENS.shape, bool)
    batch = {
        "input_tokens": jnp.asarray(TOKENS.numpy()),
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }
    settings = peft_trainer.TrainingConfig(eval_every_n_steps=100, max_steps=8)
    trainer = peft_trainer.PeftTrainer(model, optax.adam(1e-2), settings)
    measure, frozen = nnx.jit(trainer.loss_fn), np.asarray(model.layers[0].attn.q_proj.w[...])
    before = float(measure(model, **batch))
    want = reference(TOKENS.to(device), labels=TOKENS.to(device)).loss.item()
    assert before == pytest.approx(want, 0.01)
    trainer.train([batch] * 8)
    assert float(measure(model, **batch)) < before / 2
    np.testing.assert_array_equal(model.layers[0].attn.q_proj.w[...], frozen)
