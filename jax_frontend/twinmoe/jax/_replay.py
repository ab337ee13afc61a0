"""JAX's part in replaying a routing."""

import jax
import jax.numpy as jnp
from twinmoe._functional.replay import Replayer
from twinmoe.jax._arguments import describe_all
from twinmoe.jax._binding import call
from twinmoe.jax._tensor_parallel import find_axes, reshard


@jax.jit
def _where(fresh: jax.Array, own: jax.Array, ids: jax.Array) -> jax.Array:
    """The ids may lie otherwise than the tokens, which Explicit axes would refuse."""
    mesh, rows = jax.typeof(own).sharding.mesh, find_axes(own)[0]
    return jnp.where(reshard(fresh, mesh, rows), own, reshard(ids, mesh, rows))


@jax.jit
def _make_table(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A table is one of the router's weights, so every device needs all of it."""
    return reshard(ids, jax.typeof(ids).sharding.mesh), jnp.arange(len(ids), dtype=jnp.int32)


REPLAYER: Replayer[jax.Array] = Replayer(call, describe_all, _where, _make_table)
