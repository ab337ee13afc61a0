"""The config.json of each model."""

from typing import Any

Config = dict[str, Any]

_QWEN3_30B: Config = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
_GPT_OSS_20B: Config = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 201088,
    "quantization_config": {"quant_method": "mxfp4"},
}
# Replaces the sizes, to try the benchmark out.
TINY: Config = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 4096,
}


def _qwen3(format: str, inputs: Config | None = None, **weights: Any) -> Config:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*gate$"],
    }
    return _QWEN3_30B | {"quantization_config": settings}


_FP8 = {"type": "float", "num_bits": 8}
MODELS = {
    "qwen3-int4": _qwen3("pack-quantized", num_bits=4, strategy="group", group_size=128),
    "qwen3-fp8": _qwen3(
        "float-quantized",
        _FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
        **_FP8,
        strategy="block",
        block_structure=[128, 128],
    ),
    "qwen3-nvfp4": _qwen3(
        "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
    ),
    "gpt-oss-mxfp4": _GPT_OSS_20B,
}
# vLLM's own back ends that contend for the best on Hopper, by their names in --moe-backend.
RIVALS = {
    "qwen3-int4": ("marlin", "humming"),
    "qwen3-fp8": ("triton", "deep_gemm", "humming"),
    "qwen3-nvfp4": ("marlin", "humming"),
    "gpt-oss-mxfp4": ("triton", "marlin", "humming"),
}
