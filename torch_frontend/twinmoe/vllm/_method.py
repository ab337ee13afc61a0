"""A quantization method whose weights vLLM creates and loads, and twinmoe packs and runs."""

import functools
import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

import twinmoe.torch as tm
from twinmoe.vllm import _formats, _kernels, _support, _weights
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.utils.math_utils import round_up

_MODULES = [importlib.import_module(_formats.PACKAGE + name) for name in _formats.METHODS]
_DEEPSEEK_FP8 = _formats.Scheme("fp8_block", 128, block_rows=128)


class Method(FusedMoEMethodBase):
    """Goes before the class that vLLM chose, whose `create_weights` it keeps."""

    scheme: _formats.Scheme
    activation: _support.Activation
    starts_from_dummy: bool
    experts: tm.Experts[Tensor] | None = None
    is_packed = False  # from packing until a reload fills the checkpoint's parameters again

    is_monolithic = False
    supports_eplb = True
    skip_forward_padding = has_unpadded_output = accepts_quantized_input = False

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: Any,
    ) -> tuple[int, int]:
        """Only what the exchange between ranks needs, and gpt-oss's shards of whole groups."""
        sizes = hidden_size, intermediate_size_per_partition
        hidden, width = FusedMoEMethodBase.maybe_roundup_sizes(
            self, *sizes, act_dtype, moe_parallel_config
        )
        is_gpt_oss = self.method_name == "GptOssMxfp4MoEMethod"
        return hidden, round_up(width, 32) if is_gpt_oss else width

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        # vLLM frees a model only if its loaders refer to their layer as bound methods do.
        sizes["weight_loader"] = MethodType(_blanking(type(layer).weight_loader), layer)
        super().create_weights(layer=layer, **sizes)
        _weights.blank_parameters(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not _weights.find_parameters(layer):
            return  # nothing was loaded since the last time
        self.is_packed = True
        if self.experts is not None or not self.starts_from_dummy:
            _weights.check_scales(layer, self.scheme)
        arrays, structure = tree_flatten(_weights.take_experts(layer, self.scheme, self.activation))
        if self.experts is None:
            parameters = [nn.Parameter(array, requires_grad=False) for array in arrays]
            self.experts = experts = tree_unflatten(parameters, structure)
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = _kernels.make_kernel(layer, self.moe_quant_config, experts)
        else:
            # Reloaded weights go where captured graphs expect them.
            parameters, expected = tree_flatten(self.experts)
            if structure != expected:
                raise ValueError(f"the new weights of {layer.layer_name} differ in their biases")
            for parameter, array in zip(parameters, arrays, strict=True):
                parameter.data.copy_(array)
        # As parameters with the expert on axis 0, they are rebalanced and put to sleep by vLLM.
        for index, parameter in enumerate(parameters):
            layer.register_parameter(f"packed_{index}", parameter)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """How tokens travel between ranks: in FP8 where vLLM's own kernels would have them so."""
        exchanged = self.moe.moe_parallel_config.use_all2all_kernels
        if exchanged and self.scheme == _DEEPSEEK_FP8 and self.moe.hidden_dim % 128 == 0:
            return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
        return FusedMoEQuantConfig.make()

    def runs_in_place(self, layer: Any) -> bool:
        """Whether tokens need no dispatch and no weighting before they reach the experts."""
        stays = type(self.moe_kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
        return stays and self.moe.pcp_size == 1 and not layer.apply_router_weight_on_input

    def run(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        assert self.experts is not None
        options = _kernels.choose_options(self.experts, ids.numel() / layer.global_num_experts)
        return tm.moe(x, self.experts, ids, weights, expert_map=layer.expert_map, **options)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Any:
        if self.runs_in_place(layer):
            return self.run(layer, x, topk_ids, topk_weights)
        # Of the weights, vLLM reads only how many experts there are.
        counted = torch.empty(layer.local_num_experts, 0, 0, device="meta")
        return self.moe_kernel.apply(
            x,
            counted,
            counted,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


def _blanking(load: Callable[..., Any]) -> Callable[..., Any]:
    """A reload tries its weights on meta tensors, and then loads them into fresh memory."""

    @functools.wraps(load)
    def blank_and_load(layer: Any, param: Tensor, *args: Any, **kwargs: Any) -> Any:
        if layer.quant_method.is_packed and not param.is_meta and _weights.find_parameters(layer):
            layer.quant_method.is_packed = False
            _weights.blank_parameters(layer)
        return load(layer, param, *args, **kwargs)

    return blank_and_load


@contextmanager
def _without_kernels() -> Iterator[None]:
    """A method's constructor looks for a kernel of vLLM's, and raises if none fits."""
    # Unless it is to run on Marlin, compressed-tensors refuses scales that span a row.
    answers = {
        "check_moe_marlin_supports_config": True,
        "select_wna16_moe_backend": (WNA16MoEBackend.MARLIN, _kernels.StandardExperts),
    }
    with ExitStack() as patches:
        for module in _MODULES:
            for name in list(vars(module)):
                if name in answers or re.fullmatch(r"select_\w+_backend", name):
                    answer = answers.get(name, (None, _kernels.StandardExperts))
                    patches.enter_context(mock.patch.object(module, name, return_value=answer))
        yield


@functools.cache
def _subclass(theirs: type) -> type:
    """It keeps vLLM's name, by which the loader decides how to read."""
    return type(theirs)(theirs.__name__, (Method, theirs), {"__module__": __name__})


def make_method(layer: Any, make_theirs: Callable[[], Any]) -> Any:
    """Raises `Unsupported` for a layer that is to stay with vLLM."""
    config, moe = get_current_vllm_config(), layer.moe_config
    _support.check_engine(config, layer)
    activation = _support.find_activation(moe)
    with _without_kernels():
        method = make_theirs()
    scheme = _formats.find_scheme(method)
    method.__class__ = _subclass(method.__class__)
    method.scheme, method.activation = scheme, activation
    # Cached weights in the layout of vLLM's kernels would pass for the checkpoint's.
    method.supports_pre_processed_weights = False
    method.starts_from_dummy = config.load_config.load_format == "dummy"
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    padded = method.maybe_roundup_sizes(*sizes, moe.in_dtype, moe.moe_parallel_config)
    _support.check_sizes(scheme, activation, *padded)
    return method
