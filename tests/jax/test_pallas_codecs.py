"""`twinmoe.jax.pallas` in kernels: interpreted on the CPU, and compiled on a GPU."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

import twinmoe.jax as tm
from tests.support import quantizing_oracle as recipe
from tests.support.harness import FLOAT_DTYPES, assert_same_bits
from tests.support.jax_cases import default_device  # noqa: F401
from tests.support.pallas_cases import (
    HAS_MOSAIC,
    NO_TRITON,
    OLD_MOSAIC,
    TRITON,
    lower_for_h100,
    needs_mosaic,
    needs_triton,
    on_mosaic,
)
from twinmoe.jax._float_bits import divide
from twinmoe.jax.pallas import decode_fp8, decode_nvfp4, encode_fp8, encode_nvfp4

ROWS, WIDTH = 8, 128
E4M3_VALUES = np.arange(0x7F, dtype=np.uint8).view(recipe.E4M3).astype(np.float32)


def as_kernel(function, *arrays, interpret=False):
    """Applies `function` to blocks of rows. An array of one axis is passed whole."""
    shapes = jax.tree.leaves(jax.eval_shape(function, *arrays))

    def kernel(*refs):
        results = function(*(ref[...] for ref in refs[: len(arrays)]))
        for ref, result in zip(refs[len(arrays) :], jax.tree.leaves(results), strict=True):
            ref[...] = result

    def spec(array):
        if array.ndim == 1:
            return pl.BlockSpec(array.shape, lambda i: (0,))
        return pl.BlockSpec((ROWS, array.shape[1]), lambda i: (i, 0))

    assert len(arrays[0]) % ROWS == 0
    return pl.pallas_call(
        kernel,
        out_shape=shapes,
        grid=(len(arrays[0]) // ROWS,),
        in_specs=[spec(array) for array in arrays],
        out_specs=[spec(shape) for shape in shapes],
        compiler_params=TRITON,
        interpret=interpret,
    )


@pytest.fixture(params=["triton", "mosaic_gpu"])
def run(request, device):
    """Runs a function, which takes `backend`, in a kernel."""
    mosaic = request.param == "mosaic_gpu"
    if mosaic and device == "cpu":
        pytest.skip("XLA is slow to compile it; see test_the_back_ends_give_the_same_bits")
    if device != "cpu" and not (HAS_MOSAIC if mosaic else TRITON):
        pytest.skip(OLD_MOSAIC if mosaic else NO_TRITON)

    def run(function, *arrays):
        function = partial(function, backend=request.param)
        if mosaic:
            return on_host(on_mosaic(function, *arrays))
        return on_host(as_kernel(function, *arrays, interpret=device == "cpu")(*arrays))

    return run


def run_scaled(run, function, global_scale, *arrays):
    if isinstance(global_scale, np.ndarray):
        return run(function, *arrays, global_scale)
    return run(partial(function, global_scale=global_scale), *arrays)


def on_host(arrays):
    return tuple(map(np.asarray, arrays))


def assert_same_values(got, want):
    """The same bits, except that all NaNs are alike."""
    assert_same_bits(*(np.where(np.isnan(a), np.float32("nan"), a) for a in (got, want)))


def stack_groups(dtype, *parts):
    """Whole blocks of the parts' values, in order."""
    flat = np.concatenate([np.float32(part).ravel() for part in parts])
    with np.errstate(over="ignore"):
        return np.pad(flat, (0, -len(flat) % (ROWS * WIDTH))).reshape(-1, WIDTH).astype(dtype)


def with_neighbours(values, largest):
    """Groups of each row of `values`, or of the next floats to either side, and its `largest`."""
    near = np.nextafter(values, 0), values, np.nextafter(values, 2 * values)
    return [np.concatenate([part, largest], axis=1) for part in near]


def random_groups(size):
    rng = np.random.default_rng(0)
    return rng.standard_normal((512, size)) * np.exp2(rng.uniform(-40, 14, (512, 1)))


def special_groups(size, *more):
    """Each special value among zeros, and among numbers of both signs."""
    specials = np.float32([np.nan, np.inf, 3e38, 65504, 1e-30, 0, *more])
    groups = np.zeros((2, 2 * len(specials), size), np.float32)
    groups[1] = np.linspace(-1, 2, size)
    groups[..., 3] = *specials, *-specials
    return groups


