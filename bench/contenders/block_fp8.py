"""Block FP8 weights with FP8 activations, in vLLM 0.33's two ways on Hopper."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from vllm.model_executor.layers.fused_moe.deep_gemm_utils import deepgemm_moe_permute, ep_gather
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_default_config,
    invoke_fused_moe_triton_kernel,
)
from vllm.model_executor.layers.quantization.utils.fp8_utils import (
    silu_mul_per_token_group_quant_fp8_colmajor,
)
from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous, mk_alignment_scope

from bench.contenders import vllm_ops
from bench.contenders.layer import Layer, MoeLayer
from bench.contenders.vllm_ops import Fp8
from bench.suites.cases import Case, Settings
from bench.suites.workload import Batch, Matrix, make_weights, tile

BLOCK = 128


def _stored(matrix: Matrix, experts: int) -> Fp8:
    """[E, N, K] codes, and a scale for each block."""
    scales = (matrix.scales * matrix.global_scale).expand(-1, matrix.codes.shape[1] // BLOCK, -1)
    return Fp8(tile(matrix.codes, experts).view(torch.float8_e4m3fn), tile(scales, experts))


def _quantize(x: Tensor) -> Fp8:
    rows = vllm_ops.empty_fp8(x, len(x), x.shape[1], BLOCK)
    # The flags would ask for power-of-two scales, or other layouts of them.
    torch.ops._C.per_token_group_fp8_quant(
        x, *rows, BLOCK, 1e-10, -448.0, 448.0, False, False, False
    )
    return rows


def deepgemm(case: Case, settings: Settings) -> MoeLayer:
    """The rows are first copied into expert order, and padded to whole tiles."""
    vllm_ops.load(settings.peers)
    weights = make_weights(case, settings.device)
    gate_up, down = (_stored(matrix, case.experts) for matrix in weights)

    def run(batch: Batch) -> Tensor:
        codes, scales, ends, places, alignment = deepgemm_moe_permute(
            *_quantize(batch.x), batch.ids, case.experts, None, None, use_psum_layout=True
        )

        def project(a: tuple[Tensor, Tensor], matrix: Fp8) -> Tensor:
            product = batch.x.new_empty(len(codes), matrix.codes.shape[1])
            with mk_alignment_scope(alignment):
                m_grouped_fp8_gemm_nt_contiguous(
                    a, tuple(matrix), product, ends, use_psum_layout=True
                )
            return product

        hidden = silu_mul_per_token_group_quant_fp8_colmajor(
            project((codes, scales), gate_up),
            use_ue8m0=False,
            expert_ends=ends,
            expert_alignment=alignment,
        )
        y = torch.empty_like(batch.x)
        ep_gather(project(hidden, down), batch.ids, batch.weights, places, None, y)
        return y

    return Layer(run, weights.dense)


def _tunings(case: Case) -> dict[int, Any]:
    """By token count. An H100 without a tuning of its own borrows the H200's, and vice versa."""
    folder = Path(str(files("vllm")), "model_executor/layers/fused_moe/configs")
    pattern = "E={},N={},*NVIDIA_H[12]00*,dtype=fp8_w8a8,block_shape=?128,128?.json"
    paths = sorted(folder.glob(pattern.format(case.experts, case.intermediate)))
    if not paths:
        return {}
    entries = json.loads(paths[-1 if "H200" in torch.cuda.get_device_name() else 0].read_text())
    return {int(key): tuning for key, tuning in entries.items() if key.isdecimal()}


def triton(case: Case, settings: Settings) -> MoeLayer:
    """`fused_moe_kernel`, which gathers its rows through indices."""
    vllm_ops.load(settings.peers)
    weights, tunings = make_weights(case, settings.device), _tunings(case)
    gate_up, down = (_stored(matrix, case.experts) for matrix in weights)
    sizes = case.experts, case.intermediate, case.hidden, case.top_k

    def run(batch: Batch) -> Tensor:
        x, ids, rows = batch.x, batch.ids, batch.ids.numel()
        if tunings:
            tuning = tunings[min(tunings, key=lambda tokens: abs(tokens - len(x)))]
        else:
            tuning = get_default_config(len(x), *sizes, "fp8_w8a8", [BLOCK, BLOCK])
        block_rows = tuning["BLOCK_SIZE_M"]
        blocks: tuple[Tensor | None, Tensor, Tensor]
        if 4 * rows > case.experts:
            blocks = vllm_ops.sort_into_blocks(ids, case.experts, block_rows)
        else:  # so few rows take a block each, unsorted
            blocks = None, ids.flatten(), ids.new_full((1,), rows * block_rows)

        def project(a: Fp8, is_down: bool) -> Tensor:
            matrix = down if is_down else gate_up
            product = x.new_empty(*ids.shape, matrix.codes.shape[1])
            invoke_fused_moe_triton_kernel(
                A=a.codes,
                B=matrix.codes,
                C=product,
                A_scale=a.scales,
                B_scale=matrix.scales,
                topk_weights=batch.weights if is_down else None,
                sorted_token_ids=blocks[0],
                expert_ids=blocks[1],
                num_tokens_post_padded=blocks[2],
                mul_routed_weight=is_down,
                top_k=1 if is_down else case.top_k,
                config=tuning,
                compute_type=getattr(tl, settings.dtype),
                use_fp8_w8a8=True,
                use_int8_w8a8=False,
                use_int8_w8a16=False,
                use_int4_w4a16=False,
                per_channel_quant=False,
                block_shape=[BLOCK, BLOCK],
            )
            return product

        raised = project(_quantize(x), is_down=False).view(rows, -1)
        hidden, y = vllm_ops.empty_fp8(x, rows, case.intermediate, BLOCK), torch.empty_like(x)
        torch.ops._C.silu_and_mul_per_block_quant(hidden.codes, raised, hidden.scales, BLOCK)
        torch.ops._moe_C.moe_sum(project(hidden, is_down=True), y)
        return y

    return Layer(run, weights.dense)
