"""twinmoe as the experts between vLLM's dispatch and combine, in both activation formats."""

import functools
from typing import Any

import torch
from torch import Tensor

import twinmoe.torch as tm
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.platforms import current_platform

Shape = tuple[int, ...]

_FP8_RECIPES = {"fp8_block": "fp8", "fp8": "fp8_token", "fp8_tensor": "fp8_token"}
_FEWEST_FP8_ROWS = 128  # of an expert. With fewer, 16-bit activations are as fast, and more exact.


@functools.cache
def _is_hopper() -> bool:
    return bool(current_platform.is_device_capability(90))


def choose_options(experts: tm.Experts[Tensor], rows: float) -> dict[str, Any]:
    """For a call that gives an expert `rows` on average.

    vLLM takes FP8 experts only from checkpoints that were made for FP8 activations.
    """
    invariant = envs.VLLM_BATCH_INVARIANT
    quantizes = rows >= _FEWEST_FP8_ROWS and not invariant and _is_hopper()
    recipe = _FP8_RECIPES.get(experts.format) if quantizes else None
    return {"batch_invariant": invariant, "activations": recipe}


class Experts(mk.FusedMoEExpertsModular):
    experts: tm.Experts[Tensor]

    # vLLM asks these while it chooses among its own kernels. _support.py has chosen already.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda _: True)
    _supports_quant_scheme = staticmethod(lambda *_: True)

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: Any,
    ) -> tuple[Shape, Shape, Shape]:
        """Only the output's: a call finds its own scratch."""
        return (0,), (0,), (M, K) if self.max_num_tokens is None else (local_num_experts, M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        # In the batched format the ids are this rank's own. Others are likely to send as many.
        rows = topk_ids.numel() * (self.num_dispatchers or 1) / global_num_experts
        options = choose_options(self.experts, rows)
        options["out"] = output
        if a1q_scale is not None:
            options |= {"x_scales": a1q_scale, "dtype": output.dtype, "activations": "fp8"}
        if self.max_num_tokens is None:
            # If the weights go on the inputs, the dispatch has applied them.
            weights = (
                torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
            )
            tm.moe(hidden_states, self.experts, topk_ids, weights, expert_map=expert_map, **options)
        else:
            counts = expert_tokens_meta.expert_num_tokens
            tm.moe_batched(hidden_states, self.experts, counts, expected_count=rows, **options)


class StandardExperts(Experts):
    """Takes [tokens, H] and their routing, and gives the weighted sums."""

    @staticmethod
    def activation_format() -> Any:
        # From 0.36 DeepEP v2 asks for kernels that skip rows whose ids are all -1, as ours do.
        formats = mk.FusedMoEActivationFormat
        return getattr(formats, "PaddedStandard", formats.Standard)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()


class BatchedExperts(Experts):
    """Takes [experts, max_tokens, H] and counts, and leaves the weighting to the combine."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()


def make_kernel(layer: Any, quant_config: Any, experts: tm.Experts[Tensor]) -> Any:
    moe, tables = layer.moe_config, layer._expert_routing_tables()
    exchange = maybe_make_prepare_finalize(moe, quant_config, tables, allow_new_interface=True)
    kernels: Experts
    if exchange.activation_format == BatchedExperts.activation_format():
        sizes = exchange.max_num_tokens_per_rank(), exchange.num_dispatchers()
        kernels = BatchedExperts(moe, quant_config, *sizes)
    else:
        kernels = StandardExperts(moe, quant_config)
    kernels.experts = experts
    return mk.FusedMoEKernel(exchange, kernels)
