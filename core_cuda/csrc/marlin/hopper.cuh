// The GEMM kernel for Hopper. Some warps only copy, and the others only multiply: with mma.sync for
// narrow tiles, and with wgmma for wide ones.
#pragma once

#include "marlin/epilogue.cuh"
#include "marlin/loader.cuh"
#include "marlin/step_mma.cuh"
#include "marlin/step_wgmma.cuh"

namespace twinmoe::marlin {

// Runs a segment with the narrowest wgmma that holds `count` tokens.
template <int Span, class Ctx, int Octets = Ctx::kOctets>
__device__ __forceinline__ void multiply_wide(const Ctx& context, RingPosition& position, int steps,
                                              int count, typename Ctx::Sums& sums) {
  if constexpr (Octets > 2) {
    if (count <= (Octets - 2) * kOctet) {
      return multiply_wide<Span, Ctx, Octets - 2>(context, position, steps, count, sums);
    }
  }
  SumFragment unscaled[Ctx::kOctets] = {};
#pragma unroll 1
  for (; steps > 0; --steps) {
    ptx::wait(context.full(position.stage), position.lap);
    ptx::show_copies_to_wgmma();
    multiply_square_async<Octets, Span>(context, position, context.empty(position.stage), unscaled,
                                        sums);
    position.advance(context);
  }
}

// A warp past the end of the matrix multiplies stale weights, which is simpler, and wgmma needs it.
template <class Ctx>
__device__ __forceinline__ void consume(const Ctx& context, const Schedule& schedule) {
  if (context.arguments.early) ptx::follow_previous_kernel();
  RingPosition position;
  for_each_segment(context, schedule,
                   [&](const Segment& segment, typename Ctx::Sums& sums) TWINMOE_INLINED {
                     // Shuffled, so that they count as uniform.
                     const int steps = __shfl_sync(kWholeWarp, segment.end - segment.begin, 0);
                     const int count = __shfl_sync(kWholeWarp, segment.block.count, 0);
                     constexpr Scales kScales = Ctx::Codec::kScales;
                     if constexpr (!Ctx::kWgmma) {
#pragma unroll 1
                       for (int step = 0; step < steps; ++step) {
                         ptx::wait(context.full(position.stage), position.lap);
                         multiply_square(context, position, count, sums);
                         ptx::arrive_as_warp(context.empty(position.stage));
                         position.advance(context);
                       }
                     } else if (kScales == Scales::kE8M0 ||
                                (kScales == Scales::kFloat && context.arguments.scale_by_halves)) {
                       multiply_wide<2>(context, position, steps, count, sums);
                     } else {
                       multiply_wide<4>(context, position, steps, count, sums);
                     }
                   });
}

template <class Ctx>
__device__ __forceinline__ void produce(const Ctx& context, const Schedule& schedule) {
  const int started = context.arguments.early ? Ctx::kStages : 0;
  if (context.arguments.early) {
    Loader<Ctx>::start_weights(context, schedule, started);
    ptx::follow_previous_kernel();
  }
  Loader<Ctx> loader;
  for (int step = 0; loader.has_next(context, schedule); ++step) {
    const RingPosition position = loader.position();
    ptx::wait(context.empty(position.stage), position.lap ^ 1);  // passes at once on the first lap
    loader.copy_next(context, step >= started);
    ptx::arrive_after_copies(context.full(position.stage));
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <class Ctx>
__global__ void __launch_bounds__(Ctx::kThreads, Ctx::kBlocksPerSm)
    hopper_gemm_kernel(const __grid_constant__ Arguments arguments) {
  if constexpr (ptx::kHasWgmma) {
    const Ctx context{arguments};
    if (context.warp == 1 && context.lane < Ctx::kStages) {
      // Every copying thread arrives for its inputs, and every copying warp for its weights.
      ptx::initialize(context.full(context.lane), Ctx::kLoaderWarps * (kLanes + 1));
      ptx::initialize(context.empty(context.lane), Ctx::kWarps);
    }
    if (!arguments.early) ptx::follow_previous_kernel();
    const Schedule& schedule = share_schedule(context);

    if (context.warp >= Ctx::kWarps) {
      if constexpr (Ctx::kWgmma) ptx::shrink_registers<40>();
      produce(context, schedule);
    } else {
      if constexpr (Ctx::kWgmma) ptx::grow_registers<232>();
      consume(context, schedule);
    }
  }
}

}  // namespace twinmoe::marlin
