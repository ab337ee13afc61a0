"""Times a whole model of Qwen3-30B's shape with int4 experts, in JAX and in torch.

    python -m bench.models

The JAX model is examples/jax_generate.py. Each contender loads its own weights.
"""

# Parts of JAX and of transformers have no annotations.
# mypy: allow-untyped-calls

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import twinmoe.jax as tm
from bench.serving.models import TINY
from bench.suites.checkpoint import write_model
from examples import jax_generate as example

STEPS, SAMPLES = 8, 3
CONTEXT = 1024  # that a decode step attends to

Steps = Callable[[int], object]  # runs so many, and waits


class Batch(NamedTuple):
    size: int
    tokens: int

    @property
    def capacity(self) -> int:
        return max(self.tokens, CONTEXT)


BATCHES = {"decode-1": Batch(1, 1), "decode-32": Batch(32, 1), "prefill": Batch(1, 2048)}


def _expand(layer: example.Weights) -> example.Weights:
    block = layer["moe"]
    gate, up, down = (each.astype(jnp.bfloat16).mT for each in tm.dequantize(block.experts))
    return layer | {"moe": (block.router, jnp.concatenate([gate, up], 2), down)}


def _mix_ragged(layer: example.Weights, x: jax.Array) -> jax.Array:
    (router, gate_up, down), rows = layer["moe"], x.reshape(-1, x.shape[-1])
    ids, weights = tm.route(rows, router)
    order, counts = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(down))
    raised = jax.lax.ragged_dot(rows[order // router.top_k], gate_up, counts)
    gate, up = jnp.split(raised, 2, 1)
    outputs = jax.lax.ragged_dot(jax.nn.silu(gate) * up, down, counts)[jnp.argsort(order)]
    y = (outputs.reshape(*ids.shape, -1) * weights[..., None]).sum(1)
    return y.astype(x.dtype).reshape(x.shape)


def _forward_unrolled(
    mix: Any, config: example.Config, weights: Any, tokens: Any, cache: Any, start: Any
) -> Any:
    """`example.forward` over a list of layers."""
    x = weights["embedding"][tokens]
    for index, layer in enumerate(weights["layers"]):
        normalized = example.normalize(config, x, layer["attention_norm"])
        y, cache = example.attend(config, layer, normalized, cache, jnp.int32(index), start)
        x += y
        x += mix(layer, example.normalize(config, x, layer["moe_norm"]))
    x = example.normalize(config, x[:, -1], weights["norm"])
    return jnp.einsum("bh,vh->bv", x, weights["head"], preferred_element_type=jnp.float32), cache


def _build_jax(name: str, folder: Path, batches: Sequence[Batch]) -> list[Steps]:
    config, weights = example.load(str(folder))
    forward: Any = example.forward
    if name in ("unrolled", "ragged_dot"):
        take = jax.jit(lambda stack, index: jax.tree.map(lambda array: array[index], stack))
        layers = (take(weights["layers"], index) for index in range(config.layers))
        ragged = name == "ragged_dot"
        weights = weights | {"layers": list(map(jax.jit(_expand), layers) if ragged else layers)}
        unrolled = partial(_forward_unrolled, _mix_ragged if ragged else example.mix_experts)
        forward = jax.jit(unrolled, static_argnums=0, donate_argnums=3)
    # XLA launches a loop's steps one by one, unless it may unroll them into one CUDA graph.
    options = {"xla_gpu_command_buffer_unroll_loops": True} if name == "scan-graph" else {}

    def build(batch: Batch) -> Steps:
        tokens = jax.random.randint(jax.random.key(0), batch, 0, len(weights["embedding"]))
        cache = example.make_cache(config, weights, batch.size, batch.capacity)
        start = jnp.int32(batch.capacity - batch.tokens)
        compiled = forward.lower(config, weights, tokens, cache, start).compile(options)

        def run(steps: int) -> object:
            nonlocal cache
            for _ in range(steps):
                logits, cache = compiled(weights, tokens, cache, start)
            return logits.block_until_ready()

        return run

    with ThreadPoolExecutor() as pool:
        return list(pool.map(build, batches))


def _build_torch(name: str, folder: Path, batches: Sequence[Batch]) -> list[Steps]:
    import torch
    import transformers

    import twinmoe.torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    model = twinmoe.torch.from_pretrained(folder, device_map=device)
    forward = model.forward
    if name == "torch":
        forward = torch.compile(forward, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def build(batch: Batch) -> Steps:
        tokens = torch.randint(model.config.vocab_size, batch, device=device)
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

    return list(map(build, batches))


CONTENDERS = {
    **dict.fromkeys(["scan", "scan-graph", "unrolled", "ragged_dot"], _build_jax),
    **dict.fromkeys(["torch", "torch-uncompiled"], _build_torch),
}


def _time_us(run: Steps) -> float:
    def sample() -> float:
        start = time.perf_counter()
        run(STEPS)
        return 1e6 * (time.perf_counter() - start) / STEPS

    run(2)
    return statistics.median(sample() for _ in range(SAMPLES))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.models",
        description=str(__doc__).splitlines()[0],
        epilog="ragged_dot has the experts in bfloat16. Both torch models replay a CUDA graph.",
    )
    add = parser.add_argument
    add("--layers", type=int, default=12, help="the model has 48")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--batches", nargs="+", choices=BATCHES, default=list(BATCHES))
    add("--folder", type=Path, help="a checkpoint that `python -m bench.loading` has kept")
    add("--tiny", action="store_true", help="small sizes, to try the command out")
    args = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with tempfile.TemporaryDirectory() as temporary:
        if (folder := args.folder) is None:
            write_model(folder := Path(temporary), args.layers, **TINY if args.tiny else {})
        for name in args.contenders:
            runs = CONTENDERS[name](name, folder, [BATCHES[each] for each in args.batches])
            times = (f"{n} {_time_us(run):.0f}" for n, run in zip(args.batches, runs, strict=True))
            print(f"{name}, us a step: {', '.join(times)}", flush=True)
            del runs


if __name__ == "__main__":
    main()
