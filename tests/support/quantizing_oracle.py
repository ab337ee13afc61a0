"""The recipes for activations, in NumPy float32. They share no code with twinmoe."""

import ml_dtypes
import numpy as np

from tests.support import oracle

E4M3 = ml_dtypes.float8_e4m3fn
E2M1_VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _groups(x, size):
    """Zeros fill a short last group."""
    filled = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return filled.reshape(*x.shape[:-1], filled.shape[-1] // size, size)


def nvfp4(x, global_scale=1):
    with np.errstate(over="ignore"):
        groups = _groups(x.astype(np.float32) * np.float32(global_scale), 16)
        wanted = np.maximum(abs(groups).max(-1) * np.float32(1 / 6), np.float32(2**-9))
        scales = np.minimum(wanted, 448).astype(E4M3)
        steps = abs(groups / scales.astype(np.float32)[..., None])
    middles = (E2M1_VALUES[1:] + E2M1_VALUES[:-1]) / 2
    # A tie goes to the even code: up from an odd one.
    codes = sum(steps >= m if code % 2 else steps > m for code, m in enumerate(middles))
    codes = (codes + 8 * (_groups(x.astype(np.float32), 16) < 0)).astype(np.uint8).reshape(x.shape)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def decode_nvfp4(codes, scales, global_scale=1):
    fields = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    values = np.concatenate([E2M1_VALUES, -E2M1_VALUES])[fields]
    return values * scales.astype(np.float32).repeat(16, -1) / np.float32(global_scale)


def fp8(x, group_size=128, power_of_two=False):
    groups = _groups(x.astype(np.float32), group_size or x.shape[-1])
    scales = np.maximum(abs(groups).max(-1), np.float32(1e-10)) / np.float32(448)
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    codes = (groups / scales[..., None]).clip(-448, 448).astype(E4M3)
    width = groups.shape[-2] * groups.shape[-1]
    return codes.reshape(*x.shape[:-1], width)[..., : x.shape[-1]], scales


def decode_fp8(codes, scales, group_size=128):
    spread = scales.repeat(group_size or codes.shape[-1], -1)
    return codes.astype(np.float32) * spread[..., : codes.shape[-1]]


def round_trip(x, activations, global_scale=None, span=16):
    """What a GEMM multiplies in place of `x`, in float64.

    NVFP4 without a global scale brings the largest of each `span` values into [1024, 2048).
    """
    if activations == "fp8":
        return decode_fp8(*fp8(x)).astype(x.dtype).astype(np.float64)
    if activations == "fp8_token":
        return decode_fp8(*fp8(x, None), None).astype(x.dtype).astype(np.float64)
    if global_scale is not None:
        return decode_nvfp4(*nvfp4(x, global_scale)).astype(np.float64) / np.float32(global_scale)
    _, exponents = np.frexp(abs(_groups(x.astype(np.float64), span)).max(-1))
    units = np.exp2(exponents - 11.0).clip(min=2.0**-126).repeat(span, -1)[..., : x.shape[-1]]
    values = decode_nvfp4(*nvfp4(x.astype(np.float64) / units)) * units
    return values.astype(x.dtype).astype(np.float64)


def moe(layer, x, ids, weights, activations, input_scales=None):
    """The layer with both GEMMs' inputs quantized, and the tokens for which that is certain.

    A float32 sum may round the other way, and so tip a code that lies on an edge.
    """
    options = dict(layer.options)
    weight_inputs = options.pop("weight_inputs", False)
    scales = np.full((len(layer.values[1]), 2), None) if input_scales is None else input_scales
    rounded = round_trip(x, activations, scales[0, 0], span=128)
    y, certain = np.zeros(x.shape), np.ones(len(x), bool)
    for e in np.unique(ids[(ids >= 0) & (ids < len(scales))]):
        tokens, slots = np.nonzero(ids == e)
        share = weights[tokens, slots, None].astype(np.float64)
        before, after = (share, 1) if weight_inputs else (1, share)
        gate, up, down, *biases = (a if a is None else a[e] for a in layer.values + layer.biases)
        exact = oracle.activate(before * rounded[tokens], gate, up, biases, **options)
        order = layer.stored[2].order
        order = np.arange(exact.shape[1]) if order is None else order[e, 0]
        slack = 2e-6 * (abs(exact) + exact.std(1, keepdims=True))
        low, middle, high = (
            round_trip((exact + step * slack)[:, order].astype(x.dtype), activations, scales[e, 1])
            for step in (-1, 0, 1)
        )
        certain[tokens[oracle.relative_error(low, high, axis=1) > 1e-4]] = False
        np.add.at(y, tokens, after * oracle.linear(middle, down[:, order], biases[2]))
    return y, certain
