"""Quantized mixture-of-experts layers for PyTorch.

Notation: T tokens, E experts, k experts a token, H hidden size, I expert intermediate size.
"""

from torch import Tensor as _Tensor
from twinmoe import _layer, _packing
from twinmoe._weights import Block, Experts, Router
from twinmoe.torch import _arguments, _binding, _load, _pytrees

__all__ = [
    "Block",
    "Experts",
    "Router",
    "dequantize",
    "load_block",
    "moe",
    "moe_block",
    "quantize_experts",
    "route",
]

_pytrees.register()

load_block = _pytrees.with_static_shapes(_load.load_block)


def route(x: _Tensor, router: Router[_Tensor]) -> tuple[_Tensor, _Tensor]:
    """Chooses the experts of each token in `x` [T, H].

    Returns:
        ids: int32 [T, k], best first.
        weights: float32 [T, k].
    """
    return _layer.route(_binding.call, x, router)


def moe(
    x: _Tensor,
    experts: Experts[_Tensor],
    ids: _Tensor,
    weights: _Tensor,
    activations: str | None = None,
    batch_invariant: bool = False,
) -> _Tensor:
    """Each token's weighted sum of its experts' outputs, with the shape and dtype of `x`.

    Args:
        x: [T, H], bfloat16 or float16.
        experts: from `load_block` or `quantize_experts`.
        ids: [T, k], int32 or int64. An id outside [0, E) contributes zero; repeated ids add up.
        weights: [T, k], bfloat16, float16 or float32.
        activations: None keeps them in the dtype of `x`.
        batch_invariant: makes a token's bits independent of its position and of other tokens.
    """
    return _layer.moe(_binding.call, x, experts, ids, weights, activations, batch_invariant)


def moe_block(
    x: _Tensor, block: Block[_Tensor], activations: str | None = None, batch_invariant: bool = False
) -> _Tensor:
    """The router, the routed experts and the shared experts. The arguments are as in `moe`."""
    return _layer.moe_block(_binding.call, x, block, activations, batch_invariant)


@_pytrees.with_static_shapes
def quantize_experts(
    gate: _Tensor, up: _Tensor, down: _Tensor, format: str, group_size: int | None = None
) -> Experts[_Tensor]:
    """Quantizes and packs weights, on their device.

    Detach weights that require grad, or autograd keeps them alive as long as the result.

    Args:
        gate: [E, I, H], bfloat16, float16 or float32.
        up: like `gate`.
        down: [E, H, I].
        format: "int4".
        group_size: the inputs that share a scale: 32, 64, 128, or None for a whole row.
    """
    _arguments.check_together([("gate", gate), ("up", up), ("down", down)])
    return _packing.quantize_experts(
        _binding.call, _arguments.spec_of, gate, up, down, format, group_size
    )


def dequantize(experts: Experts[_Tensor]) -> tuple[_Tensor, _Tensor, _Tensor]:
    """The exact weights in float32: gate [E, I, H], up [E, I, H] and down [E, H, I]."""
    return _packing.dequantize(_binding.call, experts)
