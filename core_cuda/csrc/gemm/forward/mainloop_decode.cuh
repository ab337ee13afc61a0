// The decode main loop. At 8 tokens mma.sync issues as fast as wgmma and gives the same bits, and
// it lets each warp run on without waiting for its warpgroup.
#pragma once

#include "gemm/forward/act_order.cuh"
#include "gemm/forward/rescale.cuh"
#include "gemm/forward/stage_weights.cuh"

namespace twinmoe::gemm::forward {

template <Scaling How, class ScaleType, int FragsN, class Ctx>
__device__ __forceinline__ typename Ctx::AccScales run_decode_mainloop(const Ctx& context,
                                                                       PipelineState& state,
                                                                       int count,
                                                                       typename Ctx::Acc& acc) {
  if constexpr (FragsN > 1) {
    if (count <= (FragsN - 1) * kMmaN)
      return run_decode_mainloop<How, ScaleType, FragsN - 1>(context, state, count, acc);
  }
  static_assert(Ctx::kFragsM == 1);
  using Weights = StageWeights<Ctx>;
  using T = typename Ctx::T;
  constexpr int kFragsPerScale = frags_per_scale(How);
  const bool is_sm100 = ptx::has_clusters() && !ptx::kHasWgmma;
  const bool short_of_registers = Ctx::Codec::kBits == 8 || (Ctx::Codec::kZeroPoints && is_sm100);
  const bool gathers = context.gathers();
  // Which row of which of its four matrices this lane addresses for ldmatrix.
  const unsigned token = gathers ? context.warp : unsigned(context.lane) % 8;
  const unsigned matrix = unsigned(context.lane) / 8;
  Rescaler<Ctx> rescaler;
#pragma unroll 1
  for (int k_tile = context.split; k_tile < context.arguments.k_tiles; k_tile += context.splits()) {
    ptx::wait(context.full(state.stage), state.phase);
    Weights weights(context, state.stage);
    const char* row = context.inputs(state.stage) + token * 2 * kAtom;
    if constexpr (Ctx::kMayGather) {
      if (gathers) [[unlikely]] {
        gather_lone_token(context, k_tile, state.stage);
        row = context.shared + context.layout().gathered + token * 2 * kAtom;
      }
    }
    uint32_t inputs[FragsN][4];  // the B fragments of 32 inputs
    AccFragment unscaled[FragsN];
#pragma unroll
    for (int k = 0; k < Weights::kFragsK; ++k) {
      // Or ptxas would dequantize the whole k-tile first, and spill.
      if (short_of_registers && FragsN > 1 && k == Weights::kFragsK / 2) __syncwarp();
#pragma unroll
      for (int n = 0; n < FragsN && k % 2 == 0; ++n) {
        ptx::ldmatrix(inputs[n], row + n * Ctx::kFragNBytes + k / 4 * Ctx::kSwizzleAtomBytes +
                                     ((k % 4 * 2 + matrix) ^ token) * 16);
      }
      const auto fragment = weights.template fragment<kFragsPerScale>(0, k);
      if (How == Scaling::kLongRescale && k % kFragsPerScale == 0) {
        // A group of padding alone must not rescale: prefill tiles never reach it.
        const float next = weights.scale(rescaler.own_output(context), k);
        const bool present =
            k == 0 || (k_tile * Weights::kFragsK + k) * kMmaK < context.matrix().columns;
        rescaler.advance(present ? next : rescaler.unit());
        const OutputScales ratios = rescaler.ratios(0);
#pragma unroll
        for (int n = 0; n < FragsN; ++n) scale(acc[n][0], ratios);
      }
#pragma unroll
      for (int n = 0; n < FragsN; ++n) {
        if constexpr (How == Scaling::kShortPromote || How == Scaling::kLongPromote) {
          if (k % kFragsPerScale == 0) unscaled[n] = {};
          multiply<T>(unscaled[n], fragment, inputs[n] + k % 2 * 2);
          if ((k + 1) % kFragsPerScale == 0)
            add_scaled(acc[n][0], unscaled[n], weights.template scales<ScaleType>(0, k));
        } else {
          multiply<T>(acc[n][0], fragment, inputs[n] + k % 2 * 2);
        }
      }
    }
    context.release_stage(state.stage);
    state.advance(context.layout().stages);
  }
  return How == Scaling::kLongRescale ? rescaler.acc_scales() : Ctx::ones();
}

}  // namespace twinmoe::gemm::forward
