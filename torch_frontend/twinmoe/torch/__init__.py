"""Quantized mixture-of-experts layers for PyTorch.

Notation: T tokens, E experts, k experts a token, H hidden size, I expert intermediate size.
"""

import os as _os
import typing as _typing

from torch import Tensor as _Tensor
from torch import concatenate as _concatenate
from torch import dtype as _dtype
from twinmoe import _expert_parallel as _parallel
from twinmoe._expert_parallel import Dispatched, FusedBuffer
from twinmoe._functional import layer as _layer
from twinmoe._weights import Block, Experts, Lora, Router, Weight
from twinmoe._weights import quantizing as _quantizing
from twinmoe._weights import unpacking as _unpacking
from twinmoe._weights.matrices import QuantizedMatrix
from twinmoe.torch import _arguments, _binding, _group, _load, _out, _packing, _pytrees, _replay
from twinmoe.torch._activations import (
    masked_act_quant,
    masked_quant,
    masked_silu_mul,
    nvfp4_dequantize,
    nvfp4_quantize,
)
from twinmoe.torch._expert_parallel import combine, dispatch, expert_parallel_moe
from twinmoe.torch._fused import fused_buffer
from twinmoe.torch._modules import MoeBlock
from twinmoe.torch._packing import pack_experts, unpack_experts
from twinmoe.torch._stages import combine_tokens, group_tokens, grouped_matmul
from twinmoe.torch._whole_model import record_routing, replay_routing, set_options, update_weights

__all__ = [
    "Block",
    "Dispatched",
    "Experts",
    "FusedBuffer",
    "Lora",
    "MoeBlock",
    "QuantizedMatrix",
    "Router",
    "Weight",
    "combine",
    "combine_tokens",
    "dequantize",
    "dispatch",
    "expert_parallel_moe",
    "from_pretrained",
    "fused_buffer",
    "group_tokens",
    "grouped_matmul",
    "linear",
    "load_block",
    "load_blocks",
    "load_tensor",
    "load_weight",
    "masked_act_quant",
    "masked_quant",
    "masked_silu_mul",
    "moe",
    "moe_batched",
    "moe_block",
    "nvfp4_dequantize",
    "nvfp4_quantize",
    "pack_experts",
    "quantize_experts",
    "quantize_weight",
    "record_routing",
    "replay_routing",
    "route",
    "save_block",
    "set_options",
    "unpack_experts",
    "update_weights",
]

_pytrees.register()

load_block = _pytrees.with_static_shapes(_load.load_block)
load_blocks = _pytrees.with_static_shapes(_load.load_blocks)
load_tensor = _load.load_tensor
load_weight = _pytrees.with_static_shapes(_load.load_weight)
save_block = _load.save_block


def route(
    x: _Tensor,
    router: Router[_Tensor],
    token_ids: _Tensor | None = None,
    *,
    ids: _Tensor | None = None,
) -> tuple[_Tensor, _Tensor]:
    """Chooses the experts of each token in `x` [T, H].

    `token_ids` [T] is read only by a router that has a `table`. `ids` [T, k] replace the
    router's choice, but for a token whose first is negative, and its scores then weight them.

    Returns:
        ids: int32 [T, k], best first.
        weights: float32 [T, k].
    """
    return _layer.route(_binding.call, x, *_replay.REPLAYER.fix(x, router, token_ids, ids))


