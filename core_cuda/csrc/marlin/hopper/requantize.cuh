// Ends the epilogue of a gated GEMM by quantizing its tile for the next one, in place. A group's
// values come from several warps, which is why they pass through the cache.
#pragma once

#include "marlin/hopper/context.cuh"
#include "rows/chunks.cuh"

namespace twinmoe::marlin::hopper {

template <int AtOnce, class Ctx, class Sink>
__device__ __forceinline__ void requantize_into(const Ctx& context, RowBlock block, int row_tile,
                                                const Sink& sink) {
  constexpr int kThreads = Ctx::kWarps * kLanes;
  constexpr int kAcross = Ctx::kRows / 2 / kChunk, kDown = kThreads / kAcross;
  const unsigned thread = context.warp * kLanes + context.lane;
  const int chunk = row_tile * kAcross + thread % kAcross;
  const int count = 2 * chunk * kChunk < context.matrix().rows ? block.count : 0;
  ptx::meet<2>(kThreads);
#pragma unroll 1
  for (int first = 0; first < block.count; first += AtOnce * kDown) {
    const auto token = [&](int i) -> int { return first + i * kDown + thread / kAcross; };
    HalfRows::Words held[AtOnce] = {};
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      if (token(i) < count)
        held[i] = sink.rows.template at<HalfRows::Words>(block.first + token(i), chunk);
    }
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      quantize_chunk<typename Ctx::T>(sink, {block.expert, block.first + token(i), chunk}, held[i],
                                      token(i) < count);
    }
  }
}

template <class Ctx>
__device__ __forceinline__ void requantize_tile(const Ctx& context, RowBlock block, int row_tile) {
  const Projection& projection = context.projection;
  const int width = context.matrix().rows / 2;
  const HalfRows rows{{projection.output, 2 * width},
                      kIsBfloat16<typename Ctx::T> ? Dtype::kBfloat16 : Dtype::kFloat16};
  constexpr int kAtOnce = Ctx::kWarps == 8 ? 2 : 1;
  if constexpr (Ctx::kFp8Cores) {
    requantize_into<4>(context, block, row_tile, Fp8Operands{rows.rows, width});
  } else if (Ctx::kNarrow || projection.quantizing == Quantizing::kNvfp4) {
    requantize_into<kAtOnce>(context, block, row_tile,
                             Rounded<Nvfp4Recipe>{rows, projection.output_scale});
  } else {
    requantize_into<kAtOnce>(context, block, row_tile, Rounded<Fp8Recipe>{rows, {}});
  }
}

}  // namespace twinmoe::marlin::hopper
