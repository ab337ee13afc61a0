"""The launches that a call would make on a GPU, found without that GPU or any weights."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from twinmoe import _native
from twinmoe._declare import Op, Option
from twinmoe._specs import Spec


class Gpu(NamedTuple):
    """See `gpu::Device` in csrc/common/device.h."""

    sms: int
    major: int
    shared_per_sm: int
    shared_per_block: int
    has_wgmma: bool


def describe_gpu(sms: int, major: int, shared_kib: int) -> Gpu:
    """The driver keeps 1 KiB of each thread block's shared memory."""
    return Gpu(sms, major, shared_kib << 10, (shared_kib - 1) << 10, has_wgmma=major == 9)


GPUS = {
    "a100": describe_gpu(108, 8, 164),
    "rtx3090": describe_gpu(82, 8, 100),
    "l4": describe_gpu(58, 8, 100),
    "l40s": describe_gpu(142, 8, 100),
    "rtx4090": describe_gpu(128, 8, 100),
    "h20": describe_gpu(78, 9, 228),
    "h100": describe_gpu(132, 9, 228),
    "h100-pcie": describe_gpu(114, 9, 228),
    "h200": describe_gpu(132, 9, 228),
    "b200": describe_gpu(148, 10, 228),
    "rtx5090": describe_gpu(170, 12, 100),
}


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The last five fields are a GEMM's.

    Attributes:
        kernel: for a GEMM, the name of its variant.
        cluster: the thread blocks along the grid's y that form one.
        waits_for: what of the previous kernel it needs, where launches overlap: "all" before it
            starts, its "inputs" after it has fetched weights, its "outputs", or "nothing".
        block_rows: the most rows of one expert that share a pass over its weights.
        split_k: the pipelines that share each tile.
        stream_k: whether the tiles of a partial last wave may be shared.
        combines: whether it also sums the token's rows.
    """

    kernel: str
    grid: list[int]
    threads: int
    cluster: int
    shared_bytes: int
    waits_for: str
    block_rows: int | None = None
    stages: int | None = None
    split_k: int = 1
    stream_k: bool = False
    combines: bool = False


@dataclass
class Explainer:
    """A `Call` that notes each op's launches. It takes anything with a shape and a dtype."""

    gpu: Gpu
    launches: list[Launch] = field(default_factory=list)

    def __call__(
        self, op: Op, operands: tuple[Any, ...], options: tuple[Option, ...], /
    ) -> tuple[Spec, ...]:
        specs = [None if a is None else Spec(tuple(a.shape), str(a.dtype)) for a in operands]
        plan = op.plan(specs, options)
        self.launches += [Launch(**each) for each in json.loads(plan.native.explain(*self.gpu))]
        return plan.results


def list_variants() -> dict[str, tuple[str, ...]]:
    """The GEMM variants' names, each with the dtypes of activations that it is compiled for."""
    return {
        row["name"]: ("bfloat16", "float16")[: 1 + row["float16"]]
        for row in json.loads(_native.variants())
    }