def moe(
    x: _Tensor,
    experts: Experts[_Tensor],
    ids: _Tensor,
    weights: _Tensor,
    activations: str | None = None,
    batch_invariant: bool = False,
    *,
    expert_map: _Tensor | None = None,
    expected_share: float | None = None,
    x_scales: _Tensor | None = None,
    dtype: _dtype | None = None,
    out: _Tensor | None = None,
    lora: Lora[_Tensor] | None = None,
) -> _Tensor:
    """Each token's weighted sum of its experts' outputs, with the shape and dtype of `x`.

    Args:
        x: [T, H], bfloat16 or float16.
        experts: from `load_block` or `quantize_experts`.
        ids: [T, k], int32 or int64. An id outside [0, E) contributes zero; repeated ids add up.
        weights: [T, k], bfloat16, float16 or float32.
        activations: quantizes the inputs of both GEMMs: "fp8" with a scale for 128 values,
            "fp8_token" with one for a token, "nvfp4", or "nvfp4_dynamic" to ignore a checkpoint's
            calibrated scales. None keeps their 16 bits.
        batch_invariant: makes a token's bits independent of its position and of other tokens.
        expert_map: int32 [all experts], each id's index in `experts`, or -1 if it is absent.
        expected_share: about the share of `ids` that are in range, if many are not. It chooses the
            tiles, and any value is safe.
        x_scales: float32 [T, H / 128], for an `x` that arrives in float8_e4m3fn.
        dtype: of the result for such an `x`. The default is bfloat16.
        out: takes the result, and is returned.
        lora: low-rank adapters, one for each of `experts`.
    """
    call = _binding.call if out is None else _out.call_into(out, experts)
    name = None if dtype is None else _arguments.dtype_name(dtype)
    return _layer.moe(
        call,
        x,
        experts,
        ids,
        weights,
        activations,
        batch_invariant,
        None,
        expert_map,
        x_scales,
        name,
        (False, expected_share),
        lora,
    )


def moe_batched(
    x: _Tensor,
    experts: Experts[_Tensor],
    counts: _Tensor,
    activations: str | None = None,
    batch_invariant: bool = False,
    *,
    weights: _Tensor | None = None,
    expected_count: float | None = None,
    x_scales: _Tensor | None = None,
    dtype: _dtype | None = None,
    out: _Tensor | None = None,
    lora: Lora[_Tensor] | None = None,
) -> _Tensor:
    """Runs each expert on the first `counts` of its rows. The other rows' outputs are unspecified.

    Args:
        x: [E, max_tokens, H].
        counts: [E], clamped to [0, max_tokens].
        weights: [E, max_tokens], each row's routing weight.
        expected_count: about the mean of `counts`. It saves launches, and any value is safe.
        x_scales: [E, max_tokens, H / 128]. This and the rest are as in `moe`.
    """
    call = _binding.call if out is None else _out.call_into(out, experts)
    options = activations, batch_invariant, weights, expected_count, x_scales
    name = None if dtype is None else _arguments.dtype_name(dtype)
    return _layer.moe_batched(call, x, experts, counts, *options, name, _layer.NO_HINTS, lora)


def moe_block(
    x: _Tensor,
    block: Block[_Tensor],
    activations: str | None = None,
    batch_invariant: bool = False,
    *,
    token_ids: _Tensor | None = None,
    ids: _Tensor | None = None,
    group: _group.GroupName = None,
    mode: str | None = None,
    max_tokens: int | None = None,
    padding: _Tensor | None = None,
    buffer: FusedBuffer | None = None,
    lora: Lora[_Tensor] | None = None,
) -> _Tensor:
    """The router, the routed experts and the shared expert. Arguments are as in `route` and `moe`.

    Given a `group`, the routed experts run as in `expert_parallel_moe`, which explains the rest.
    """
    options = _parallel.block_options(
        group, mode, activations, batch_invariant, max_tokens, padding, buffer
    )
    if ids is not None:
        block, token_ids = _replay.REPLAYER.fix_block(x, block, token_ids, ids)
    if options is None:
        return _layer.moe_block(
            _binding.call, x, block, activations, batch_invariant, token_ids, lora
        )
    run = _group.eager_if(mode == "high_throughput", _parallel.moe_block)
    return run(_binding.call, _group.Group(group, x), x, block, padding, options, token_ids, lora)


def linear(
    x: _Tensor,
    weight: Weight[_Tensor],
    batch_invariant: bool = False,
    *,
    activations: str | None = None,
) -> _Tensor:
    """x @ weight.T + bias, for `x` [T, K] in bfloat16 or float16.

    `activations`, "fp8" or "fp8_token", quantizes `x` as in `moe`.
    """
    return _layer.linear(_binding.call, x, weight, batch_invariant, activations)


