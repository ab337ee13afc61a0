"""From the parameters that vLLM's loader has filled to `Experts`.

A parameter's name is "w13_" for gate and up, or "w2_" for down, and then what it holds.
"""

from typing import Any

import torch
from torch import Tensor

import twinmoe.torch as tm
from twinmoe.vllm._formats import Scheme
from twinmoe.vllm._seam import misfit
from twinmoe.vllm._support import Activation

# The field of `QuantizedMatrix` that each becomes. Activations keep their 16 bits, so their scales
# have none. Those without one stay on the layer, as a reload may send them after it is packed.
_FIELDS = {
    **dict.fromkeys(["weight", "weight_packed", "qweight"], "codes"),
    **dict.fromkeys(["weight_scale", "weight_scale_inv", "scales"], "scales"),
    **dict.fromkeys(["weight_zero_point", "qzeros"], "zeros"),
    **dict.fromkeys(["weight_shape", "input_scale", "input_global_scale"], None),
    "weight_scale_2": "global_scale",
    "weight_global_scale": "global_divisor",
    "bias": "bias",
}
_GLOBAL_FIELDS = {"global_scale", "global_divisor"}
# A calibrated global scale is the largest weight over 2688.
_MAX_GLOBAL_SCALE = 2.0**16


def find_parameters(layer: Any) -> dict[str, tuple[str, str]]:
    """The matrix and the field of each parameter that is still to be packed."""
    found = {}
    for name, _ in layer.named_parameters(recurse=False):
        matrix, _, kind = name.partition("_")
        if matrix in ("w13", "w2"):
            if kind not in _FIELDS:
                raise misfit(f"its experts have a parameter {name}")
            if field := _FIELDS[kind]:
                found[name] = matrix, field
    return found


def blank_parameters(layer: Any) -> None:
    """Before loading, so that a missing global scale is noticed, and padding adds nothing."""
    moe = layer.moe_config
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    is_padded = sizes != (moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded)
    for name, (_, field) in find_parameters(layer).items():
        if field in _GLOBAL_FIELDS:
            getattr(layer, name).data.fill_(torch.nan)
        elif is_padded:
            getattr(layer, name).data.zero_()


def _is_usable(field: str, tensor: Tensor, format: str) -> bool:
    if field == "global_scale":
        return bool((tensor.abs() <= _MAX_GLOBAL_SCALE).all())
    if field == "global_divisor":
        return bool((tensor.isfinite() & (tensor.abs() >= 1 / _MAX_GLOBAL_SCALE)).all())
    if field == "scales" and format.endswith("fp4"):
        nan = 0x7F if format == "nvfp4" else 0xFF
        return not (tensor.view(torch.uint8) & nan == nan).any()
    return field != "scales" or bool(tensor.isfinite().all())


def check_scales(layer: Any, scheme: Scheme) -> None:
    """Tools leave an expert that saw no token at 0, Inf or whatever the memory held."""
    for name, (_, field) in find_parameters(layer).items():
        if not _is_usable(field, getattr(layer, name).data, scheme.format):
            raise ValueError(
                f"{layer.layer_name}.{name} is missing from the checkpoint, not finite or out of "
                "range; were all experts calibrated?"
            )


def _split(tensor: Tensor, axis: int, interleaved: bool) -> tuple[Tensor, ...]:
    """Gate's and up's, as copies, so that the whole can be freed before packing takes its room."""
    pairs = torch.unflatten(tensor, axis, (-1, 2) if interleaved else (2, -1))
    parts = pairs.unbind(axis + 1 if interleaved else axis)
    return tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)


def _to_matrix(fields: dict[str, Tensor], scheme: Scheme) -> tm.QuantizedMatrix[Tensor]:
    for name in fields.keys() & _GLOBAL_FIELDS:
        fields[name] = fields[name].flatten()
    if scheme.format == "fp8_tensor":
        fields["scales"] = fields["scales"].view(-1, 1, 1)
    if scheme.format == "fp8_block":
        rows = fields["codes"].shape[1]
        fields["scales"] = fields["scales"].repeat_interleave(scheme.block_rows, 1)[:, :rows]
    if "zeros" in fields and fields["zeros"].dtype == torch.uint8:  # packed along N into bytes
        experts, _, groups = fields["zeros"].shape
        words = fields["zeros"].mT.flatten().view(torch.int32)
        fields["zeros"] = words.view(experts, groups, -1).mT
    return tm.QuantizedMatrix(**fields, layout=scheme.layout)  # type: ignore[arg-type]


def take_experts(layer: Any, scheme: Scheme, activation: Activation) -> tm.Experts[Tensor]:
    """Packs the checkpoint's parameters, and removes them from the layer."""
    moe, gated = layer.moe_config, activation.hidden_act != "relu2"
    gate: dict[str, Tensor] = {}
    up: dict[str, Tensor] = {}
    down: dict[str, Tensor] = {}
    for name, (matrix, field) in find_parameters(layer).items():
        tensor = getattr(layer, name).data
        delattr(layer, name)
        # GPTQ's method makes zero points and biases whether or not they mean anything.
        if (field == "zeros" and not scheme.format.endswith("_asym")) or (
            field == "bias" and not moe.has_bias and name not in layer._loaded_expert_biases
        ):
            continue
        if matrix == "w2":
            # Tensor shards are summed, so one of them adds the bias.
            down[field] = torch.zeros_like(tensor) if field == "bias" and moe.tp_rank else tensor
        elif gated:
            axis = 1 if scheme.layout == "rows" else tensor.ndim - 1
            gate[field], up[field] = _split(tensor, axis, activation.interleaved)
        else:
            up[field] = tensor
    del tensor  # or the last parameter would outlive its copies
    return tm.pack_experts(
        _to_matrix(gate, scheme) if gated else None,
        _to_matrix(up, scheme),
        _to_matrix(down, scheme),
        scheme.format,
        scheme.group_size,
        hidden_act=activation.hidden_act,
        clamp=activation.clamp,
    )
