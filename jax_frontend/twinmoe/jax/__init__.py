"""twinmoe for JAX. The functions run eagerly and under jit, vmap, scan and shard_map."""

import typing as _typing
from functools import partial as _partial

import jax
from twinmoe import _expert_parallel as _parallel
from twinmoe._expert_parallel import Dispatched, FusedBuffer
from twinmoe._functional import layer as _layer
from twinmoe._weights import Block, Experts, Lora, Router, Weight
from twinmoe._weights import TensorShards as _TensorShards
from twinmoe._weights import quantizing as _quantizing
from twinmoe._weights import unpacking as _unpacking
from twinmoe._weights.matrices import QuantizedMatrix
from twinmoe.jax import _arguments, _group, _packing, _replay, _tensor_parallel
from twinmoe.jax._activations import (
    masked_act_quant,
    masked_quant,
    masked_silu_mul,
    nvfp4_dequantize,
    nvfp4_quantize,
)
from twinmoe.jax._binding import call as _call
from twinmoe.jax._expert_parallel import combine, dispatch, expert_parallel_moe
from twinmoe.jax._fused import fused_buffer
from twinmoe.jax._load import load_block, load_blocks, load_tensor, load_weight, save_block
from twinmoe.jax._mixed import jit_if_mixed as _jit_if_mixed
from twinmoe.jax._packing import pack_experts, unpack_experts
from twinmoe.jax._stages import combine_tokens, group_tokens, grouped_matmul

__all__ = [
    "Block",
    "Dispatched",
    "Experts",
    "FusedBuffer",
    "Lora",
    "QuantizedMatrix",
    "Router",
    "Weight",
    "combine",
    "combine_tokens",
    "dequantize",
    "dispatch",
    "expert_parallel_moe",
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
    "route",
    "save_block",
    "unpack_experts",
]


