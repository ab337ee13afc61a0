"""compressed-tensors, as llm-compressor writes it. Its packed int4 is our stored form already."""

import re

from twinmoe._checkpoints.config import Config
from twinmoe._checkpoints.dialects import unquantized
from twinmoe._checkpoints.sources import Finite, Matrix, read
from twinmoe._checkpoints.tensors import Tensors
from twinmoe._formats import FORMATS, MAX_WIDTH, count_groups
from twinmoe._packing import Stored
from twinmoe._specs import FLOAT_DTYPES, check_choice

# Activations keep their 16 bits, so what was calibrated for quantizing them goes unused.
_ACTIVATION_TENSORS = ("input_scale", "input_zero_point", "input_global_scale")


def _closeness(group: Config, module: str) -> int:
    """A target that names the module beats a pattern, which beats the module's class."""
    targets = group.strings("targets")
    if module in targets:
        return 3
    try:
        if any(re.match(target[3:], module) for target in targets if target.startswith("re:")):
            return 2
    except re.error as error:
        raise ValueError(f"{group.label('targets')} holds a bad pattern: {error}") from None
    return int(any(target.lower() == "linear" for target in targets))


def _find_group(settings: Config, module: str) -> Config:
    section = settings.section("config_groups")
    groups = [group for group in map(section.section, section.values) if "weights" in group]
    if len(groups) == 1:
        return groups[0]  # its targets may spell modules as they were before saving
    closest = max([1, *(_closeness(group, module) for group in groups)])
    groups = [group for group in groups if _closeness(group, module) == closest]
    if not groups or any(g.values["weights"] != groups[0].values["weights"] for g in groups):
        raise ValueError(
            f"{settings.label('config_groups')} must give {module} one scheme, not {len(groups)}"
        )
    return groups[0]


def _check_scheme(settings: Config, group: Config) -> None:
    if settings.values.get("sparsity_config"):
        settings.section("sparsity_config").choice("format", ("dense",))
    settings.refuse("moe_sparsity_config", "sparsity")
    group.refuse("output_activations", "quantized outputs")
    (group if "format" in group else settings).choice("format", ("pack-quantized",))
    weights = group.section("weights")
    weights.choice("type", ("int",), "int")
    bits = weights.integer("num_bits", 1, 64)
    check_choice(f"{weights.label('num_bits')} is not supported: it", bits, (4,))
    if not weights.flag("symmetric", True):
        raise ValueError(f"{weights.label('symmetric')} is false: zero points are not supported")
    # "weight" and "static" change only the order of calibration, not what is stored.
    if str(weights.values.get("actorder")).strip().lower() not in ("weight", "static"):
        weights.refuse("actorder", "act-order (g_idx)")


def _group_size(weights: Config) -> int | None:
    implied = "channel" if weights.values.get("group_size") == -1 else "group"
    if weights.choice("strategy", ("group", "channel"), implied) == "channel":
        return None
    size = weights.integer("group_size", 1, MAX_WIDTH)
    supported = [size for size in FORMATS["int4"].group_sizes if size]
    check_choice(f"{weights.label('group_size')} is not supported: it", size, supported)
    return size


def find_matrix(settings: Config, tensors: Tensors, module: str, shape: tuple[int, int]) -> Matrix:
    settings.refuse("transform_config", "a transform of the weights")
    if unquantized.holds(tensors, module):
        return unquantized.find_matrix(tensors, module, shape)
    group = _find_group(settings, module)
    _check_scheme(settings, group)
    group_size = _group_size(group.section("weights"))
    kind, (rows, columns) = FORMATS["int4"], shape
    codes = tensors.claim(
        f"{module}.weight_packed", (rows, columns // kind.per_element), kind.code_dtypes
    )
    scales = tensors.claim(
        f"{module}.weight_scale", (rows, count_groups(columns, group_size)), FLOAT_DTYPES
    )
    if f"{module}.weight_shape" in tensors.names:
        note = tensors.claim(f"{module}.weight_shape", (2,), ("int64", "int32"))
        if (noted := read(note).tolist()) != [rows, columns]:
            raise ValueError(f"{note.label} is {noted}, but the config implies {list(shape)}")
    tensors.claimed.update(f"{module}.{name}" for name in _ACTIVATION_TENSORS)
    return Matrix("int4", group_size, Stored(codes, Finite(scales)))