@pytest.mark.parametrize(
    ("dtype", "global_scale"),
    [*((dtype, None) for dtype in FLOAT_DTYPES), ("f4", 0.37), ("bfloat16", np.float32([113.3]))],
    ids=str,
)
def test_encode_nvfp4(run, dtype, global_scale):
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    scales = E4M3_VALUES[1:, None]
    scale_ties = 3 * (scales[1:] + scales[:-1])
    subnormals = [1e-45, 1e-39] if global_scale is None else []
    x = stack_groups(
        dtype,
        *with_neighbours(scales * np.float32([*ties, *-ties]), scales * np.float32([6, 0])),
        *with_neighbours(scale_ties, np.zeros((len(scale_ties), 15))),
        random_groups(16),
        special_groups(16, *subnormals),
    )
    got = run_scaled(run, encode_nvfp4, global_scale, x)
    assert_same_bits(got, on_host(tm.nvfp4_quantize(x, global_scale)))


@pytest.mark.parametrize("global_scale", [None, 0.37, np.float32([113.3])], ids=str)
def test_decode_nvfp4(run, global_scale):
    codes = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (32, 8))
    scales = np.arange(256, dtype=np.uint8).reshape(32, 8).view(recipe.E4M3)
    (got,) = run_scaled(run, decode_nvfp4, global_scale, codes, scales)
    assert_same_values(got, np.asarray(tm.nvfp4_dequantize(codes, scales, global_scale)))


def fp8_ties(size):
    """Every midpoint of two codes, at scales that are exact and that are not."""
    ties = np.resize((E4M3_VALUES[1:] + E4M3_VALUES[:-1]) / 2, (2, size - 1))
    scales = np.float32([1, 3, 2**-20, *np.random.default_rng(0).uniform(0.01, 9, 29)])
    values = (scales[:, None, None] * ties * np.float32([[1], [-1]])).reshape(-1, size - 1)
    return with_neighbours(values, 448 * scales.repeat(2)[:, None])


@pytest.mark.parametrize(
    ("dtype", "group_size", "power_of_two"),
    [("bfloat16", 128, False), ("float16", 64, False), ("bfloat16", None, True)],
)
def test_encode_fp8(run, dtype, group_size, power_of_two):
    size, options = group_size or WIDTH, {"power_of_two_scales": power_of_two}
    x = stack_groups(dtype, *fp8_ties(size), random_groups(size), special_groups(size, 1e-39))
    got = run(partial(encode_fp8, group_size=group_size, **options), x)
    want = tm.masked_quant(x[None], np.int32([len(x)]), group_size, **options)
    assert_same_bits(got, tuple(array[0] for array in on_host(want)))


def test_encode_fp8_from_float32(run):
    """`masked_quant` takes 16 bits alone."""
    x = stack_groups("float32", *fp8_ties(128), random_groups(128))
    assert_same_bits(run(encode_fp8, x), recipe.fp8(x))


