"""Hopper's tile for 4-bit blocks of up to 64 rows, which takes 256 inputs a step, in two legs."""

import numpy as np
import pytest

from harness import FLOAT_DTYPES, each_dtype, only
from layers import INT4, LOADS, MXFP4, NVFP4, Scheme, random_layer
from test_determinism import check_batch_invariance
from test_scale_ranges import late_small, with_scales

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


@each_dtype
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_width(backend, scheme, dtype):
    """The last step has one leg in up, and two in down."""
    layer = random_layer(10, 272, 144, scheme)
    layer.check(backend, *layer.loaded_inputs(LOADS["slim"], dtype))


@each_dtype
def test_every_width_with_folded_scales(backend, dtype):
    """Empty slots count towards the mean from which scales are folded."""
    load = np.array([16, 17, 25, 40, 41, 56, 64])
    layer = with_scales(random_layer(len(load), 384, 256), late_small)
    x, _, weights = layer.inputs(load.max(), len(load), dtype)
    ids = np.where(np.arange(len(x))[:, None] < load, np.arange(len(load)), -1)
    layer.check(backend, x, ids.astype(np.int32), weights)


@pytest.mark.parametrize("hidden", [2304, 2320, 2432, 2448])
@pytest.mark.parametrize(
    "scheme", [INT4, Scheme("int4_asym", 128), Scheme("int4", None), NVFP4], ids=str
)
def test_shared_tiles_end_anywhere_in_a_step(backend, scheme, hidden):
    layer = random_layer(1, hidden, 32, scheme)
    layer.check(backend, *layer.inputs(20, 1))


@pytest.mark.parametrize("hidden", [256, 272, 384, 400])
@pytest.mark.parametrize("group_size", [128, 256, None])
def test_padding_changes_no_bit(backend, group_size, hidden):
    """A leg of it would rescale the sums. The sizes take the narrow, slim and middle tiles."""
    layer = random_layer(1, hidden, 32, Scheme("int4", group_size))
    x, ids, weights = layer.inputs(70, 1, "float16")
    check_batch_invariance(
        lambda t: backend.moe(x[t], layer.experts, ids[t], weights[t], batch_invariant=True),
        len(x),
        [3, 40],
    )
