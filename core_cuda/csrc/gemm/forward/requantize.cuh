// Quantizes a gated GEMM's tile in place, for the next GEMM, right after the epilogue has stored
// it. A scale's group spans several warps' outputs, which is why the values pass through the cache.
#pragma once

#include "gemm/forward/context.cuh"
#include "tokens/row_chunks.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx, class Sink>
__device__ __forceinline__ void requantize_into(const Ctx& context, RowBlock block, int tile_m,
                                                const Sink& sink) {
  constexpr int kThreads = Ctx::kConsumerThreads;
  // A thread takes a chunk of 16 values. So many cover a row, and so many rows make a pass.
  constexpr int kAcross = Ctx::kOutputs / 2 / kChunk, kDown = kThreads / kAcross;
  constexpr int kPasses = ceil_div(Ctx::kTokens, kDown);
  const unsigned thread = context.warp * kLanes + context.lane;
  const int chunk = tile_m * kAcross + thread % kAcross;
  const int count = 2 * chunk * kChunk < context.matrix().rows ? block.count : 0;
  ptx::named_barrier<kConsumers>(kThreads);
  const auto token = [&](int pass) -> int { return pass * kDown + thread / kAcross; };
  HalfRows::Words held[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (token(pass) < count)
      held[pass] = sink.rows.template at<HalfRows::Words>(block.first + token(pass), chunk);
  }
  // Not unrolled, as it is long. It cannot index registers then, so the held chunks move up.
#pragma unroll 1
  for (int pass = 0; pass * kDown < block.count; ++pass) {
    quantize_chunk<typename Ctx::T>(sink, {block.expert, block.first + token(pass), chunk}, held[0],
                                    token(pass) < count);
#pragma unroll
    for (int i = 1; i < kPasses; ++i) held[i - 1] = held[i];
  }
}

template <class Ctx>
__device__ __forceinline__ void requantize_tile(const Ctx& context, RowBlock block, int tile_m) {
  const Projection& projection = context.projection;
  const int width = context.matrix().rows / 2;
  const HalfRows rows{{projection.output, 2 * width}, kDtypeOf<typename Ctx::T>};
  if (Ctx::kDecode || projection.quantizing == Quantizing::kNvfp4) {
    requantize_into(context, block, tile_m, RoundedNvfp4<false>{rows, projection.output_scale});
  } else {
    requantize_into(context, block, tile_m, RoundedFp8{rows});
  }
}

}  // namespace twinmoe::gemm::forward
