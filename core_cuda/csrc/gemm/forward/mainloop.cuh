// Chooses the main loop for a tile: by the variant, the matrix's scales and the block's rows.
//
//   mainloop_decode.cuh   decode, with mma.sync
//   mainloop_wgmma.cuh    prefill, with wgmma
//   mainloop_mma.cuh      prefill, with mma.sync
//
// Each consumes the tile's k-tiles from the pipeline, adds into `acc`, and returns the factors that
// the accumulators still lack.
#pragma once

#include "gemm/forward/mainloop_decode.cuh"
#include "gemm/forward/mainloop_mma.cuh"
#include "gemm/forward/mainloop_wgmma.cuh"

namespace twinmoe::gemm::forward {

// A wgmma's N is part of the instruction, so each width has a loop of its own. This is the next
// below `tokens`, or 0. Widths are close where blocks usually are, and far apart where they are
// rare.
template <class Ctx, Scaling How, class ScaleType>
constexpr int next_width(int tokens) {
  if (tokens == kWidthStep) return 0;
  if (Ctx::kTwoWarpgroups && tokens <= 96) return tokens - 2 * kWidthStep;
  const bool rare_scales = How == Scaling::kShortPromote && std::is_void_v<ScaleType> &&
                           Ctx::Codec::kScales == Scales::kFloat;
  const bool fine = (Ctx::kKBlocks > 1 && !rare_scales) || takes_close_scales<Ctx>(tokens);
  return tokens - (fine ? kMmaN : kWidthStep);
}

// Runs the narrowest loop that holds the block's `count` tokens.
template <Scaling How, class ScaleType, int Tokens, class Ctx>
__device__ __forceinline__ typename Ctx::AccScales run_narrowest(const Ctx& context,
                                                                 PipelineState& state, int k_blocks,
                                                                 int count,
                                                                 typename Ctx::Acc& acc) {
  if constexpr (constexpr int kNext = next_width<Ctx, How, ScaleType>(Tokens); kNext > 0) {
    if (count <= kNext)
      return run_narrowest<How, ScaleType, kNext>(context, state, k_blocks, count, acc);
  }
  return WgmmaMainloop<Ctx, Tokens / kMmaN, How, ScaleType>(context, acc).run(state, k_blocks);
}

// `ScaleType` is the dtype of float scales, or void for a loop that takes any at some cost.
template <Scaling How, class ScaleType = void, class Ctx>
__device__ __forceinline__ typename Ctx::AccScales run_scaled(const Ctx& context,
                                                              PipelineState& state, int k_blocks,
                                                              int count, typename Ctx::Acc& acc) {
  if constexpr (Ctx::kDecode) {
    return run_decode_mainloop<How, ScaleType, Ctx::kFragsN>(context, state, count, acc);
  } else if constexpr (!Ctx::kWgmma) {
    return MmaMainloop<Ctx, How>(context, acc, count).run(state, k_blocks);
  } else {
    constexpr int kWidest = How == Scaling::kShortPromote ? kMaxShortGroupTokens : Ctx::kTokens;
    return run_narrowest<How, ScaleType, kWidest>(context, state, k_blocks, count, acc);
  }
}

// Short groups read four times the scales, so the common loops are compiled for their dtype.
template <class Ctx>
__device__ __forceinline__ typename Ctx::AccScales run_short_groups(const Ctx& context,
                                                                    PipelineState& state,
                                                                    int k_blocks, int count,
                                                                    typename Ctx::Acc& acc) {
  constexpr Scaling kHow = Ctx::kTwoWarpgroups ? Scaling::kShortRescale : Scaling::kShortPromote;
  if constexpr (Ctx::kDecode || (!Ctx::kTwoWarpgroups && Ctx::kGroups == Groups::kShort)) {
    const Dtype dtype = context.matrix().scales.dtype;
    if (dtype == Dtype::kBfloat16)
      return run_scaled<kHow, Bfloat16>(context, state, k_blocks, count, acc);
    if (dtype == Dtype::kFloat16)
      return run_scaled<kHow, Float16>(context, state, k_blocks, count, acc);
  }
  return run_scaled<kHow>(context, state, k_blocks, count, acc);
}

// `Variant::most_tokens` tells the planner which blocks this has a loop for.
template <class Ctx>
__device__ __forceinline__ typename Ctx::AccScales run_mainloop(const Ctx& context,
                                                                PipelineState& state, int k_blocks,
                                                                int count, typename Ctx::Acc& acc) {
  using enum Scaling;
  if constexpr (!Ctx::kScalesAcc) {
    return run_scaled<kInWeights>(context, state, k_blocks, count, acc);
  } else if constexpr (Ctx::Codec::kScales == Scales::kE8M0) {
    return run_scaled<kShortPromote>(context, state, k_blocks, count, acc);
  } else if constexpr (Ctx::kGroups == Groups::kShort) {
    return run_short_groups(context, state, k_blocks, count, acc);
  } else {
    if constexpr (Ctx::kGroups == Groups::kAny && !Ctx::kTwoWarpgroups) {
      if (context.matrix().short_groups())
        return run_short_groups(context, state, k_blocks, count, acc);
    }
    // Prefill tiles rescale, so batch invariance makes decode do the same.
    if constexpr (Ctx::kDecode) {
      if (!context.arguments.batch_invariant)
        return run_scaled<kLongPromote>(context, state, k_blocks, count, acc);
    }
    return run_scaled<kLongRescale>(context, state, k_blocks, count, acc);
  }
}

}  // namespace twinmoe::gemm::forward
