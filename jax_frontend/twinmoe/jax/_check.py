"""JAX's part of `twinmoe check`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import jax
from twinmoe._weights import Block
from twinmoe.jax import _binding, moe_block
from twinmoe.jax._load import Target


class Runner(Target):
    """See `twinmoe._check.Runner`."""

    call = staticmethod(_binding.call)
    mode = "jit"

    def __init__(self, use_gpu: bool) -> None:
        self.on_gpu = use_gpu and jax.default_backend() == "gpu"
        super().__init__("cuda:0" if self.on_gpu else "cpu")
        self.device_name = self.device.device_kind if self.on_gpu else "CPU"

    def download(self, array: jax.Array) -> NDArray[np.float32]:
        return np.asarray(array).astype(np.float32, copy=False)

    def prepare(self, x: jax.Array, block: Block[jax.Array]) -> Callable[[], jax.Array]:
        compiled = jax.jit(moe_block)
        return lambda: compiled(x, block).block_until_ready()

    def release(self) -> None:
        """JAX keeps its pool for good, so it runs last."""
