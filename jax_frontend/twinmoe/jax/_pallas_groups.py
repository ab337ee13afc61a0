"""The steps of a codec that mix a row's elements, as each of Pallas' back ends can take them.

Triton can reshape a block but not slice it, and Mosaic GPU the reverse. Tracing does not show which
will follow, so the caller says. Both forms run in the interpreters and in plain JAX code.
"""

from functools import reduce
from importlib.util import find_spec

import jax
import jax.numpy as jnp
from twinmoe._specs import check_choice

HAS_TRITON = find_spec("jax.experimental.pallas.triton") is not None
DEFAULT_BACKEND = "triton" if HAS_TRITON else "mosaic_gpu"


def _split(x: jax.Array, size: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _merge(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _nibble_shifts(shape: tuple[int, ...]) -> jax.Array:
    return 4 * jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)


class _Reshaped:
    """A group lies along an axis of its own."""

    def largest(self, x: jax.Array, size: int) -> jax.Array:
        return _split(x, size).max(-1)

    def repeat(self, x: jax.Array, size: int) -> jax.Array:
        return _merge(jnp.broadcast_to(x[..., None], (*x.shape, size)))

    def join_nibbles(self, x: jax.Array) -> jax.Array:
        pairs = _split(x, 2)
        return (pairs << _nibble_shifts(pairs.shape)).sum(-1, dtype=jnp.int32)

    def split_nibbles(self, x: jax.Array) -> jax.Array:
        return _merge(x[..., None] >> _nibble_shifts((*x.shape, 2)) & 15)


def _cut(x: jax.Array, size: int = 1) -> list[jax.Array]:
    """`slice_in_dim` would give strides, which Mosaic GPU refuses."""
    *leading, width = x.shape
    corner, starts = [0] * len(leading), range(0, width, size)
    return [jax.lax.slice(x, (*corner, start), (*leading, start + size)) for start in starts]


def _join(parts: list[jax.Array]) -> jax.Array:
    return jax.lax.concatenate(parts, parts[0].ndim - 1)


def _fold(x: jax.Array) -> jax.Array:
    """The largest of each row. Halving takes few operations, and inferring layouts is slow."""
    while x.shape[-1] % 2 == 0:
        x = jnp.maximum(*_cut(x, x.shape[-1] // 2))
    return reduce(jnp.maximum, _cut(x))


class _Sliced:
    """After `load_rows` a column is one register, so slices and concatenations cost nothing."""

    def largest(self, x: jax.Array, size: int) -> jax.Array:
        return _join([_fold(group) for group in _cut(x, size)])

    def repeat(self, x: jax.Array, size: int) -> jax.Array:
        return _join([column for column in _cut(x) for _ in range(size)])

    def join_nibbles(self, x: jax.Array) -> jax.Array:
        columns = _cut(x)
        return _join(columns[::2]) | _join(columns[1::2]) << 4

    def split_nibbles(self, x: jax.Array) -> jax.Array:
        pairs = zip(_cut(x & 15), _cut(x >> 4), strict=True)
        return _join([column for pair in pairs for column in pair])


_GROUPS: dict[str, _Reshaped | _Sliced] = {"triton": _Reshaped(), "mosaic_gpu": _Sliced()}


def find_groups(backend: str) -> _Reshaped | _Sliced:
    check_choice("backend", backend, _GROUPS)
    return _GROUPS[backend]
