"""Between `Experts` and codes and scales in memory."""

import jax
import jax.numpy as jnp
from twinmoe._weights import Experts, repacking
from twinmoe._weights.frontend import Frontend
from twinmoe._weights.matrices import QuantizedMatrix
from twinmoe.jax import _arguments, _binding


def _is_concrete(array: jax.Array) -> bool:
    return not isinstance(array, jax.core.Tracer)


FRONTEND = Frontend(_binding.call, _arguments.describe_all, jnp, jnp.astype, _is_concrete)


def pack_experts(
    gate: QuantizedMatrix[jax.Array] | None,
    up: QuantizedMatrix[jax.Array],
    down: QuantizedMatrix[jax.Array],
    format: str,
    group_size: int | None = None,
    *,
    hidden_act: str = "silu",
    clamp: float | None = None,
    weight_inputs: bool = False,
) -> Experts[jax.Array]:
    """Packs weights that are quantized already, on their device and without loss.

    `format` may also be "unquantized". The other arguments are as in `quantize_experts`.
    """
    options = hidden_act, clamp, weight_inputs
    return repacking.pack_experts(FRONTEND, gate, up, down, format, group_size, *options)


def unpack_experts(
    experts: Experts[jax.Array],
) -> tuple[
    QuantizedMatrix[jax.Array] | None, QuantizedMatrix[jax.Array], QuantizedMatrix[jax.Array]
]:
    """Copies of gate (or None), up and down in the layout "rows", on the experts' device."""
    return repacking.unpack_experts(FRONTEND, experts)
