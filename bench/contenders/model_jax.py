"""examples/jax_generate.py, as it is and with other loops or experts, for `bench.models`."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import twinmoe.jax as tm
from bench.contenders.ragged_dots import RAGGED_DOTS, load_ragged_dot
from bench.suites.model_steps import Batch, Steps
from examples import jax_generate as example


def _expand(layer: example.Weights) -> example.Weights:
    block = layer["moe"]
    gate, up, down = (each.astype(jnp.bfloat16).mT for each in tm.dequantize(block.experts))
    return layer | {"moe": (block.router, jnp.concatenate([gate, up], 2), down)}


def _mix_ragged(dot: Callable[..., jax.Array], layer: example.Weights, x: jax.Array) -> jax.Array:
    (router, gate_up, down), rows = layer["moe"], x.reshape(-1, x.shape[-1])
    ids, weights = tm.route(rows, router)
    order, counts = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(down))
    raised = dot(rows[order // router.top_k], gate_up, counts)
    gate, up = jnp.split(raised, 2, 1)
    outputs = dot(jax.nn.silu(gate) * up, down, counts)[jnp.argsort(order)]
    y = (outputs.reshape(*ids.shape, -1) * weights[..., None]).sum(1)
    return y.astype(x.dtype).reshape(x.shape)


def _forward_unrolled(
    mix: Any, config: example.Config, weights: Any, tokens: Any, cache: Any, start: Any
) -> Any:
    """`example.forward` over a list of layers."""
    x = weights["embedding"][tokens]
    rotation = example.find_rotation(config, tokens.shape[1], start)
    for index, layer in enumerate(weights["layers"]):
        normalized = example.normalize(config, x, layer["attention_norm"])
        y, cache = example.attend(config, layer, normalized, cache, index, start, rotation)
        x += y
        x += mix(layer, example.normalize(config, x, layer["moe_norm"]))
    x = example.normalize(config, x[:, -1], weights["norm"])
    return jnp.einsum("bh,vh->bv", x, weights["head"], preferred_element_type=jnp.float32), cache


def build(name: str, folder: Path, batches: list[Batch]) -> list[Steps]:
    config, weights = example.load(str(folder))
    forward: Any = example.forward
    if name != "scan":
        take = jax.jit(lambda stack, index: jax.tree.map(lambda array: array[index], stack))
        layers = (take(weights["layers"], index) for index in range(config.layers))
        ragged = name in RAGGED_DOTS
        weights = weights | {"layers": list(map(jax.jit(_expand), layers) if ragged else layers)}
        mix = partial(_mix_ragged, load_ragged_dot(name)) if ragged else example.mix_experts
        forward = jax.jit(partial(_forward_unrolled, mix), static_argnums=0, donate_argnums=3)

    def build_one(batch: Batch) -> Steps:
        tokens = jnp.asarray(batch.draw_tokens(len(weights["embedding"])))
        cache = example.make_cache(config, weights, batch.size, batch.capacity)
        start = jnp.int32(batch.capacity - 1) if batch.tokens == 1 else None
        compiled = forward.lower(config, weights, tokens, cache, start).compile()

        def run(steps: int) -> object:
            nonlocal cache
            for _ in range(steps):
                logits, cache = compiled(weights, tokens, cache, start)
            return logits.block_until_ready()

        return run

    with ThreadPoolExecutor() as pool:
        return list(pool.map(build_one, batches))
