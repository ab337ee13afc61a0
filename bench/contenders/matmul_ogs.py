"""OpenAI's `matmul_ogs`, on MXFP4 or bfloat16 weights, with vLLM 0.33's layouts and routing."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import (
    make_routing_data,
)
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

from bench.contenders.layer import Layer, MoeLayer
from bench.suites.cases import Case, Settings
from bench.suites.workload import Batch, Matrix, make_extras, make_weights, pack_nibbles, tile

# Only once vLLM is imported does its copy of the package go by this name.
ogs: Any = import_module("triton_kernels.matmul_ogs")
swiglu_fn = import_module("triton_kernels.swiglu").swiglu_fn

NO_CLAMP = 1e30


def _projection(matrix: Matrix, bias: Tensor | None, experts: int, alternate: bool) -> Any:
    """With `alternate`, gate's and up's rows take turns, as the fused activation wants."""
    order = torch.arange(matrix.codes.shape[1], device=matrix.codes.device)
    if alternate:
        order = order.view(2, -1).T.flatten()
    if matrix.format == "mxfp4":
        exponents = (127 + (matrix.scales * matrix.global_scale).log2()).round().byte()
        weight, _, scales = _swizzle_mxfp4(
            tile(pack_nibbles(matrix.codes[:, order]), experts),
            tile(exponents.expand(-1, len(order), -1), experts),
        )
    else:
        weight, scales = tile(matrix.dense()[:, order].bfloat16(), experts).mT, None
    return partial(
        ogs.matmul_ogs,
        w=weight,
        bias=None if bias is None else tile(bias[:, order].float(), experts),
        precision_config=ogs.PrecisionConfig(weight_scale=scales),
    )


def build(case: Case, settings: Settings) -> MoeLayer:
    weights, extras = make_weights(case, settings.device), make_extras(case, settings)
    no_bias = weights.down.scales.new_zeros(len(weights.down.codes), case.intermediate)
    gate_bias, up_bias = (no_bias if bias is None else bias.float() for bias in extras[:2])
    alpha = 1.702
    if case.hidden_act == "silu":  # the fused activation is gpt-oss's, which adds 1 to up
        alpha, up_bias = 1.0, up_bias - 1
    specs = ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"))
    activation = ogs.FusedActivation(specs, (alpha, case.clamp or NO_CLAMP), 2)

    ogs.update_opt_flags_constraints({"split_k": None})  # an earlier case's swizzling sets it
    bias = torch.cat([gate_bias, up_bias], 1)
    gate_up = _projection(weights.gate_up, bias, case.experts, alternate=True)
    down = _projection(weights.down, extras.down_bias, case.experts, alternate=False)

    def run(batch: Batch) -> Tensor:
        routing, gather, scatter = make_routing_data(batch.ids, batch.weights, case.experts)
        hidden = gate_up(
            batch.x, routing_data=routing, gather_indx=gather, fused_activation=activation
        )
        y: Tensor = down(
            hidden, routing_data=routing, scatter_indx=scatter, gammas=routing.gate_scal
        )
        return y

    return Layer(run, lambda: weights.dense()._replace(extras=extras))
