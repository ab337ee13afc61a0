// The GEMM kernel for sm_80 and later: every warp copies, and multiplies with mma.sync.
#pragma once

#include "marlin/epilogue.cuh"
#include "marlin/loader.cuh"
#include "marlin/operands.cuh"

namespace twinmoe::marlin {

template <int Octets, int Halves, class Ctx>
__device__ __forceinline__ void multiply_halves(const Ctx& context, RingPosition position,
                                                int first_half, typename Ctx::Sums& sums) {
  using Weights = LaneWeights<Ctx, Halves>;
  const Weights weights(context, position.stage, first_half);
#pragma unroll
  for (int half = 0; half < Halves; ++half) {
    typename Weights::Fragment fragments[Ctx::kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * Ctx::kStrips; ++i) {
      fragments[i / 2][i % 2] = weights.fragment(i / 2, 2 * half + i % 2);
    }
    const int chunk = 4 * (first_half + half) + context.lane / 8;
    const auto* inputs = context.inputs(position.slot).at(context.lane % 8, chunk);
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      uint32_t tokens[4];
      ptx::load_matrices(tokens, inputs + octet * kOctet * 8);
#pragma unroll
      for (int strip = 0; strip < Ctx::kStrips; ++strip) {
        SumFragment unscaled{};
        SumFragment& target = Ctx::kScalesSums ? unscaled : sums[octet][strip];
        multiply<typename Ctx::T>(target, fragments[strip][0], tokens);
        multiply<typename Ctx::T>(target, fragments[strip][1], tokens + 2);
        if constexpr (Ctx::kScalesSums)
          weights.add_scaled(sums[octet][strip], unscaled, strip, half);
      }
    }
  }
}

// Multiplies one square, skipping the second half of the tile's tokens where the block has none.
template <class Ctx, int Octets = Ctx::kOctets>
__device__ __forceinline__ void multiply_square(const Ctx& context, RingPosition position,
                                                int count, typename Ctx::Sums& sums) {
  if constexpr (Octets == Ctx::kOctets && Octets > 1) {
    if (count <= Octets / 2 * kOctet)
      return multiply_square<Ctx, Octets / 2>(context, position, count, sums);
  }
  if constexpr (Ctx::kOctets <= 2) {
    multiply_halves<Octets, 2>(context, position, 0, sums);
  } else {
    // Wide tiles have the registers for one half at a time.
#pragma unroll 1
    for (int half = 0; half < 2; ++half) multiply_halves<Octets, 1>(context, position, half, sums);
  }
}

template <class Ctx>
__global__ void __launch_bounds__(Ctx::kThreads, Ctx::kBlocksPerSm)
    portable_gemm_kernel(const __grid_constant__ Arguments arguments) {
  const Ctx context{arguments};
  if (!arguments.early) ptx::follow_previous_kernel();

  // It is needed only between tiles, so it stays out of the registers.
  Schedule& schedule = context.template header<Schedule>();
  if (threadIdx.x == 0) schedule = Schedule(arguments, Ctx::kRows);
  __syncthreads();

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
  for (int index = 0; index < schedule.segments(); ++index) {
    const Segment segment = schedule.segment(index);
    const RowBlock block = arguments.projection.blocks[schedule.block(segment)];
    const bool has_work = context.panel(schedule.row_tile(segment)) < context.matrix().panels();

    typename Ctx::Sums sums = {};
    for (int step = segment.begin; step < segment.end; ++step) {
      // Past the barrier this step's operands have landed, and the last step's may be overwritten.
      ptx::wait_for_copies<Ctx::kStages - 2>();
      __syncthreads();
      fetch(true);
      if (has_work) multiply_square(context, position, block.count, sums);
      position.advance(context);
    }
    finish_segment(context, schedule, index, sums);
  }
}

}  // namespace twinmoe::marlin
