"""Between a module's [..., H] and the ops' [T, H].

On Explicit axes JAX reshapes unasked only what is sharded on axis 0, so not a sharded sequence.
"""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from functools import partial

import jax
import jax.numpy as jnp
from twinmoe._functional.layer import flatten_per_token
from twinmoe.jax._arguments import spec_of
from twinmoe.jax._meshes import Axes
from twinmoe.jax._tensor_parallel import find_axes


@partial(jax.jit, static_argnums=(1, 2))  # which finds the devices of an abstract mesh
def _reshape(array: jax.Array, shape: tuple[int, ...], entries: tuple[Axes, ...]) -> jax.Array:
    spec = jax.P(*(axes or None for axes in entries))
    return jnp.reshape(array, shape, out_sharding=jax.typeof(array).sharding.update(spec=spec))


def as_rows(x: jax.Array) -> jax.Array:
    if not (shape := spec_of("x", x).shape):
        return x
    *leading, last = find_axes(x)
    if not any(leading[1:]):
        return x.reshape(-1, shape[-1])
    rows: jax.Array = _reshape(x, (-1, shape[-1]), (sum(leading, ()), last))
    return rows


def unflatten(y: jax.Array, x: jax.Array) -> jax.Array:
    """`y` has a row for each of `as_rows(x)`."""
    shape, leading = (*x.shape[:-1], y.shape[1]), find_axes(x)[:-1]
    if not any(leading[1:]):
        return y.reshape(shape)
    rows, last = find_axes(y)
    kept = (tuple(name for name in axes if name in rows) for axes in leading)
    shaped: jax.Array = _reshape(y, shape, (*kept, last))
    return shaped


def gather_inner(array: jax.Array) -> jax.Array:
    """For the small arrays beside x, which the ops then split as they do its rows."""
    axes = find_axes(array)
    return _reshape(array, array.shape, (axes[0],)) if any(axes[1:]) else array


def flatten(name: str, array: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """`array` has a value for each token, or is None."""
    if array is None:
        return None
    flat: jax.Array = flatten_per_token(name, gather_inner(jnp.asarray(array)), x.shape)
    return flat
