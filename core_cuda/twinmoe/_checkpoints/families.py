"""The model families, as data: where each keeps its sizes, and how it routes."""

from dataclasses import dataclass

from twinmoe._checkpoints.config import Config


@dataclass(frozen=True, kw_only=True)
class Family:
    """A `*_key` names a config key. Where it is None, the Router's default applies.

    Attributes:
        experts_keys: the spellings of the number of routed experts.
        group_keys: the number of groups, and how many of them a token may choose from.
        shared_key: how many times wider than a routed expert the shared one is.
        router, selection_bias, shared: names within the block.
        topk_methods: the values of `topk_method` that mean this routing. The key is optional.
    """

    experts_keys: tuple[str, ...]
    intermediate_key: str = "moe_intermediate_size"
    renormalize_key: str | None = "norm_topk_prob"
    scaling_key: str | None = None
    group_keys: tuple[str, str] | None = None
    shared_key: str | None = None
    scoring: str = "softmax"
    topk_methods: tuple[str, ...] = ("greedy",)
    router: str = "gate.weight"
    selection_bias: str | None = None
    shared: str = "shared_experts"


_DEEPSEEK_V3 = Family(
    experts_keys=("n_routed_experts",),
    scaling_key="routed_scaling_factor",
    group_keys=("n_group", "topk_group"),
    shared_key="n_shared_experts",
    scoring="sigmoid",
    topk_methods=("noaux_tc",),
    selection_bias="gate.e_score_correction_bias",
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "glm4_moe": _DEEPSEEK_V3,
    "glm_moe_dsa": _DEEPSEEK_V3,
    "qwen3_moe": Family(experts_keys=("num_experts", "num_local_experts")),
    "mixtral": Family(
        experts_keys=("num_local_experts",),
        intermediate_key="intermediate_size",
        renormalize_key=None,
    ),
}

_REFUSED = {
    "qwen2_moe": "a gated shared expert",
    "gpt_oss": "expert biases and a clamped SwiGLU",
}

# Tools rename modules as they save, so these spellings are tried for every family.
MODEL_NAMES = ("model.", "language_model.model.", "model.language_model.", "")
BLOCK_NAMES = ("mlp", "block_sparse_moe")
PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def find_family(config: Config) -> Family:
    """Refuses a config that asks for more than the family's row describes."""
    name = config.word("model_type")
    if name in _REFUSED:
        raise ValueError(
            f"{config.label('model_type')} {name!r} is not supported: it has {_REFUSED[name]}"
        )
    family = FAMILIES[config.choice("model_type", FAMILIES)]
    config.choice("hidden_act", ("silu", "swish"), "silu")
    config.choice("scoring_func", (family.scoring,), family.scoring)
    config.choice("topk_method", family.topk_methods, family.topk_methods[0])
    config.refuse("swiglu_limit", "a clamped SwiGLU")
    return family