@_pytrees.with_static_shapes
def quantize_experts(
    gate: _Tensor | None,
    up: _Tensor,
    down: _Tensor,
    format: str,
    group_size: int | None = None,
    *,
    scales: float | tuple[_typing.Any, _typing.Any, _typing.Any] | None = None,
    gate_bias: _Tensor | None = None,
    up_bias: _Tensor | None = None,
    down_bias: _Tensor | None = None,
    hidden_act: str = "silu",
    clamp: float | None = None,
    weight_inputs: bool = False,
) -> Experts[_Tensor]:
    """Quantizes and packs weights, on their device.

    Detach weights that require grad, or autograd keeps them alive as long as the result.

    Args:
        gate: [E, I, H], bfloat16, float16 or float32; None for "relu2".
        up: [E, I, H].
        down: [E, H, I].
        format: "int4", "int4_asym", "int8", "int8_asym", "fp8", "fp8_tensor", "fp8_block",
            "nvfp4" or "mxfp4".
        group_size: the inputs that share a scale. None is the format's own, or else a whole row.
        scales: in place of the format's own. A number divides each group's largest magnitude. Or
            gate's, up's and down's, each an array [E, N, groups] or a `QuantizedMatrix`.
        gate_bias: [E, I]. `up_bias` goes with it; `down_bias` is [E, H].
        hidden_act: "silu", "gelu", "gelu_tanh", "swiglu_oai", "situ" or "relu2".
        clamp: limits the gate from above and up on both sides, before the activation.
        weight_inputs: routing weights multiply an expert's input and not its output.
    """
    return _quantizing.quantize_experts(
        _packing.FRONTEND,
        gate,
        up,
        down,
        format,
        group_size,
        scales=scales,
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down_bias,
        hidden_act=hidden_act,
        clamp=clamp,
        weight_inputs=weight_inputs,
    )


@_pytrees.with_static_shapes
def quantize_weight(
    weight: _Tensor, format: str, group_size: int | None = None, *, bias: _Tensor | None = None
) -> Weight[_Tensor]:
    """Quantizes and packs `weight` [N, K] and `bias` [N] for `linear`; see `quantize_experts`."""
    return _quantizing.quantize_weight(_packing.FRONTEND, weight, format, group_size, bias=bias)


@_typing.overload
def dequantize(experts: Experts[_Tensor]) -> tuple[_Tensor | None, _Tensor, _Tensor]: ...
@_typing.overload
def dequantize(experts: Weight[_Tensor]) -> _Tensor: ...
def dequantize(experts: Experts[_Tensor] | Weight[_Tensor]) -> _typing.Any:
    """Exact float32 weights: gate and up [E, I, H] and down [E, H, I], or a Weight's [N, K]."""
    return _unpacking.dequantize(_binding.call, experts, _concatenate)


def from_pretrained(
    path: str | _os.PathLike[str],
    quantize: str | None = None,
    *,
    group_size: int | None = None,
    group: _group.GroupName = None,
    batch_invariant: bool = False,
    **kwargs: _typing.Any,
) -> _typing.Any:
    """Loads a transformers model whose MoE blocks and quantized dense layers run on twinmoe.

    Args:
        path: the checkpoint's folder or its Hugging Face id.
        quantize: a format of `quantize_experts`, for the routed experts of a plain checkpoint.
        group_size: goes with `quantize`, as in `quantize_experts`.
        group: a process group, each of whose ranks then loads only its share of the experts.
        batch_invariant: as in `moe`, for every packed layer.
        kwargs: those of transformers' `from_pretrained`, such as `device_map` and `dtype`.
    """
    try:
        from twinmoe.torch import _pretrained
    except ImportError as error:
        raise ImportError(f"from_pretrained needs twinmoe[transformers]: {error}") from error
    return _pretrained.from_pretrained(path, quantize, group_size, group, batch_invariant, kwargs)
