"""A layer's forward and backward pass in JAX: twinmoe's, and `ragged_dot` on bfloat16 weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import twinmoe.jax as tm
from bench.contenders.ragged_dots import load_ragged_dot
from bench.suites.cases import Case


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is a gather too, where JAX's would be a scatter-add."""
    return rows[order]


_permute.defvjp(
    lambda rows, order, inverse: (rows[order], inverse),
    lambda inverse, gradient: (gradient[inverse], None, None),
)


def _activate(case: Case, both: jax.Array) -> jax.Array:
    gate, up = jnp.split(both.astype(jnp.float32), 2, 1)
    if case.clamp is None:
        activated: jax.Array = jax.nn.silu(gate) * up
    else:
        gate, up = jnp.minimum(gate, case.clamp), up.clip(-case.clamp, case.clamp)
        activated = gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)
    return activated.astype(both.dtype)


def _ragged(
    dot: Callable[..., jax.Array], case: Case, matrices: Any, ids: Any, x: Any, weights: Any
) -> Any:
    (up, up_bias), (down, down_bias) = matrices
    slots = ids.reshape(-1).argsort()
    rows, counts = slots.argsort(), jnp.bincount(ids.reshape(-1), length=case.experts)
    both = dot(_permute(x.repeat(case.top_k, 0), slots, rows), up, counts)
    both = both if up_bias is None else both + up_bias[ids.reshape(-1)[slots]]
    outputs = _permute(dot(_activate(case, both), down, counts), rows, slots)
    outputs = outputs.reshape(*ids.shape, -1).astype(jnp.float32)
    outputs = outputs if down_bias is None else outputs + down_bias[ids]
    return (outputs * weights[..., None]).sum(1).astype(x.dtype)


def make_step(name: str, case: Case) -> Callable[..., Any]:
    """From the weights, the batch and dy. A baseline's weights are ([E, K, N], bias) twice."""

    def layer(frozen: Any, ids: Any, x: Any, weights: Any) -> Any:
        if name == "jax":
            return tm.moe(x, frozen, ids, weights)
        return _ragged(load_ragged_dot(name), case, frozen, ids, x, weights)

    def step(frozen: Any, x: Any, ids: Any, weights: Any, dy: Any) -> Any:
        y, pull = jax.vjp(partial(layer, frozen, ids), x, weights)
        return y, *pull(dy)

    return jax.jit(step)
