"""The ranks of the fused mode as streams of one process, each on its share of a GPU's SMs.

They wait for each other, so their streams must not share a queue: CUDA_DEVICE_MAX_CONNECTIONS has
to be 32 before CUDA starts.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import twinmoe.torch as tm
from bench.suites.kernels.lone_rank import LoneRank
from twinmoe import _expert_parallel
from twinmoe._expert_parallel import buffer
from twinmoe.torch._binding import call


def local_buffer(shape: buffer.Shape, device: int, timeout: float) -> tm.FusedBuffer:
    """For all the ranks, on one device of this process. They divide a GPU's SMs between them."""
    sms = 0 if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count
    seats = [buffer.Seat(0, r, device, len(range(r, sms, shape.ranks))) for r in range(shape.ranks)]
    request = buffer.Request(None, shape, seats, timeout)
    alone = buffer.Processes(lambda text: [text], "process")
    return buffer.make_buffer(alone, lambda: request, buffer.connect_regions)


def _share(rank: int, world: int, leaf: Tensor) -> Tensor:
    return leaf.chunk(world)[rank]


class StreamRanks:
    def __init__(
        self,
        world: int,
        experts: tm.Experts[Tensor],
        top_k: int,
        max_tokens: int,
        timeout: float = 5,
    ) -> None:
        if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") != "32":
            raise RuntimeError("ranks on streams time out unless CUDA_DEVICE_MAX_CONNECTIONS is 32")
        shape = buffer.state_shape(world, experts, top_k, max_tokens, each=world)
        self.buffer = local_buffer(shape, torch.cuda.current_device(), timeout)
        self.streams = [torch.cuda.Stream() for _ in range(world)]  # type: ignore[no-untyped-call]
        self.experts = [
            tree_map_only(Tensor, partial(_share, r, world), experts) for r in range(world)
        ]

    def moe(
        self,
        rank: int,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        activations: str | None = None,
        batch_invariant: bool = False,
    ) -> Tensor:
        """On the current stream."""
        options = _expert_parallel.Options("fused", activations, batch_invariant, None, self.buffer)
        group = LoneRank(rank, len(self.streams), ())
        return _expert_parallel.moe(call, group, x, self.experts[rank], ids, weights, None, options)

    def each(self, body: Callable[[int], Any]) -> list[Any]:
        """Calls `body(rank)` on each rank's stream, between the current stream's work."""
        current, results = torch.cuda.current_stream(), []
        for rank, stream in enumerate(self.streams):
            stream.wait_stream(current)
            with torch.cuda.stream(stream):
                results.append(body(rank))
        for stream in self.streams:
            current.wait_stream(stream)
        return results
