"""Plain weights: a whole checkpoint of them, or the modules that a quantizer left alone."""

from twinmoe._checkpoints.config import Config
from twinmoe._checkpoints.sources import Matrix
from twinmoe._checkpoints.tensors import Tensors
from twinmoe._packing import Stored
from twinmoe._specs import FLOAT_DTYPES


def holds(tensors: Tensors, module: str) -> bool:
    """The tensors are a safer guide than the exclusion lists, whose syntax differs by tool."""
    name = f"{module}.weight"
    return name in tensors.names and tensors.find(name).spec.dtype in FLOAT_DTYPES


def find_matrix(tensors: Tensors, module: str, shape: tuple[int, int]) -> Matrix:
    weight = tensors.claim(f"{module}.weight", shape, FLOAT_DTYPES)
    return Matrix("unquantized", None, Stored(weight, None))


def find_undeclared(
    config: Config, tensors: Tensors, module: str, shape: tuple[int, int]
) -> Matrix:
    """For a checkpoint whose config describes no quantization."""
    if not holds(tensors, module) and any(n.startswith(f"{module}.") for n in tensors.names):
        raise ValueError(
            f"{config.label('quantization_config')} is missing, but {module} has no plain weight"
        )
    return find_matrix(tensors, module, shape)