def route(
    x: jax.Array,
    router: Router[jax.Array],
    token_ids: jax.Array | None = None,
    *,
    ids: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Chooses experts for x [T, H]. Returns int32 ids and float32 weights, both [T, k].

    `token_ids` [T] is read only by a router that has a `table`. `ids` [T, k] replace the
    router's choice, but for a token whose first is negative, and its scores then weight them.
    """
    return _layer.route(_call, x, *_replay.REPLAYER.fix(x, router, token_ids, ids))


def moe(
    x: jax.Array,
    experts: Experts[jax.Array],
    ids: jax.Array,
    weights: jax.Array,
    activations: str | None = None,
    batch_invariant: bool = False,
    *,
    expert_map: jax.Array | None = None,
    expected_share: float | None = None,
    x_scales: jax.Array | None = None,
    dtype: jax.typing.DTypeLike | None = None,
    lora: Lora[jax.Array] | None = None,
) -> jax.Array:
    """Returns the weighted sum of each token's experts, in the shape and dtype of x.

    Args:
        x: [T, H], in bfloat16 or float16.
        experts: from `load_block` or `quantize_experts`.
        ids: [T, k]. An id outside [0, E) contributes zero.
        weights: [T, k].
        activations: quantizes the inputs of both GEMMs: "fp8" with a scale for 128 values,
            "fp8_token" with one for a token, "nvfp4", or "nvfp4_dynamic" to ignore a checkpoint's
            calibrated scales. None keeps their 16 bits.
        batch_invariant: makes each token's bits independent of the other tokens.
        expert_map: int32 [all experts], each id's index in `experts`, or -1 if it is absent.
        expected_share: about the share of `ids` that are in range, if many are not. It chooses the
            tiles, and any value is safe.
        x_scales: float32 [T, H / 128], for an `x` that arrives in float8_e4m3fn.
        dtype: of the result for such an `x`. The default is bfloat16.
        lora: low-rank adapters, one for each of `experts`.
    """
    name = None if dtype is None else _arguments.dtype_name(dtype)

    def run(experts: _typing.Any, x: jax.Array, *tokens: _typing.Any) -> jax.Array:
        ids, weights, x_scales = tokens
        options = activations, batch_invariant, None, expert_map, x_scales, name
        layer = _jit_if_mixed(_layer.moe, experts, x=x, ids=ids, weights=weights)
        return layer(_call, x, experts, ids, weights, *options, (False, expected_share), lora)

    tokens = x, ids, weights, x_scales
    if isinstance(experts, _TensorShards):
        _tensor_parallel.refuse_lora(lora)
        return _tensor_parallel.sum_channels(run, (experts,), tokens, batch_invariant)
    return run(experts, *tokens)


def moe_batched(
    x: jax.Array,
    experts: Experts[jax.Array],
    counts: jax.Array,
    activations: str | None = None,
    batch_invariant: bool = False,
    *,
    weights: jax.Array | None = None,
    expected_count: float | None = None,
    x_scales: jax.Array | None = None,
    dtype: jax.typing.DTypeLike | None = None,
    lora: Lora[jax.Array] | None = None,
) -> jax.Array:
    """Runs each expert on the first `counts` of its rows. The other rows' outputs are unspecified.

    Args:
        x: [E, max_tokens, H].
        counts: [E], clamped to [0, max_tokens].
        weights: [E, max_tokens], each row's routing weight.
        expected_count: about the mean of `counts`. It saves launches, and any value is safe.
        x_scales: [E, max_tokens, H / 128]. This and the rest are as in `moe`.
    """
    options = activations, batch_invariant, weights, expected_count, x_scales
    name = None if dtype is None else _arguments.dtype_name(dtype)
    return _layer.moe_batched(_call, x, experts, counts, *options, name, _layer.NO_HINTS, lora)


def moe_block(
    x: jax.Array,
    block: Block[jax.Array],
    activations: str | None = None,
    batch_invariant: bool = False,
    *,
    token_ids: jax.Array | None = None,
    ids: jax.Array | None = None,
    group: _group.GroupName = None,
    mode: str | None = None,
    max_tokens: int | None = None,
    padding: jax.Array | None = None,
    buffer: FusedBuffer | None = None,
    lora: Lora[jax.Array] | None = None,
) -> jax.Array:
    """The router, the routed experts and the shared expert. Arguments are as in `route` and `moe`.

    Given a `group`, the routed experts run as in `expert_parallel_moe`, which explains the rest.
    """
    options = _parallel.block_options(
        group, mode, activations, batch_invariant, max_tokens, padding, buffer
    )
    block, token_ids = _replay.REPLAYER.fix_block(x, block, token_ids, ids)

    def run(block: Block[jax.Array], x: jax.Array, *tokens: _typing.Any) -> jax.Array:
        padding, token_ids = tokens
        if options is None:
            experts = getattr(block, "experts", None)
            layer = _jit_if_mixed(_layer.moe_block, experts, x=x, token_ids=token_ids)
            return layer(_call, x, block, activations, batch_invariant, token_ids, lora)
        ranks = _group.Group(group)
        return _parallel.moe_block(_call, ranks, x, block, padding, options, token_ids, lora)

    if isinstance(getattr(block, "experts", None), _TensorShards):
        _tensor_parallel.refuse_lora(lora)
        return _tensor_parallel.sum_block(run, block, (x, padding, token_ids), batch_invariant)
    return run(block, x, padding, token_ids)


def linear(
    x: jax.Array,
    weight: Weight[jax.Array],
    batch_invariant: bool = False,
    *,
    activations: str | None = None,
) -> jax.Array:
    """x @ weight.T + bias, for `x` [T, K] in bfloat16 or float16.

    `activations`, "fp8" or "fp8_token", quantizes `x` as in `moe`.
    """
    run = _partial(_layer.linear, _call, batch_invariant=batch_invariant, activations=activations)
    if isinstance(weight, _TensorShards):
        return _tensor_parallel.linear(run, x, weight, batch_invariant)
    return run(x, weight)


def quantize_experts(
    gate: jax.Array | None,
    up: jax.Array,
    down: jax.Array,
    format: str,
    group_size: int | None = None,
    *,
    scales: float | tuple[_typing.Any, _typing.Any, _typing.Any] | None = None,
    gate_bias: jax.Array | None = None,
    up_bias: jax.Array | None = None,
    down_bias: jax.Array | None = None,
    hidden_act: str = "silu",
    clamp: float | None = None,
    weight_inputs: bool = False,
) -> Experts[jax.Array]:
    """Quantizes and packs weights, on their device.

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


def quantize_weight(
    weight: jax.Array, format: str, group_size: int | None = None, *, bias: jax.Array | None = None
) -> Weight[jax.Array]:
    """Quantizes and packs `weight` [N, K] and `bias` [N] for `linear`; see `quantize_experts`."""
    return _quantizing.quantize_weight(_packing.FRONTEND, weight, format, group_size, bias=bias)


@_typing.overload
def dequantize(experts: Experts[jax.Array]) -> tuple[jax.Array | None, jax.Array, jax.Array]: ...
@_typing.overload
def dequantize(experts: Weight[jax.Array]) -> jax.Array: ...
def dequantize(experts: Experts[jax.Array] | Weight[jax.Array]) -> _typing.Any:
    """Exact float32 weights: gate and up [E, I, H] and down [E, H, I], or a Weight's [N, K]."""
    return _unpacking.dequantize(_call, experts, jax.numpy.concatenate)
