"""Routes with twinmoe where vLLM's routing is one that it knows, which saves launches."""

from typing import Any

from torch import Tensor

import twinmoe.torch as tm
from twinmoe.vllm._kernels import choose_options
from twinmoe.vllm._method import Method
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

_ROUTERS = FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter, CPURouter
# With any of these, vLLM's router does more than choose by the scores.
_EXTRAS = (
    *("eplb_state", "capture_fn", "_routing_replay_out"),
    *("custom_routing_function", "_hash_indices_table", "bias_vl"),
)
_NEVER_PADDED = 2  # tokens: vLLM captures graphs for 1 and 2, and then for 4


def find_router(gate: Any, theirs: Any) -> tm.Router[Tensor] | None:
    """What computes the same as vLLM's `gate` and router, if anything does."""
    if (
        type(gate) not in (GateLinear, ReplicatedLinear)
        or type(gate.quant_method) is not UnquantizedLinearMethod
        or gate.weight.shape != (theirs.global_num_experts, gate.input_size)
        or gate.skip_bias_add
        or type(theirs) not in _ROUTERS
        or theirs.scoring_func not in ("softmax", "sigmoid")
        or any(getattr(theirs, name, None) is not None for name in _EXTRAS)
    ):
        return None
    bias = getattr(theirs, "e_score_correction_bias", None)
    groups, top_groups = 1, 1
    if getattr(theirs, "use_grouped_topk", type(theirs) is GroupedTopKRouter):
        groups, top_groups = theirs.num_expert_group, theirs.topk_group
        size, rest = divmod(theirs.global_num_experts, groups)
        if rest or size == 1 or size * top_groups < theirs.top_k:
            return None
    return tm.Router(
        weight=gate.weight,
        bias=gate.bias,
        top_k=theirs.top_k,
        scoring=theirs.scoring_func,
        selection_bias=bias,
        num_groups=groups,
        top_groups=top_groups,
        group_scoring="max" if bias is None else "top2",
        renormalize=bool(theirs.renormalize),
        scaling_factor=float(getattr(theirs, "routed_scaling_factor", 1)),
    )


def _find_padding(tokens: int, moe: Any) -> Tensor | None:
    """Which rows only fill up a captured batch. Routing them would read experts for nothing.

    The size must tell, as vLLM captures a whole model in the context of an eager step.
    """
    if not envs.VLLM_MOE_SKIP_PADDING or not _NEVER_PADDED < tokens <= (moe.max_capture_size or 0):
        return None
    padding: Tensor | None = get_forward_context().is_padding
    return padding if padding is not None and len(padding) == tokens else None


class TwinmoeRunner(MoERunner):
    def find_router(self) -> tm.Router[Tensor] | None:
        """Asked on every call, since vLLM attaches its recorders to a router at any time."""
        layer = self.routed_experts
        is_ours = isinstance(layer.quant_method, Method) and layer.quant_method.runs_in_place(layer)
        if not is_ours or self.shared_expert_gate is not None:
            return None
        return find_router(self.gate, self.router)

    def _route_and_run(self, x: Tensor, router: tm.Router[Tensor]) -> Tensor:
        layer, padding = self.routed_experts, _find_padding(x.shape[0], self.moe_config)
        method: Method = layer.quant_method
        if padding is None and layer.expert_map is None:
            assert method.experts is not None
            block = tm.Block(router=router, experts=method.experts)
            rows = x.shape[0] * router.top_k / layer.global_num_experts
            return tm.moe_block(x, block, **choose_options(method.experts, rows))
        ids, weights = tm.route(x, router)
        if padding is not None:
            ids.masked_fill_(padding[:, None], -1)
        return method.run(layer, x, ids, weights)

    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        router, shared = self.find_router(), self.shared_experts
        if router is None:
            return super()._forward_impl(
                hidden_states, router_logits, shared_experts_input, input_ids
            )
        if shared is None:
            return self._route_and_run(hidden_states, router)
        # Of these two calls, the one that suits the batch runs the shared expert.
        on_other_stream = shared.maybe_forward_async(shared_experts_input)
        shared(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        routed = self._route_and_run(hidden_states, router)
        if on_other_stream:
            shared.wait()
        return shared.output, routed
