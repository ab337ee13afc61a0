"""vLLM 0.33's kernel libraries, and what the peers that use them share."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bench.contenders.registry import VLLM_LIBRARIES, find_vllm


@cache
def load(peers: Path | None) -> None:
    """Registers `torch.ops._C` and `torch.ops._moe_C`."""
    folder = find_vllm(peers)
    if folder is None:
        raise FileNotFoundError(f"found no folder with {' and '.join(VLLM_LIBRARIES)}")
    for name in VLLM_LIBRARIES:
        torch.ops.load_library(str(folder / name))  # type: ignore[no-untyped-call]


class Fp8(NamedTuple):
    codes: Tensor
    scales: Tensor


def empty_fp8(like: Tensor, rows: int, columns: int, group_size: int) -> Fp8:
    return Fp8(
        like.new_empty(rows, columns, dtype=torch.float8_e4m3fn),
        like.new_empty(rows, columns // group_size, dtype=torch.float32),
    )


class Blocks(NamedTuple):
    """Rows sorted by expert and padded to whole blocks, under the names that Humming takes."""

    sorted_ids: Tensor
    expert_ids: Tensor
    num_tokens_padded: Tensor


def sort_into_blocks(ids: Tensor, experts: int, block_rows: int) -> Blocks:
    rows = ids.numel()
    capacity = rows + min(rows, experts) * (block_rows - 1)
    blocks = Blocks(
        ids.new_empty(capacity),
        ids.new_empty((capacity + block_rows - 1) // block_rows),
        ids.new_empty(1),
    )
    torch.ops._moe_C.moe_align_block_size(ids, experts, block_rows, *blocks, None, None)
    return blocks
