"""JAX's part in replaying a routing."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import jax
import jax.numpy as jnp
from twinmoe._functional.replay import Replayer
from twinmoe.jax._arguments import describe_all
from twinmoe.jax._binding import call


@jax.jit
def _make_table(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A table is one of the router's weights, so every device needs all of it."""
    mesh = jax.typeof(ids).sharding.mesh
    everywhere = jax.NamedSharding(mesh, jax.P())
    if mesh.explicit_axes:
        ids = jax.reshard(ids, everywhere)
    if mesh.auto_axes:
        ids = jax.lax.with_sharding_constraint(ids, everywhere)
    return ids, jnp.arange(len(ids), dtype=jnp.int32)


REPLAYER: Replayer[jax.Array] = Replayer(call, describe_all, jnp.where, _make_table)