@pytest.mark.parametrize("group_size", [64, 256])
def test_decode_fp8(run, group_size):
    codes = np.tile(np.arange(256, dtype=np.uint8), (ROWS, 1)).view(recipe.E4M3)
    scales = np.exp2(np.random.default_rng(0).uniform(-42, 42, (ROWS, 256 // group_size)))
    (got,) = run(decode_fp8, codes, np.float32(scales))
    assert_same_values(got, recipe.decode_fp8(codes, np.float32(scales), group_size))


def test_division_is_correctly_rounded(run):
    rng = np.random.default_rng(0)
    shape = 2, 512, WIDTH
    a, b = np.float32(rng.standard_normal(shape) * np.exp2(rng.integers(-50, 50, shape)))
    edges = np.float32([1, 1 + 2**-23, 1.5, 2 - 2**-22, 2 - 2**-23, 0, np.inf, np.nan])
    a[0, :64], b[0, :64] = edges.repeat(8), np.tile(edges, 8)
    with np.errstate(all="ignore"):
        assert_same_values(*run(lambda *operands, backend: divide(*operands), a, b), a / b)


def through_both_formats(x, global_scale, **backend):
    for scale in global_scale, 0.37:
        x = decode_nvfp4(*encode_nvfp4(x, scale, **backend), scale, **backend)
    return decode_fp8(*encode_fp8(x, 64, power_of_two_scales=True, **backend), **backend)


@needs_triton
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_they_lower_to_triton(dtype):
    arrays = np.ones((ROWS, WIDTH), dtype), np.float32([3])
    assert "triton" in lower_for_h100(jax.jit(as_kernel(through_both_formats, *arrays)), *arrays)


@needs_mosaic
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (encode_nvfp4, [((ROWS, 32), "float16"), (1, "float32")]),
        (decode_nvfp4, [((ROWS, 16), "uint8"), ((ROWS, 2), recipe.E4M3), (1, "float32")]),
        (encode_fp8, [((ROWS, WIDTH), "bfloat16")]),
        (decode_fp8, [((ROWS, WIDTH), recipe.E4M3), ((ROWS, 2), "float32")]),
    ],
)
def test_they_lower_through_mosaic(function, shapes):
    kernel = jax.jit(partial(on_mosaic, partial(function, backend="mosaic_gpu")))
    assert "mosaic_gpu" in lower_for_h100(kernel, *(np.ones(*each) for each in shapes))


def test_the_back_ends_give_the_same_bits():
    x = np.float32(random_groups(32)[:8])

    def both(x, backend):
        codes, scales = encode_nvfp4(x, backend=backend)
        fp8 = encode_fp8(x[:, :24], None, backend=backend)
        decoded = decode_nvfp4(codes, scales, backend=backend), decode_fp8(*fp8, backend=backend)
        return codes, scales, *fp8, *decoded

    assert_same_bits(
        *(on_host(jax.jit(both, static_argnums=1)(x, b)) for b in ("mosaic_gpu", "triton"))
    )


def test_other_ranks_and_x64_give_the_same_bits():
    x, global_scale = np.float32(random_groups(WIDTH)[:8]), np.float32([3])
    function = jax.jit(partial(through_both_formats, backend="triton"))
    want = np.asarray(function(x, global_scale))
    with jax.enable_x64(True):
        got = function(x.reshape(2, 2, 2, WIDTH), global_scale.reshape(()))
    assert_same_bits(np.asarray(got).reshape(x.shape), want)


X, BYTES = np.ones((2, 128), "f4"), np.ones((2, 64), "u1")


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (encode_nvfp4, (X[:, :24],), ValueError, "the width of x .* 16, not 24"),
        (encode_nvfp4, (BYTES,), TypeError, "x must have dtype"),
        (encode_nvfp4, (np.ones((), "f4"),), ValueError, "x must have shape"),
        (encode_nvfp4, (X, 0.0), ValueError, "global_scale must be a positive"),
        (encode_nvfp4, (X, X[0]), ValueError, "global_scale must have shape"),
        (encode_nvfp4, (X, "1"), TypeError, "global_scale must be"),
        (decode_nvfp4, (X, BYTES), TypeError, "codes must have dtype"),
        (decode_nvfp4, (BYTES, BYTES), ValueError, r"scales must have shape \[2, 8\]"),
        (partial(encode_fp8, backend="tpu"), (X,), ValueError, "backend must be"),
        (encode_fp8, (X, 32), ValueError, "group_size must be"),
        (encode_fp8, (X[:, :64],), ValueError, "the width of x .* 128, not 64"),
        (partial(encode_fp8, power_of_two_scales=1), (X,), TypeError, "power_of_two_scales"),
        (decode_fp8, (BYTES, X), TypeError, "codes must have dtype"),
        (decode_fp8, (BYTES.view(recipe.E4M3), X[:1]), ValueError, "scales must have shape"),
        (decode_fp8, (BYTES.view(recipe.E4M3), X[:, :3]), ValueError, "the width of scales"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=f"^{message}"):
        function(*arguments)


def test_a_reference_is_refused():
    call = pl.pallas_call(lambda x_ref, _: encode_fp8(x_ref), X, interpret=True)
    with pytest.raises(TypeError, match=r"^x must be a block's values"):
        call(X)
