"""Describes one MoE layer from the config and the tensors' headers."""

from dataclasses import dataclass, replace

from twinmoe._checkpoints.config import Config, read_config
from twinmoe._checkpoints.dialects import FindMatrix, choose_dialect
from twinmoe._checkpoints.families import Family, find_family
from twinmoe._checkpoints.files import Location, open_files
from twinmoe._checkpoints.names import find_block, find_projections, refuse_unclaimed
from twinmoe._checkpoints.sources import Finite, Matrix, Source
from twinmoe._checkpoints.tensors import Tensors
from twinmoe._formats import MAX_EXPERTS, MAX_WIDTH
from twinmoe._ops.layer import MAX_TOP_K
from twinmoe._specs import FLOAT_DTYPES
from twinmoe._weights import Router


@dataclass(frozen=True)
class StoredExperts:
    """`matrices` holds gate, up and down for each expert, all stored alike."""

    matrices: list[tuple[Matrix, Matrix, Matrix]]
    hidden_size: int
    intermediate_size: int


@dataclass(frozen=True)
class StoredLayer:
    index: int
    router: Router[Source]
    experts: StoredExperts
    shared: StoredExperts | None


def _count_experts(config: Config, family: Family) -> int:
    keys = [key for key in family.experts_keys if key in config] or family.experts_keys[:1]
    count, *others = {config.integer(key, 1, MAX_EXPERTS) for key in keys}
    if others:
        raise ValueError(f"{config.label(' and '.join(keys))} disagree")
    return count


def _find_router(config: Config, family: Family, tensors: Tensors, prefix: str) -> Router[Source]:
    count = _count_experts(config, family)
    groups = top_groups = 1
    if family.group_keys:
        groups_key, top_groups_key = family.group_keys
        groups = config.integer(groups_key, 1, count)
        if count % groups:
            raise ValueError(
                f"{config.label(groups_key)} must divide the {count} experts, not {groups}"
            )
        top_groups = config.integer(top_groups_key, 1, groups)

    def claim(name: str, *shape: int) -> Source:
        return Finite(tensors.claim(f"{prefix}.{name}", shape, FLOAT_DTYPES))

    candidates = min(count // groups * top_groups, MAX_TOP_K)
    router = Router(
        weight=claim(family.router, count, config.width("hidden_size")),
        selection_bias=claim(family.selection_bias, count) if family.selection_bias else None,
        top_k=config.integer("num_experts_per_tok", 1, candidates),
        scoring=family.scoring,
        num_groups=groups,
        top_groups=top_groups,
    )
    if family.renormalize_key:
        router = replace(router, renormalize=config.flag(family.renormalize_key))
    if family.scaling_key:
        router = replace(router, scaling_factor=config.number(family.scaling_key))
    return router


def _check_alike(matrix: Matrix, model: Matrix, same_shape: bool) -> None:
    if (matrix.format, matrix.group_size) != (model.format, model.group_size):
        raise ValueError(
            f"{matrix.stored.codes.label} is {matrix.format} with group size {matrix.group_size}, "
            f"but others are {model.format} with {model.group_size}; mixing is not supported"
        )
    for source, other in zip(matrix.stored, model.stored, strict=True):
        if same_shape and source and other and source.spec != other.spec:
            raise ValueError(
                f"{source.label} is {source.spec.dtype}, but others are {other.spec.dtype}; "
                "mixing is not supported"
            )


def _find_experts(
    find_matrix: FindMatrix, names: list[str], modules: list[str], hidden: int, intermediate: int
) -> StoredExperts:
    gate_name, up_name, down_name = find_projections(names, modules[0])
    matrices = [
        (
            find_matrix(f"{module}.{gate_name}", (intermediate, hidden)),
            find_matrix(f"{module}.{up_name}", (intermediate, hidden)),
            find_matrix(f"{module}.{down_name}", (hidden, intermediate)),
        )
        for module in modules
    ]
    first_gate, _, first_down = matrices[0]
    _check_alike(first_down, first_gate, same_shape=False)
    for gate, up, down in matrices:
        for matrix, model in (gate, first_gate), (up, first_gate), (down, first_down):
            _check_alike(matrix, model, same_shape=True)
    return StoredExperts(matrices, hidden, intermediate)


def find_layer(path: Location, layer: int | None, rank: int = 0, world: int = 1) -> StoredLayer:
    """`layer=None` is the first MoE layer. Other ranks' experts are never opened."""
    files = open_files(path)
    outer = read_config(files, "config.json")
    config = outer.section("text_config") if "text_config" in outer else outer
    family = find_family(config)
    count = _count_experts(config, family)
    if count % world:
        raise ValueError(f"shard's world size must divide the {count} experts, not {world}")
    hidden, intermediate = config.width("hidden_size"), config.width(family.intermediate_key)

    tensors = Tensors(files)
    find_matrix = choose_dialect(tensors, config, outer)
    layer, prefix = find_block(tensors, layer)
    names = [name for name in tensors.names if name.startswith(f"{prefix}.")]
    if any(name.startswith(f"{prefix}.experts.gate_up_proj") for name in names):
        raise ValueError(f"{files.name}: experts stacked in {prefix}.experts are not supported")
    router = _find_router(config, family, tensors, prefix)

    modules = [f"{prefix}.experts.{expert}" for expert in range(count)]
    mine = modules[rank * count // world : (rank + 1) * count // world]
    experts = _find_experts(find_matrix, names, mine, hidden, intermediate)

    shared, module = None, f"{prefix}.{family.shared}"
    default = None if any(name.startswith(f"{module}.") for name in names) else 0
    if family.shared_key and (
        factor := config.integer(family.shared_key, 0, MAX_WIDTH // intermediate, default)
    ):
        shared = _find_experts(find_matrix, names, [module], hidden, factor * intermediate)

    elsewhere = tuple(f"{module}." for module in set(modules).difference(mine))
    refuse_unclaimed(tensors, [name for name in names if not name.startswith(elsewhere)])
    return StoredLayer(layer, router, experts, shared)
