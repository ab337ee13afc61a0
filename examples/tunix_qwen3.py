"""Tunix's own Qwen3 MoE model from a quantized checkpoint, with twinmoe's layers for its experts.

    config = dataclasses.replace(ModelConfig.qwen3_30b_a3b(), dtype=jnp.bfloat16)
    sampler = tunix.Sampler(load_model(path, config), tokenizer, cache_config)
    PeftTrainer(add_lora(model, 16, nnx.Rngs(0)), optimizer, training_config).train(batches)

The other weights become ordinary parameters, in `config.param_dtype`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import transformers
from flax import nnx
from tunix.models.qwen3.model import ModelConfig, Qwen3

import twinmoe.jax as tm
from twinmoe.jax.nnx import MoeBlock

_RENAMED = {"attn": "self_attn", "embedder": "embed_tokens", "final_norm": "norm"}


def load_model(path: str, config: ModelConfig, **options: Any) -> Qwen3:
    """`config.dtype` should be bfloat16. `options` are those of `load_block`."""
    hub = {key: options[key] for key in ("revision", "token", "cache_dir") if key in options}
    rope = transformers.AutoConfig.from_pretrained(path, **hub).rope_parameters
    if (rope["rope_type"], rope["rope_theta"]) != ("default", 1e6):
        raise ValueError(f"Tunix 0.1.7 always rotates by a rope_theta of 10^6, not by {rope}")
    model = nnx.eval_shape(lambda: Qwen3(config, rngs=nnx.Rngs(0)))
    for index, layer in enumerate(model.layers):
        layer.mlp = MoeBlock(tm.load_block(path, index, **options))
    for (*keys, _), parameter in nnx.to_flat_state(nnx.variables(model, nnx.Param)):
        module = ".".join(_RENAMED.get(str(key), str(key)) for key in keys)
        name = module if module == "lm_head" else f"model.{module}"
        weight = tm.load_tensor(path, f"{name}.weight", **hub)
        like = parameter.get_value()
        weight = weight if module == "embed_tokens" else weight.T  # Tunix has the inputs first
        parameter.set_value(weight.reshape(like.shape).astype(like.dtype))
    return model


def add_lora(model: Qwen3, rank: int, rngs: nnx.Rngs) -> Qwen3:
    """On every expert's three projections. Tunix then trains these alone."""
    for layer in model.layers:
        experts, arrays = layer.mlp.block.experts, dict[str, Any]()
        count, sizes = experts.num_experts, (experts.hidden_size, experts.intermediate_size)
        for name, (inputs, outputs) in ("gate", sizes), ("up", sizes), ("down", sizes[::-1]):
            arrays[f"{name}_a"] = jax.random.normal(rngs(), (count, rank, inputs)) * inputs**-0.5
            arrays[f"{name}_b"] = jnp.zeros((count, outputs, rank))
        layer.mlp.set_lora(tm.Lora(**arrays))
    return model
