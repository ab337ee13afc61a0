"""What is timed, and the least time that it could take."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

# Measured on an H100 80GB HBM3 with a bare read kernel and with cuBLAS.
BYTES_PER_SECOND = 3.1e12
FLOP_PER_SECOND = 800e12

TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
LINEAR_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
ROUTINGS = ("uniform", "zipf", "same")

# An operand's copies fill this between them: ten times an H100's L2.
ROTATED_BYTES = 500e6
MOST_COPIES = 64

# Bytes of a code, and of what a group of codes shares. A 128 x 128 block's one scale is negligible.
FORMAT_BYTES = {
    "int4": (0.5, 2.0),
    "int4_asym": (0.5, 2.5),
    "nvfp4": (0.5, 1.0),
    "mxfp4": (0.5, 1.0),
    "int8": (1.0, 2.0),
    "fp8_block": (1.0, 0.0),
    "unquantized": (2.0, 0.0),
}


def _bytes_per_weight(format: str, group_size: int) -> float:
    per_code, per_group = FORMAT_BYTES[format]
    return per_code + per_group / group_size


def least_us(moved_bytes: float, products: int = 0) -> float:
    return 1e6 * max(moved_bytes / BYTES_PER_SECOND, 2 * products / FLOP_PER_SECOND)


def count_copies(operand_bytes: float) -> int:
    return min(math.ceil(ROTATED_BYTES / operand_bytes), MOST_COPIES)


@dataclass(frozen=True)
class Case:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: str
    group_size: int
    biased: bool = False
    hidden_act: Literal["silu", "swiglu_oai"] = "silu"
    clamp: float | None = None

    @property
    def plain(self) -> bool:
        return not self.biased and self.hidden_act == "silu" and self.clamp is None

    def floor_us(self, tokens: int, touched_experts: float) -> float:
        weights = 3 * self.hidden * self.intermediate
        expert_bytes = weights * _bytes_per_weight(self.format, self.group_size)
        moved = touched_experts * expert_bytes + 2 * 2 * tokens * self.hidden
        return least_us(moved, weights * tokens * self.top_k)

    def expected_floor_us(self, tokens: int) -> float:
        """With uniform routing."""
        untouched = (1 - self.top_k / self.experts) ** tokens
        return self.floor_us(tokens, self.experts * (1 - untouched))


@dataclass(frozen=True)
class LinearCase:
    inputs: int
    outputs: int
    format: str
    group_size: int

    @property
    def weight_bytes(self) -> float:
        return self.inputs * self.outputs * _bytes_per_weight(self.format, self.group_size)

    @property
    def copies(self) -> int:
        return count_copies(self.weight_bytes)

    def floor_us(self, tokens: int) -> float:
        moved = self.weight_bytes + 2 * tokens * (self.inputs + self.outputs)
        return least_us(moved, self.inputs * self.outputs * tokens)


AnyCase = Case | LinearCase

# The yardstick, on which twinmoe is compared with its peers.
CASES = {
    "qwen3-30b-int4": Case(128, 8, 2048, 768, "int4", 128),
    "qwen3-30b-nvfp4": Case(128, 8, 2048, 768, "nvfp4", 16),
    "qwen3-30b-fp8": Case(128, 8, 2048, 768, "fp8_block", 128),
    "kimi-k2-int4": Case(384, 8, 7168, 2048, "int4", 32),
    "glm-5-nvfp4": Case(256, 8, 6144, 2048, "nvfp4", 16),
    "deepseek-v3-tp8-awq": Case(256, 8, 7168, 256, "int4_asym", 128),
    "mixtral-awq": Case(8, 2, 4096, 14336, "int4_asym", 128),
    "qwen1.5-moe-int4": Case(60, 4, 2048, 1408, "int4", 128),
}
# Other shapes and formats, which show a launch policy that only suits the yardstick.
OTHER_CASES = {
    "gpt-oss-20b-mxfp4": Case(32, 4, 2880, 2880, "mxfp4", 32, True, "swiglu_oai", clamp=7.0),
    "qwen3-next-fp8": Case(512, 10, 2048, 512, "fp8_block", 128),
    "olmoe-int8": Case(64, 8, 2048, 1024, "int8", 128),
    "glm-4.5-air-awq": Case(128, 8, 4096, 1408, "int4_asym", 32),
}
# One rank's share of layers that are served in large batches, in the formats of the 8-bit peers.
PREFILL_CASES = {
    "deepseek-ep8-fp8": Case(32, 8, 7168, 2048, "fp8_block", 128),
    "deepseek-ep8-int4": Case(32, 8, 7168, 2048, "int4", 128),
    "mixtral-int4": Case(8, 2, 4096, 14336, "int4", 128),
    "deepseek-tp8-fp8": Case(256, 8, 7168, 256, "fp8_block", 128),
    "qwen3-next-tp2-fp8": Case(512, 10, 2048, 256, "fp8_block", 128),
    "qwen3-30b-fp8": CASES["qwen3-30b-fp8"],
    "qwen3-30b-int4": CASES["qwen3-30b-int4"],
    "qwen3-30b-bf16": Case(128, 8, 2048, 768, "unquantized", 128),
    "gpt-oss-mxfp4": Case(128, 4, 2880, 2880, "mxfp4", 32, True, "swiglu_oai", clamp=7.0),
}
CASE_SETS = {"yardstick": CASES, "others": OTHER_CASES, "prefill": PREFILL_CASES}
LAYER_CASES = CASES | OTHER_CASES | PREFILL_CASES
LINEAR_CASES = {
    "4096x4096-int4": LinearCase(4096, 4096, "int4", 128),
    "7168x18432-int4": LinearCase(7168, 18432, "int4", 128),
}


@dataclass(frozen=True)
class Settings:
    """What holds for every case of a run. The command's flags describe most fields.

    Attributes:
        compiled: whether the contenders' caches on disk are known to be full.
        command: that repeats the run, for the results.
    """

    tokens: tuple[int, ...] = TOKENS
    dtype: str = "bfloat16"
    routing: str = "uniform"
    batch_invariant: bool = False
    check: bool = False
    host_time: bool = False
    peers: Path | None = None
    timeout: float = 120
    device: str = "cuda"
    activations: str | None = None
    rounds: int = 1
    compiled: bool = False
    command: str = field(default="", compare=False)
