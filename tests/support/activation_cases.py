"""Inputs and checks for layers that quantize their activations."""

from dataclasses import replace

import numpy as np

from tests.support import quantizing_oracle
from tests.support.harness import assert_close
from tests.support.layers import MXFP4, NVFP4, Scheme
from tests.support.storage import decode

FP8_BLOCK = Scheme("fp8_block", 128, "float32")
# A scheme and a recipe for each main loop of Hopper's FP8 tensor cores.
FP8_CORE_CASES = [
    (Scheme("int4", 128), "fp8_token"),
    (Scheme("int4_asym", 32, "float16"), "fp8_token"),
    (NVFP4, "fp8_token"),
    (MXFP4, "fp8_token"),
    (Scheme("fp8", None, "bfloat16"), "fp8_token"),
    (FP8_BLOCK, "fp8"),
]


def check_certain(y, layer, inputs, activations, input_scales=None):
    want, certain = quantizing_oracle.moe(layer, *inputs, activations, input_scales)
    assert certain.mean() > 0.6
    assert_close(y[certain], want[certain])


def thin_out(x, span=128):
    """Keeps one value in each span, at a place that differs between tokens.

    The FP8 tensor cores sum with 14 bits, which in the first GEMM would tip many codes of the
    second one's inputs. With such tokens the first is exact, and the second is dense.
    """
    kept, span = np.zeros_like(x), span or x.shape[1]
    for first in range(0, x.shape[1], span):
        width = min(span, x.shape[1] - first)
        places = np.arange(len(x)), first + (np.arange(len(x)) * 37 + first // span) % width
        kept[places] = span**0.5 * (
            x[places] + np.copysign(0.5, x[places])
        )  # float16 lacks the range for small ones
    return kept


def _round_to_bits(values, bits):
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(fractions, bits)), exponents - bits)


def on_fp8_cores(stored, format, group_size):
    """The weights that those multiply. 4-bit ones pass through float16 into E4M3."""
    if "fp8" in format:
        return decode(stored, format, group_size)
    scales = stored.scales
    if format.startswith("int"):
        scales = _round_to_bits(scales.astype(np.float32), 11)
    values = decode(stored._replace(scales=scales, global_scales=None), format, group_size)
    values, pairs = _round_to_bits(_round_to_bits(values, 11), 4), stored.global_scales
    return values if pairs is None else values * pairs[..., :1] / pairs[..., 1:]


def round_weights(layer):
    rounded = replace(layer)
    schemes = layer.scheme, layer.scheme, layer.down_scheme or layer.scheme
    pairs = zip(layer.stored, schemes, strict=True)
    rounded.values = tuple(m and on_fp8_cores(m, *scheme[:2]) for m, scheme in pairs)
    return rounded


def check_on_fp8_cores(y, layer, inputs, activations):
    check_certain(y, round_weights(layer), inputs, activations)
