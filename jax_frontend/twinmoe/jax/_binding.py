"""Every op of the core as an XLA FFI call."""

from functools import partial

import jax
import numpy as np

from twinmoe import _native
from twinmoe._declare import OPS, Op, Option
from twinmoe._specs import Spec
from twinmoe._weights import PYTREES, tree_fields

for pytree in PYTREES:
    jax.tree_util.register_dataclass(pytree, *tree_fields(pytree))
for name in OPS:
    jax.ffi.register_ffi_target(f"twinmoe_{name}", _native.xla_handler(False), "cpu")
    jax.ffi.register_ffi_target(f"twinmoe_{name}", _native.xla_handler(True), "CUDA")


def spec_of(name: str, array: jax.Array) -> Spec:
    if not isinstance(array, jax.Array | np.ndarray):
        raise TypeError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}")
    return Spec(array.shape, array.dtype.name)


@partial(jax.jit, static_argnums=(0, 2))
def call(
    op: Op, operands: tuple[jax.Array | None, ...], options: tuple[Option, ...]
) -> tuple[jax.Array, ...]:
    specs = [a if a is None else spec_of(n, a) for n, a in zip(op.operands, operands, strict=True)]
    plan = op.plan(specs, options)
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in (*plan.results, plan.scratch)]
    run = jax.ffi.ffi_call(f"twinmoe_{op.name}", shapes, vmap_method="sequential")
    return tuple(run(*(a for a in operands if a is not None), **plan.attributes)[:-1])
