"""Between `Experts` and codes and scales in memory."""

import torch
from torch import Tensor
from twinmoe._weights import Experts, repacking
from twinmoe._weights.frontend import Frontend
from twinmoe._weights.matrices import QuantizedMatrix
from twinmoe.torch import _arguments, _binding, _pytrees


def _cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.to(getattr(torch, dtype))


def _is_concrete(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or tensor.untyped_storage().device.type == "meta":
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


FRONTEND = Frontend(_binding.call, _arguments.describe_all, torch, _cast, _is_concrete)


@_pytrees.with_static_shapes
def pack_experts(
    gate: QuantizedMatrix[Tensor] | None,
    up: QuantizedMatrix[Tensor],
    down: QuantizedMatrix[Tensor],
    format: str,
    group_size: int | None = None,
    *,
    hidden_act: str = "silu",
    clamp: float | None = None,
    weight_inputs: bool = False,
) -> Experts[Tensor]:
    """Packs weights that are quantized already, on their device and without loss.

    `format` may also be "unquantized". The other arguments are as in `quantize_experts`.
    """
    options = hidden_act, clamp, weight_inputs
    return repacking.pack_experts(FRONTEND, gate, up, down, format, group_size, *options)


def unpack_experts(
    experts: Experts[Tensor],
) -> tuple[QuantizedMatrix[Tensor] | None, QuantizedMatrix[Tensor], QuantizedMatrix[Tensor]]:
    """Copies of gate (or None), up and down in the layout "rows", on the experts' device."""
    return repacking.unpack_experts(FRONTEND, experts)
