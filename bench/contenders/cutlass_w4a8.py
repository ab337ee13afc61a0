"""CUTLASS's grouped GEMM of int4 weights and FP8 tokens, as vLLM 0.33 calls it on Hopper."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import (
    MoEPermuteScratch,
    moe_permute,
    moe_unpermute,
)

from bench.contenders import vllm_ops
from bench.contenders.layer import Layer, MoeLayer
from bench.contenders.vllm_ops import Fp8
from bench.suites.cases import Case, Settings
from bench.suites.workload import Batch, Matrix, make_weights, pack_nibbles, tile


def _quantize(x: Tensor) -> Fp8:
    rows = vllm_ops.empty_fp8(x, len(x), x.shape[1], group_size=x.shape[1])
    torch.ops._C.dynamic_per_token_scaled_fp8_quant(rows.codes, x, rows.scales, None)
    return rows


class _Projection:
    def __init__(self, matrix: Matrix, case: Case) -> None:
        ops, (_, rows, columns) = torch.ops._C, matrix.codes.shape
        signed = tile(pack_nibbles(matrix.codes ^ 8), case.experts).view(torch.int32)
        # A group's scale is FP8, under a float32 one for the row. The benchmark's are exact in
        # FP8, so this peer's error lacks one rounding that a real checkpoint would add.
        by_group = tile(matrix.scales.mT.expand(-1, -1, rows), case.experts).to(torch.float8_e4m3fn)
        self._by_row = matrix.scales.new_full((case.experts, rows, 1), matrix.global_scale)
        torch.cuda.synchronize()  # the packing ops do not use torch's stream
        self._codes, code_strides = ops.cutlass_encode_and_reorder_int4b_grouped(signed)
        self._by_group = ops.cutlass_pack_scale_fp8(by_group)
        torch.cuda.synchronize()

        def strides(each: int | list[int]) -> Tensor:
            return torch.tensor([each] * case.experts, device=signed.device)

        self._strides = strides(columns), code_strides, strides(rows), strides([rows, 0])
        self._group_size = case.group_size

    def __call__(self, a: Fp8, starts: Tensor, shapes: Tensor) -> Tensor:
        product = a.codes.new_empty(len(a.codes), self._by_row.shape[1], dtype=torch.bfloat16)
        scales = a.scales, self._by_row, self._by_group, self._group_size
        torch.ops._C.cutlass_w4a8_moe_mm(
            product, a.codes, self._codes, *scales, starts[:-1], shapes, *self._strides, None
        )
        return product


def build(case: Case, settings: Settings) -> MoeLayer:
    vllm_ops.load(settings.peers)
    ops, weights = torch.ops._C, make_weights(case, settings.device)
    gate_up, down = (_Projection(matrix, case) for matrix in weights)
    scratch = MoEPermuteScratch(case.experts, case.experts, weights.down.codes.device)

    def run(batch: Batch) -> Tensor:
        x, ids = batch.x, batch.ids
        codes, scales, starts, places, _ = moe_permute(
            *_quantize(x), ids, case.experts, scratch=scratch
        )
        first, second = ids.new_empty(case.experts, 3), ids.new_empty(case.experts, 3)
        ops.get_cutlass_moe_mm_problem_sizes_from_expert_offsets(
            starts, first, second, case.intermediate, case.hidden, True
        )
        hidden, y = x.new_empty(ids.numel(), case.intermediate), torch.empty_like(x)
        ops.silu_and_mul(hidden, gate_up(Fp8(codes, scales), starts, first))
        moe_unpermute(y, down(_quantize(hidden), starts, second), batch.weights, places, starts)
        return y

    return Layer(run, weights.dense)
