// The GEMM kernel for sm_80 and later: every warp copies, and multiplies with mma.sync.
#pragma once

#include "marlin/epilogue.cuh"
#include "marlin/loader.cuh"
#include "marlin/step_mma.cuh"

namespace twinmoe::marlin {

template <class Ctx>
__device__ __forceinline__ void run_portable(const Ctx& context) {
  const Arguments& arguments = context.arguments;
  if (!arguments.early) ptx::follow_previous_kernel();

  const Schedule& schedule = share_schedule(context);

  if (arguments.early) {
    Loader<Ctx>::start_weights(context, schedule, Ctx::kStages - 1);
    ptx::follow_previous_kernel();
  }
  Loader<Ctx> loader;
  const auto fetch = [&](bool with_weights) {
    if (loader.has_next(context, schedule)) loader.copy_next(context, with_weights);
    ptx::commit_copies();  // even when empty, so that the count of groups stays the same
  };
#pragma unroll 1
  for (int stage = 0; stage < Ctx::kStages - 1; ++stage) fetch(!arguments.early);

  RingPosition position;
  for_each_segment(
      context, schedule, [&](const Segment& segment, typename Ctx::Sums& sums) TWINMOE_INLINED {
        const bool has_work = context.panel(segment.row_tile) < context.matrix().panels();
        for (int step = segment.begin; step < segment.end; ++step) {
          // Past the barrier this step's operands have landed, and the last step's may be
          // overwritten.
          ptx::wait_for_copies<Ctx::kStages - 2>();
          __syncthreads();
          fetch(true);
          if (has_work) multiply_square(context, position, segment.block.count, sums);
          position.advance(context);
        }
      });
}

template <class Ctx>
__global__ void __launch_bounds__(Ctx::kThreads, Ctx::kBlocksPerSm)
    portable_gemm_kernel(const __grid_constant__ Arguments arguments) {
  // On sm_90a only mixed operand types come here, so the rest need not be compiled.
  if constexpr (ptx::kMayLackWgmma || Ctx::Codec::kScales == Scales::kNone)
    run_portable(Ctx{arguments});
}

}  // namespace twinmoe::marlin
