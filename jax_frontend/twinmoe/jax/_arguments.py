"""Checks what jit would convert silently, or refuse without naming the argument."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

import jax
import jax.numpy as jnp
from twinmoe._declare import Op, Option
from twinmoe._specs import Spec

# What else an option of each type may be given as.
_CONVERTIBLE: dict[type, type] = {bool: np.bool_, int: Integral, float: Real, str: str}


def _check_array(name: str, array: object) -> None:
    if isinstance(array, jax.Array):
        return
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}")
    if not array.dtype.isnative or not (
        array.dtype == bool or jnp.issubdtype(array.dtype, np.number)
    ):
        raise TypeError(f"{name} must hold numbers in native byte order, not {array.dtype}")
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    if (
        array.dtype.kind == "i"
        and narrowed != array.dtype
        and (array.astype(narrowed) != array).any()
    ):
        raise ValueError(f"{name} holds values that would wrap in JAX's {narrowed}")


def dtype_name(dtype: jax.typing.DTypeLike) -> str:
    try:
        return jnp.dtype(dtype).name
    except TypeError:
        return str(dtype)  # which the op refuses by name


def spec_of(name: str, array: jax.Array) -> Spec:
    """Describes an argument as JAX will take it: NumPy's 64-bit types narrow unless x64 is on."""
    _check_array(name, array)
    kind = jax.typeof(array)
    return Spec(kind.shape, kind.dtype.name)


def check_devices(arrays: Sequence[tuple[str, jax.Array]]) -> None:
    """Takes (label, array) pairs. Arrays that are not committed follow the others."""
    placed = [
        (name, array.sharding.device_set)
        for name, array in arrays
        if isinstance(array, jax.Array)
        and not isinstance(array, jax.core.Tracer)
        and array.committed
    ]
    for name, devices in placed[1:]:
        if devices != placed[0][1]:
            here, there = (", ".join(sorted(map(str, d))) for d in (devices, placed[0][1]))
            raise ValueError(f"{name} is on {here}, but {placed[0][0]} is on {there}")


def read_operands(op: Op, operands: Sequence[jax.Array | None]) -> dict[str, jax.Array]:
    """The given operands by name."""
    arrays = {}
    for (name, optional), array in zip(op.operands.items(), operands, strict=True):
        if array is not None or not optional:
            _check_array(op.label(name), array)
        if array is not None:
            arrays[name] = array
    check_devices([(op.label(name), array) for name, array in arrays.items()])
    return arrays


def _read_option(name: str, annotation: Any, value: Option) -> Option:
    kinds: tuple[Any, ...] = get_args(annotation) or (annotation,)
    if type(value) in kinds:
        return value
    kind = kinds[0]
    if isinstance(value, _CONVERTIBLE[kind]) and not isinstance(value, bool):
        converted: Option = kind(value)
        return converted
    wanted = " or ".join("None" if k is type(None) else k.__name__ for k in kinds)
    raise TypeError(f"{name} must be of type {wanted}, not {type(value).__name__}")


def read_options(op: Op, options: Sequence[Option]) -> tuple[Option, ...]:
    """The options in their declared types, since jit's cache cannot tell 1 from 1.0 or True."""
    return tuple(
        _read_option(op.label(name), annotation, value)
        for (name, annotation), value in zip(op.options.items(), options, strict=True)
    )


def describe_all(arrays: dict[str, jax.Array]) -> dict[str, Spec]:
    """See `_weights.frontend.Describe`."""
    check_devices(list(arrays.items()))
    return {name: spec_of(name, array) for name, array in arrays.items()}
