"""What `from_pretrained` returns, replayed as a CUDA graph, for `bench.models`."""

# Much of transformers has no annotations.
# mypy: allow-untyped-calls

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import twinmoe.torch as tm
from bench.suites.model_steps import Batch, Steps


def build(name: str, folder: Path, batches: list[Batch]) -> list[Steps]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.disable_progress_bar()
    model = tm.from_pretrained(folder, device_map=device)
    forward = model.forward
    if name == "torch":
        forward = torch.compile(forward, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def build_one(batch: Batch) -> Steps:
        tokens = torch.tensor(batch.draw_tokens(model.config.vocab_size), device=device)
        options: dict[str, Any] = {"use_cache": False}
        if batch.tokens == 1:  # each step takes a place, and attends to all of them
            options = {"past_key_values": transformers.StaticCache(model.config, batch.capacity)}
            model(tokens, **options)  # which allocates it
        step = partial(forward, tokens, logits_to_keep=1, **options)
        step()
        if device == "cpu":
            return torch.no_grad()(lambda steps: [step() for _ in range(steps)])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            step()

        def run(steps: int, keep: object = step) -> None:
            for _ in range(steps):
                graph.replay()
            torch.cuda.synchronize()

        return run

    return list(map(build_one, batches))
