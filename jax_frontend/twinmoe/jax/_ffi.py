"""Registers the native handlers with XLA and calls them."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import atexit
import re
from collections.abc import Sequence
from pathlib import Path

import jax
from twinmoe import _native
from twinmoe._declare import Op, Option
from twinmoe._ops.exchange import UNWATCHED
from twinmoe._specs import Spec
from twinmoe._weights.formats import OVERLOAD


def _check_api_version() -> None:
    """A handler newer than jaxlib would stop JAX's whole backend from starting."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    major, minor = _native.xla_api_version()
    if int(found["MAJOR"]) != major or int(found["MINOR"]) < minor:
        raise ImportError(
            f"twinmoe was built for XLA FFI {major}.{minor}, but this jaxlib has "
            f"{found['MAJOR']}.{found['MINOR']}; upgrade the older of the two packages"
        )


def _target(op: Op) -> str:
    """Programs that export a block allow `moe`'s target by name. The handler is told the op."""
    return f"twinmoe_{op.name.removesuffix('_block')}"


def _cuda_handler(op: Op) -> object:
    """XLA may replay recorded launches without their handler, which could then raise nothing."""
    handler = _native.xla_handler
    if not op.reports:
        return handler("cuda" if op.meets_ranks else "recordable")
    if jax.__version_info__ < (0, 11):  # can crash as it prepares an op on a slice of a stack
        return handler("reporting")
    return {"prepare": handler("prepare"), "execute": handler("recordable")}


def register(ops: Sequence[Op]) -> None:
    """Starts no backend. A CPU-only build registers for CUDA too, to give its own error there."""
    _check_api_version()
    for target, op in {_target(op): op for op in ops}.items():
        jax.ffi.register_ffi_target(target, _native.xla_handler("cpu"))
        jax.ffi.register_ffi_target(target, _cuda_handler(op), platform="CUDA")
    atexit.register(_native.check_monitor, UNWATCHED)  # says why a program's last call gave NaN


def specs(op: Op, arrays: dict[str, jax.Array]) -> list[Spec | None]:
    given = {name: Spec(array.shape, array.dtype.name) for name, array in arrays.items()}
    return [given.get(name) for name in op.operands]


def run(op: Op, options: tuple[Option, ...], arrays: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
    """Runs `op` on one device's arrays."""
    plan = op.plan(specs(op, arrays), options)
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in (*plan.results, plan.scratch)]
    operands = [arrays[name] for name in op.operands if name in arrays]
    target = jax.ffi.ffi_call(_target(op), shapes, has_side_effect=op.meets_ranks)
    *results, _ = target(*operands, **plan.attributes | {"op": f"{op.name}.{OVERLOAD}"})
    # shard_map takes an FFI result for replicated, and would let a missing psum through.
    axes = {axis for array in operands for axis in jax.typeof(array).manual_axis_type.varying}
    return tuple(jax.lax.pcast(result, tuple(axes), to="varying") for result in results)
