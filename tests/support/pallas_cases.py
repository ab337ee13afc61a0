"""Pallas' two GPU back ends, with or without a GPU. JAX 0.12.2 has no Triton."""

import importlib

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from twinmoe.jax._pallas_groups import HAS_TRITON
from twinmoe.jax.pallas import load_rows, store_rows

NO_TRITON = "this JAX has no Triton back end for Pallas"
TRITON = None
if HAS_TRITON:
    TRITON = importlib.import_module("jax.experimental.pallas.triton").CompilerParams()
OLD_MOSAIC = "the helpers need JAX 0.11.2 for Mosaic GPU"
HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason=NO_TRITON)
needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason=OLD_MOSAIC)


@pytest.fixture(autouse=True)
def mosaic_interpreter(monkeypatch):
    """JAX 0.10 has it, but does not export it."""
    if not hasattr(plgpu, "InterpretGPUParams"):
        private = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.params")
        monkeypatch.setattr(plgpu, "InterpretGPUParams", private.InterpretGPUParams, raising=False)


def lower_for_h100(jitted, *args):
    """The StableHLO, which holds each kernel in its back end's IR. Needs no GPU."""
    h100 = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        return jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def on_mosaic(function, *arrays):
    """Applies `function` to blocks of 128 rows. An array of one axis holds a number."""
    count = len(arrays[0])
    arrays = [a if a.ndim == 1 else jnp.pad(a, ((0, -count % 128), (0, 0))) for a in arrays]

    def body(*refs):
        rows = pl.ds(128 * jax.lax.axis_index("block"), 128)
        blocks = [
            load_rows(ref.at[rows]) if ref.ndim > 1 else ref[0] for ref in refs[: len(arrays)]
        ]
        for ref, y in zip(refs[len(arrays) :], jax.tree.leaves(function(*blocks)), strict=True):
            store_rows(ref.at[rows], y)

    shapes = jax.tree.leaves(jax.eval_shape(function, *arrays))
    grid = {"grid": (len(arrays[0]) // 128,), "grid_names": ("block",)}
    return [y[:count] for y in plgpu.kernel(body, out_type=shapes, **grid)(*arrays)]
