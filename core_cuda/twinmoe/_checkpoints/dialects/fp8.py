"""FP8 as DeepSeek stores it: in blocks, or without a block size, with one scale a matrix."""

from twinmoe._checkpoints.config import Config
from twinmoe._checkpoints.matrix import Matrix, Shape
from twinmoe._checkpoints.minifloats import find_fp8, read_block
from twinmoe._checkpoints.tensors import Tensors


def find_matrix(settings: Config, tensors: Tensors, module: str, shape: Shape | None) -> Matrix:
    settings.choice("fmt", ("e4m3",), "e4m3")
    e8m0 = settings.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
    key = "weight_block_size"
    block = read_block(settings, key) if key in settings else (None, None)
    # Both multiply, despite the name.
    scale = "weight_scale" if f"{module}.weight_scale" in tensors.names else "weight_scale_inv"
    return find_fp8(tensors, module, shape, scale, block, e8m0)
