"""Describes a layer's router."""

from twinmoe._checkpoints.config import Config
from twinmoe._checkpoints.families import Family
from twinmoe._checkpoints.sources import Source
from twinmoe._checkpoints.tensors import Tensors
from twinmoe._ops.layer import MAX_TOP_K
from twinmoe._specs import FLOAT_DTYPES
from twinmoe._weights import Router


def _find_groups(config: Config, count: int) -> tuple[int, int]:
    groups = config.integer("n_group", 1, count)
    if count % groups:
        raise ValueError(f"{config.label('n_group')} must divide the {count} experts, not {groups}")
    return groups, config.integer("topk_group", 1, groups)


def find_router(
    config: Config, family: Family, tensors: Tensors, prefix: str, count: int
) -> Router[Source]:
    def claim(name: str, *shape: int) -> Source:
        return tensors.claim(f"{prefix}.{name}", shape, FLOAT_DTYPES)

    methods, renormalize = family.topk_methods, family.renormalize
    if isinstance(renormalize, str):  # transformers may save a null, and takes it as false
        renormalize = config.flag(renormalize, False if renormalize in config.values else None)
    group_scoring = methods[config.choice("topk_method", methods, next(iter(methods)))]
    groups, top_groups = _find_groups(config, count) if group_scoring else (1, 1)
    candidates = min(count // groups * top_groups, MAX_TOP_K)
    weight = max(family.routers, key=lambda name: f"{prefix}.{name}" in tensors.names)
    return Router(
        weight=claim(weight, count, config.width("hidden_size")),
        top_k=config.integer("num_experts_per_tok", 1, candidates),
        scoring=family.scoring,
        bias=claim(family.router_bias, count) if family.router_bias else None,
        selection_bias=claim(family.selection_bias, count) if family.selection_bias else None,
        num_groups=groups,
        top_groups=top_groups,
        group_scoring=group_scoring or Router.group_scoring,
        renormalize=renormalize,
        scaling_factor=config.number(family.scaling_key) if family.scaling_key else 1.0,
    )
