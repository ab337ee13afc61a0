"""Every op, declared once as its shape rule.

A rule's signature gives the torch schema. Its body is the eager check, the torch fake and the JAX
result shapes, so it never branches on the token count: that would recompile for each count.
"""

from twinmoe._ops.layer import linear, moe, route
from twinmoe._ops.packing import dequantize, pack_codes, pack_scales, quantize

__all__ = ["dequantize", "linear", "moe", "pack_codes", "pack_scales", "quantize", "route"]
