"""Hopper's 256x64 and 256x96 tiles, whose k-tile is two k-blocks of 128 inputs."""

import numpy as np
import pytest

from tests.support.harness import FLOAT_DTYPES, each_dtype, only
from tests.support.invariance import check_batch_invariance
from tests.support.layers import INT4, LOADS, MXFP4, NVFP4, Scheme, random_layer
from tests.support.uneven_scales import late_small, with_scales

pytestmark = only("guarded", "emulated-hopper")
# One for each main loop.
SCHEMES = [
    *(Scheme("int4", 32, scales) for scales in FLOAT_DTYPES),
    *(Scheme("int4_asym", 64, scales) for scales in FLOAT_DTYPES),
    Scheme("int4", 128),
    Scheme("int4_asym", 128),
    NVFP4,
    MXFP4,
]
# Their means give blocks of up to 72 rows, where a stage ends inside a pass of the copies, and 96.
FOLDED_LOADS = {
    "three stages": (1, 17, 25, 33, 41, 49, 57, 65, 72, 130),
    "two stages": (16, 24, 40, 64, 72, 73, 88, 89, 96, 97),
}


each_folded_format = pytest.mark.parametrize("format", ["int4", "int4_asym"])


@each_dtype
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_width(backend, scheme, dtype):
    """The last k-tile has one k-block in up, and two in down."""
    layer = random_layer(10, 272, 144, scheme)
    layer.check(backend, *layer.loaded_inputs(LOADS["prefill64"], dtype))


@each_dtype
@pytest.mark.parametrize("stages", FOLDED_LOADS)
@each_folded_format
def test_every_width_with_folded_scales(backend, format, stages, dtype):
    layer = with_scales(random_layer(10, 384, 256, Scheme(format)), late_small)
    layer.check(backend, *layer.loaded_inputs(FOLDED_LOADS[stages], dtype))


@pytest.mark.parametrize("group_size", [32, 64])
@pytest.mark.parametrize("factor", [2.0**12, 2.0**-12], ids=["large", "small"])
@pytest.mark.parametrize("k_block", range(5))
@each_folded_format
def test_a_far_scale_in_any_k_block(backend, format, k_block, factor, group_size):
    """One vote covers both k-blocks of a k-tile. The last has one."""

    def change(scales):
        far = np.arange(scales.shape[-1]) == (k_block * 128 + 64) // group_size
        return scales * np.where(far, factor, 1)

    layer = with_scales(random_layer(1, 640, 32, Scheme(format, group_size)), change)
    layer.check(backend, *layer.inputs(60, 1))


@pytest.mark.parametrize("stages", FOLDED_LOADS)
@each_folded_format
def test_folded_scales_in_a_run_of_tiles(backend, format, stages):
    layer = random_layer(10, 2048, 32, Scheme(format))
    layer.check(backend, *layer.loaded_inputs(FOLDED_LOADS[stages]))


@pytest.mark.parametrize("hidden", [2304, 2320, 2432, 2448])
@pytest.mark.parametrize(
    "scheme", [INT4, Scheme("int4_asym", 128), Scheme("int4", None), NVFP4], ids=str
)
def test_shared_tiles_end_anywhere_in_a_k_tile(backend, scheme, hidden):
    layer = random_layer(1, hidden, 32, scheme)
    for tokens in 20, 50:  # the second folds short groups
        layer.check(backend, *layer.inputs(tokens, 1))


@pytest.mark.parametrize("hidden", [256, 272, 384, 400])
@pytest.mark.parametrize("group_size", [128, 256, None])
def test_padding_changes_no_bit(backend, group_size, hidden):
    """A k-block of it would rescale the accumulators. The sizes take 64x8, 256x64 and 256x112."""
    layer = random_layer(1, hidden, 32, Scheme("int4", group_size))
    x, ids, weights = layer.inputs(70, 1, "float16")
    check_batch_invariance(
        lambda t: backend.moe(x[t], layer.experts, ids[t], weights[t], batch_invariant=True),
        len(x),
        [3, 40],
    )


@pytest.mark.parametrize("formats", [("int4", "int4_asym"), ("int4_asym", "int4")], ids="-".join)
def test_folded_scales_with_zero_points_in_one_gemm(backend, formats):
    up, down = map(Scheme, formats)
    layer = random_layer(10, 272, 144, up, down_scheme=down)
    layer.check(backend, *layer.loaded_inputs(FOLDED_LOADS["two stages"]))
