// The GEMM kernel for Hopper: one warpgroup copies, and two multiply with wgmma.
//
// A warpgroup alternates between waiting for the tensor cores and scaling their sums. The two fall
// out of step, so that one's arithmetic fills the other's wait.
#pragma once

#include "marlin/epilogue.cuh"
#include "marlin/loader.cuh"
#include "marlin/operands.cuh"
#include "ptx/hopper.cuh"

namespace twinmoe::marlin {

template <int Stages>
struct HopperHeader {
  Schedule schedule;
  ptx::Barrier full[Stages], empty[Stages];
};

// One square for the first `Octets` of tokens. The tensor cores sum `Span` fragments between
// scales.
template <int Octets, int Span, class Ctx>
__device__ __forceinline__ void multiply_square_async(const Ctx& context, RingPosition position,
                                                      ptx::Barrier& empty, SumFragment* unscaled,
                                                      typename Ctx::Sums& sums) {
  using Weights = LaneWeights<Ctx, 2>;
  // A batch is what one wait covers: as many strips as there are registers for unscaled sums.
  constexpr int kTogether = 2 * Octets <= Ctx::kOctets ? Ctx::kStrips : 1;
  constexpr int kPerSpan = Ctx::kStrips / kTogether, kBatches = 4 / Span * kPerSpan;

  const Weights weights(context, position.stage, 0);
  const uint64_t inputs = ptx::describe_swizzled(&context.inputs(position.slot));
  typename Weights::Fragment fragments[kBatches][Span * kTogether];
  const auto strip_of = [](int batch, int i) {
    return batch % kPerSpan * kTogether + i % kTogether;
  };
  const auto index_of = [](int batch, int i) { return batch / kPerSpan * Span + i / kTogether; };
  const auto decode = [&](int batch) {
#pragma unroll
    for (int i = 0; i < Span * kTogether; ++i) {
      fragments[batch][i] = weights.fragment(strip_of(batch, i), index_of(batch, i));
      ptx::pin(fragments[batch][i].words);
    }
  };

  // Were it a constant, ptxas would give each batch's sums fresh registers, and spill.
  const bool never = context.arguments.run == 0;
  decode(0);
#pragma unroll
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto target = [&](int octet, int i) -> SumFragment& {
      return Ctx::kScalesSums ? unscaled[i % kTogether * Octets + octet]
                              : sums[octet][strip_of(batch, i)];
    };
    ptx::begin_wgmma();
#pragma unroll
    for (int i = 0; i < Span * kTogether; ++i) {
      ptx::wgmma<Octets * kOctet, kIsBfloat16<typename Ctx::T>>(
          [&](int r) -> float& { return target(r / 4, i).values[r % 4]; },
          fragments[batch][i].words, inputs + index_of(batch, i) * ptx::kDescriptorStep,
          !Ctx::kScalesSums || i >= kTogether || never);
    }
    ptx::commit_wgmma();
    if (batch + 1 < kBatches) decode(batch + 1);
    ptx::wait_for_wgmma();
    if (batch + 1 == kBatches) ptx::arrive_as_warp(empty);
#pragma unroll
    for (int n = 0; n < Octets * kTogether; ++n) {
      const int octet = n / kTogether, strip = strip_of(batch, n);
      ptx::pin(target(octet, n).values);
      if constexpr (Ctx::kScalesSums) {
        weights.add_scaled(sums[octet][strip], target(octet, n), strip, index_of(batch, 0) / 2);
      }
    }
  }
}

// Runs `steps` steps with the narrowest instruction that holds `count` tokens.
template <int Span, class Ctx, int Octets = Ctx::kOctets>
__device__ __forceinline__ void multiply_segment(const Ctx& context, RingPosition& position,
                                                 int steps, int count, typename Ctx::Sums& sums) {
  if constexpr (Octets > 2) {
    if (count <= (Octets - 2) * kOctet) {
      return multiply_segment<Span, Ctx, Octets - 2>(context, position, steps, count, sums);
    }
  }
  auto& header = context.template header<HopperHeader<Ctx::kStages>>();
  SumFragment unscaled[Ctx::kOctets] = {};
#pragma unroll 1
  for (; steps > 0; --steps) {
    ptx::wait(header.full[position.stage], position.lap);
    ptx::show_copies_to_wgmma();
    multiply_square_async<Octets, Span>(context, position, header.empty[position.stage], unscaled,
                                        sums);
    position.advance(context);
  }
}

template <class Ctx>
__device__ __forceinline__ void produce(const Ctx& context, HopperHeader<Ctx::kStages>& header) {
  const int started = context.arguments.early ? Ctx::kStages / 2 : 0;
  if (context.arguments.early) {
    Loader<Ctx>::start_weights(context, header.schedule, started);
    ptx::follow_previous_kernel();
  }
  Loader<Ctx> loader;
  for (int step = 0; loader.has_next(context, header.schedule); ++step) {
    const RingPosition position = loader.position();
    ptx::wait(header.empty[position.stage], position.lap ^ 1);  // passes at once on the first lap
    loader.copy_next(context, step >= started);
    ptx::arrive_after_copies(header.full[position.stage]);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// A warp past the end of the matrix multiplies stale weights, since wgmma takes all four.
template <class Ctx>
__device__ __forceinline__ void consume(const Ctx& context, const Schedule& schedule) {
  if (context.arguments.early) ptx::follow_previous_kernel();
  RingPosition position;
  for (int index = 0; index < schedule.segments(); ++index) {
    const Segment segment = schedule.segment(index);
    const int steps = segment.end - segment.begin;
    const int count =
        __shfl_sync(kWholeWarp, context.projection().blocks[schedule.block(segment)].count, 0);
    constexpr Scales kScales = Ctx::Codec::kScales;
    typename Ctx::Sums sums = {};
    if (kScales == Scales::kE8M0 ||
        (kScales == Scales::kFloat && context.arguments.scale_by_halves)) {
      multiply_segment<2>(context, position, steps, count, sums);
    } else {
      multiply_segment<4>(context, position, steps, count, sums);
    }
    finish_segment(context, schedule, index, sums);
  }
}

template <class Ctx>
__global__ void __launch_bounds__(Ctx::kThreads, 1)
    hopper_gemm_kernel(const __grid_constant__ Arguments arguments) {
  if constexpr (ptx::kHasWgmma) {
    const Ctx context{arguments};
    if (!arguments.early) ptx::follow_previous_kernel();
    auto& header = context.template header<HopperHeader<Ctx::kStages>>();
    if (threadIdx.x == 0) header.schedule = Schedule(arguments, Ctx::kRows);
    if (context.warp == 1 && context.lane < Ctx::kStages) {
      ptx::initialize(header.full[context.lane], Ctx::kLoaderWarps * kLanes);
      ptx::initialize(header.empty[context.lane], Ctx::kWarps);
    }
    __syncthreads();

    if (context.warp >= Ctx::kWarps) {
      ptx::shrink_registers<40>();
      produce(context, header);
    } else {
      ptx::grow_registers<232>();
      consume(context, header.schedule);
    }
  }
}

}  // namespace twinmoe::marlin
