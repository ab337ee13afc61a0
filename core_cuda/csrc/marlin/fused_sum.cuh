// The sum over each token's rows, inside the last GEMM: for each token and panel, the warp that
// stores the last row adds them all.
#pragma once

#include "marlin/context.cuh"

namespace twinmoe::marlin {

template <class Ctx>
__device__ __forceinline__ void sum_finished_tokens(const Ctx& context, RowBlock block, int panel) {
  const FusedSum& fused = context.arguments.fused_sum;
  if (!fused.arrivals) return;

  int finished = -1;  // lane l looks after the block's row l
  __syncwarp();
  if (context.lane < block.count) {
    const int token = fused.row_tokens[block.first + context.lane];
    const int expected = fused.sum.count_rows(token) * (kStripsPerPanel / Ctx::kStrips);
    const int earlier = ptx::arrive(&fused.arrivals[token * context.matrix().panels() + panel]);
    if (earlier + 1 == expected) finished = token;
  }
  __syncwarp();

  constexpr int kLanesEach = kSquare / TokenSum::kWidth;
  const int column = panel * kSquare + context.lane % kLanesEach * TokenSum::kWidth;
#pragma unroll 1
  for (int first = 0; first < block.count; first += kLanes / kLanesEach) {
    const int token = __shfl_sync(kWholeWarp, finished, first + context.lane / kLanesEach);
    if (token >= 0 && column < fused.sum.hidden)
      fused.sum.template store<typename Ctx::T>(token, column);
  }
}

// No warp arrives for a token that has no rows.
template <class Ctx>
__device__ __forceinline__ void sum_unrouted_tokens(const Ctx& context) {
  const FusedSum& fused = context.arguments.fused_sum;
  if (!fused.arrivals) return;
  for (int token = blockIdx.x; token < fused.sum.tokens; token += gridDim.x) {
    if (fused.sum.count_rows(token) > 0) continue;
    constexpr int kStride = Ctx::kWarps * kLanes * TokenSum::kWidth;
    for (int column = threadIdx.x * TokenSum::kWidth; column < fused.sum.hidden;
         column += kStride) {
      fused.sum.template store<typename Ctx::T>(token, column);
    }
  }
}

}  // namespace twinmoe::marlin
