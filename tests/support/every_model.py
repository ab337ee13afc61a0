"""A tiny model of each MoE type in the installed transformers."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from tests.support.small_dialects import DIALECTS, pack
from tests.support.small_models import read_model, write_model

_GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)


def _has_seam(model_type):
    folder = configuration_auto.model_type_to_module_name(model_type)
    files = Path(transformers.__path__[0], "models", folder).glob("modeling_*.py")
    return any(b"@use_experts_implementation" in file.read_bytes() for file in files)


MODEL_TYPES = sorted([*filter(_has_seam, _GENERATORS), "llama4", "llama4_text"])

# A config takes those that it has.
_SIZES = {
    4: "n_routed_experts num_experts num_local_experts moe_num_experts",
    2: """num_hidden_layers num_attention_heads num_key_value_heads num_experts_per_tok
        num_experts_per_token moe_k moe_topk top_k_experts linear_num_heads linear_num_key_heads
        linear_num_value_heads swa_num_attention_heads swa_num_key_value_heads o_groups
        index_n_heads hc_mult hc_count""",
    1: """n_shared_experts num_shared_experts n_group topk_group first_k_dense_replace
        bos_token_id n_groups""",
    0: "pad_token_id",
    None: "eos_token_id",
    16: """qk_rope_head_dim qk_nope_head_dim mamba_d_state ssm_state_size mamba_chunk_size
        chunk_size mamba_dt_rank""",
    32: """head_dim swa_head_dim v_head_dim q_lora_rank kv_lora_rank o_lora_rank
        index_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        router_hidden_size hc_lowrank hidden_size_per_layer_input mamba_head_dim mamba_d_head""",
    8: "mamba_num_heads mamba_n_heads",
    64: """vocab_size vocab_size_per_layer_input max_position_embeddings intermediate_size
        moe_intermediate_size dense_intermediate_size intermediate_size_mlp index_topk""",
    96: """shared_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size""",
    128: "hidden_size",
    0.08: "initializer_range",  # so that the experts weigh as much as the residual
    0.125: "attention_multiplier",  # Granite's default of 1 lets float16's rounding grow to 1%
    1.25: "swiglu_limit",  # so that it clamps
    1.5: "routed_scaling_factor",
}
_TOWER_SIZES = {
    1: "depth num_hidden_layers n_layers encoder_layers",
    2: "num_heads num_attention_heads num_key_value_heads encoder_attention_heads",
    32: """hidden_size intermediate_size d_model encoder_ffn_dim downsample_hidden_size output_dim
        projection_intermediate_size vision_output_dim projector_input_dim projector_output_dim
        mel_vocab_size projector_hidden_size merged_hidden_size mlp_dim vocab_size""",
    128: "out_hidden_size text_hidden_size",
}


def _rope(*sections, **others):
    base = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": base | others}


_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_OWN = {
    "cohere2_moe": {"logit_scale": 1.0},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "partial_rotary_factor": 0.5},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [64, 32], **_rope(12, 12, 8)},
    "gemma4": {"enable_moe_block": True, "global_head_dim": 32},
    "glm4v_moe": _rope(4, 6, 6, partial_rotary_factor=0.5),
    "glm5_next": {
        "qk_rope_head_dim": 0,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "mlp_layer_types": ["dense", "sparse"],
    },
    "gpt_oss": {"swiglu_limit": 7.0},  # which transformers would not read
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 48},
    "minimax_m3_vl": {"rotary_dim": 16},
    "qwen3_5_moe": _HYBRID,
    "qwen3_next": _HYBRID,
    "qwen4_exp": _HYBRID
    | {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 64,
        "indexer_compress_ratio": 2,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def _shrink(kind, sizes):
    """The settings of a config class, and of its towers."""
    own = {field.name for field in dataclasses.fields(kind)}
    settings = {key: size for size, keys in sizes.items() for key in keys.split() if key in own}
    for name, tower in kind.sub_configs.items():
        if tower is not transformers.AutoConfig and name != "text_config":
            settings[name] = _shrink(tower, _TOWER_SIZES)
    return settings


def make_config(model_type, **settings):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _OWN.get(model_type.removesuffix("_text"), {}) | settings
    if "text_config" not in kind.sub_configs:
        return kind(**_shrink(kind, _SIZES) | settings)
    text = _shrink(type(kind().text_config), _SIZES) | settings
    towers = _shrink(kind, _TOWER_SIZES)
    if model_type == "minimax_m3_vl":  # whose config names no class for its tower
        towers["vision_config"] = _shrink(type(kind().vision_config), _TOWER_SIZES)
    return kind(text_config=text, **towers)


def model_class(model_type):
    return getattr(transformers, _GENERATORS[model_type])


def save_any_model(folder, model_type, **settings):
    """In bfloat16, as transformers saves it, with nothing left at a value that hides it."""
    torch.manual_seed(0)
    config = make_config(model_type, **settings)
    model = model_class(model_type)._from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif re.search(r"(?<!dt_)bias$", name) or (tensor.ndim > 1 and not tensor.any()):
            tensor.normal_(0, 0.1)
        elif name.endswith("scale"):
            tensor.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return folder


def round_projections(folder):
    """Stores every matrix in int4 that compressed-tensors could. Gives the twin in float32."""
    config, tensors = read_model(folder)
    twin, settings = dict(tensors), DIALECTS["ct-int4"][0]().settings
    for name, plain in list(tensors.items()):
        is_matrix = name.endswith(".weight") and plain.ndim == 2 and plain.size
        # Inkling's router has a bias for only some of its rows, so no tool takes it for a layer.
        if is_matrix and plain.shape[1] % 32 == 0 and not re.search(r"llm\..*gate\.weight", name):
            groups = plain.astype(np.float32).reshape(len(plain), -1, 32)
            scales = (np.abs(groups).max(2) / 7 + 1e-3).astype(np.float16)
            codes = np.round(groups / scales[..., None]).astype(np.int64)
            twin[name] = (codes * scales[..., None]).astype(np.float32).reshape(plain.shape)
            del tensors[name]
            tensors[f"{name}_packed"] = pack(codes.reshape(plain.shape) + 8, 4)
            tensors[f"{name}_scale"] = scales
    write_model(folder, config | {"quantization_config": settings}, tensors)
    return write_model(folder.with_name(f"{folder.name}-twin"), config, twin)


def load_any_reference(folder):
    kind = model_class(read_model(folder)[0]["model_type"])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model
