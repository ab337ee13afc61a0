"""What twinmoe's Pallas helpers need of Mosaic GPU. Importing it takes a second."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

# JAX 0.12 refuses a kernel that may write to its inputs, and has the field to say that it does not.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}


def load_rows(ref: Any) -> jax.Array:
    tiling = plgpu.Tiling(((128, 1), (32, 1)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-2,), vector_dim=-1)
    load: Any = plgpu.load  # whose arguments were others in JAX 0.10
    block: jax.Array = load(ref, layout=layout, optimized=False)
    return block


def store_rows(ref: Any, block: jax.Array) -> None:
    if store := getattr(plgpu, "store", None):  # JAX 0.12 assigns only what it can coalesce
        store(ref, block, optimized=False)
    else:
        ref[...] = block


def iota(layout: Any, dtype: Any, shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(dtype, shape, axis, layout=layout)


def gather(layout: Any, ref: Any, entry: jax.Array, *indices: jax.Array) -> jax.Array:
    """`ref[entry, *indices]`, which Pallas does not lower on this back end: a load an element.

    `entry` is a scalar. None of the `indices` may be a constant, which Mosaic fails to compile.
    """
    result = plgpu.ShapeDtypeStruct(indices[0].shape, ref.dtype, layout=layout)

    arguments = plgpu.RefType(**_READ_ONLY), *[layout] * len(indices)

    @plgpu.inline_mgpu(arg_types=arguments, return_type=result)  # type: ignore[untyped-decorator]
    def load(_: Any, source: Any, *fragments: Any) -> Any:
        first = fragments[0]
        length, element = first.layout.vector_length, source.type.element_type

        def load_one(place: tuple[int, ...], lane: int) -> Any:
            own = (vector.extract(each.registers[place], [], [lane]) for each in fragments)
            return memref.load(source, [arith.index_cast(ir.IndexType.get(), each) for each in own])

        registers = np.empty_like(first.registers)
        for place in np.ndindex(registers.shape):
            values = [load_one(place, lane) for lane in range(length)]
            registers[place] = vector.from_elements(ir.VectorType.get([length], element), values)
        signed = mgpu.utils.is_signed(ref.dtype)
        return mgpu.FragmentedArray(_registers=registers, _layout=first.layout, _is_signed=signed)

    values: jax.Array = load(ref.at[entry], *indices)
    return values
