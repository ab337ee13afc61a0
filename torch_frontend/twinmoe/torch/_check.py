"""torch's part of `twinmoe check`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import torch
from twinmoe._weights import Block
from twinmoe.torch import _binding, moe_block
from twinmoe.torch._load import Target


class Runner(Target):
    """See `twinmoe._check.Runner`."""

    call = staticmethod(_binding.call)
    mode = "eager"  # torch.compile would need a C++ compiler

    def __init__(self, use_gpu: bool) -> None:
        self.on_gpu = use_gpu and torch.cuda.is_available()
        super().__init__("cuda:0" if self.on_gpu else "cpu")
        self.device_name = torch.cuda.get_device_name(0) if self.on_gpu else "CPU"

    def download(self, array: torch.Tensor) -> NDArray[np.float32]:
        return array.cpu().float().numpy()

    def prepare(self, x: torch.Tensor, block: Block[torch.Tensor]) -> Callable[[], torch.Tensor]:
        def run() -> torch.Tensor:
            y = moe_block(x, block)
            if self.on_gpu:
                torch.cuda.synchronize(self.device)
            return y

        return run

    def release(self) -> None:
        torch.cuda.empty_cache()
