"""Every op, declared once as its shape rule.

A rule's signature gives the torch schema. Its body is the eager check, the torch fake and the JAX
result shapes, so it never branches on the token count: that would recompile for each count.
"""

from twinmoe._ops.activations import (
    masked_quantize,
    masked_silu_mul,
    nvfp4_dequantize,
    nvfp4_quantize,
)
from twinmoe._ops.block import block_front, moe_block, route
from twinmoe._ops.exchange import group_tokens, pack_tokens, sum_rows, unpack_tokens
from twinmoe._ops.fused import fused_moe, leave_fused
from twinmoe._ops.layer import grouped_matmul, linear, moe, moe_batched
from twinmoe._ops.packing import (
    dequantize,
    identify,
    pack_codes,
    pack_scales,
    quantize,
    unpack,
)
from twinmoe._ops.training import (
    grouped_matmul_backward,
    linear_backward,
    moe_backward,
    moe_batched_backward,
    moe_batched_forward,
    moe_forward,
    route_backward,
    sum_rows_backward,
)

__all__ = [
    "block_front",
    "dequantize",
    "fused_moe",
    "group_tokens",
    "grouped_matmul",
    "grouped_matmul_backward",
    "identify",
    "leave_fused",
    "linear",
    "linear_backward",
    "masked_quantize",
    "masked_silu_mul",
    "moe",
    "moe_backward",
    "moe_batched",
    "moe_batched_backward",
    "moe_batched_forward",
    "moe_block",
    "moe_forward",
    "nvfp4_dequantize",
    "nvfp4_quantize",
    "pack_codes",
    "pack_scales",
    "pack_tokens",
    "quantize",
    "route",
    "route_backward",
    "sum_rows",
    "sum_rows_backward",
    "unpack",
    "unpack_tokens",
]
