"""A GEMM of your own on twinmoe's packed weights, in Pallas for Mosaic GPU.

    python examples/pallas_gemm.py

It needs a Hopper GPU and JAX 0.11.2 or later. It is written to be read: `linear` is the fast one.
"""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import twinmoe.jax as tm
from twinmoe.jax.pallas import decode_tile

TILE = 64


@jax.jit
def matmul(weight: tm.Weight[jax.Array], x: jax.Array) -> jax.Array:
    """The weight [N, K], rounded to the dtype of x, times x [K, T]. 64 must divide N, K and T."""
    (inputs, tokens), outputs = x.shape, weight.out_features
    if inputs != weight.in_features or outputs % TILE or inputs % TILE or tokens % TILE:
        raise ValueError(f"x must be [{weight.in_features}, T], and {TILE} must divide all sizes")

    def kernel(weight_ref: Any, x_ref: Any, y_ref: Any) -> None:
        row, token = (TILE * jax.lax.axis_index(axis) for axis in ("row", "token"))

        def multiply(accumulator: Any) -> Any:
            def step(index: tuple[jax.Array], x_tile: Any) -> None:
                corner, layout = (row, TILE * index[0]), plgpu.Layout.WGMMA
                tile = decode_tile(weight_ref, corner, (TILE, TILE), layout=layout)
                plgpu.wgmma(accumulator, tile.astype(x.dtype), x_tile)
                plgpu.wgmma_wait(0)

            x_tiles = plgpu.BlockSpec((TILE, TILE), lambda k: (k, token // TILE))
            plgpu.emit_pipeline(step, grid=(inputs // TILE,), in_specs=[x_tiles])(x_ref)
            return accumulator[...]

        y = pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((TILE, TILE), jnp.float32))
        y_ref[pl.ds(row, TILE), pl.ds(token, TILE)] = y

    y: jax.Array = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((outputs, tokens), jnp.float32),
        grid=(outputs // TILE, tokens // TILE),
        grid_names=("row", "token"),
    )(weight, x)
    return y


if __name__ == "__main__":
    plain, x = jax.random.normal(jax.random.key(0), (2, 256, 256), jnp.bfloat16)
    packed = tm.quantize_weight(plain, "int4", 32)
    want = tm.linear(x.T, packed).T.astype(jnp.float32)
    print(f"{jnp.linalg.norm(matmul(packed, x) - want) / jnp.linalg.norm(want):.2%} from linear")
