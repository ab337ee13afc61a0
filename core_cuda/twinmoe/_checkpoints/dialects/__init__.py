"""The ways checkpoints store a weight matrix, a module each."""

from collections.abc import Callable
from functools import partial

from twinmoe._checkpoints.config import Config
from twinmoe._checkpoints.dialects import compressed_tensors, unquantized
from twinmoe._checkpoints.sources import Matrix
from twinmoe._checkpoints.tensors import Tensors

Shape = tuple[int, int]
# Takes a module's name and its [N, K], and claims the tensors that make up its weight.
FindMatrix = Callable[[str, Shape], Matrix]

# By `quant_method`. Each takes the quantization config and the tensors, then acts as FindMatrix.
DIALECTS: dict[str, Callable[[Config, Tensors, str, Shape], Matrix]] = {
    "compressed-tensors": compressed_tensors.find_matrix,
}


def choose_dialect(tensors: Tensors, *configs: Config) -> FindMatrix:
    """Follows the first of the configs that describes a quantization."""
    for config in configs:
        if "quantization_config" in config:
            settings = config.section("quantization_config")
            return partial(DIALECTS[settings.choice("quant_method", DIALECTS)], settings, tensors)
    return partial(unquantized.find_undeclared, configs[0], tensors)
