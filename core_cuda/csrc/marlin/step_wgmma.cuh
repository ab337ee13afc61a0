// One step of the main loop, with wgmma.
//
// A warpgroup alternates between waiting for the tensor cores and scaling their sums. The block's
// two fall out of step, so that one's arithmetic fills the other's wait.
#pragma once

#include "marlin/operands.cuh"
#include "ptx/hopper.cuh"

namespace twinmoe::marlin {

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

}  // namespace twinmoe::marlin
