// Merges the sums of a tile that several workers share.
//
// Each writes its part, and the last to arrive adds them all in the workers' order. The result
// does not depend on timing, and as nobody waits, nothing assumes that workers run side by side.
#pragma once

#include "marlin/schedule.cuh"

namespace twinmoe::marlin {

// Returns whether this warp now holds the tile's complete sums.
template <class Ctx>
__device__ __forceinline__ bool merge_partial_sums(const Ctx& context, const Schedule& schedule,
                                                   Segment segment, int count,
                                                   typename Ctx::Sums& sums) {
  using Part = Vector<float, 4>[Ctx::kOctets][Ctx::kStrips][kLanes];
  const int first = schedule.first_worker(segment), last = schedule.last_worker(segment);
  // A worker shares at most two tiles: one that it starts, and one that an earlier worker started.
  const auto part_of = [&](int worker) -> Part& {
    const int index = (2 * worker + (worker == first)) * Ctx::kWarps + context.warp;
    return reinterpret_cast<Part*>(context.arguments.partials)[index];
  };
  const auto for_each_fragment = [&](auto body) {
#pragma unroll
    for (int octet = 0; octet < Ctx::kOctets; ++octet) {
      if (context.token(octet) >= count) break;
#pragma unroll
      for (int strip = 0; strip < Ctx::kStrips; ++strip) body(octet, strip);
    }
  };

  for_each_fragment([&](int octet, int strip) {
    part_of(blockIdx.x)[octet][strip][context.lane] =
        bit_cast<Vector<float, 4>>(sums[octet][strip]);
    sums[octet][strip] = {};
  });

  __syncwarp();  // lane 0 arrives for the whole warp
  int earlier = 0;
  if (context.lane == 0) {
    earlier = ptx::arrive(&context.arguments.arrivals[first * Ctx::kWarps + context.warp]);
  }
  __syncwarp();
  if (__shfl_sync(kWholeWarp, earlier, 0) != last - first) return false;

  // Narrow tiles are split the most, and have the registers to load several parts at once.
  constexpr int kAtOnce = ceil_div(4, Ctx::kOctets);
  for (int worker = first; worker <= last; worker += kAtOnce) {
    for_each_fragment([&](int octet, int strip) {
#pragma unroll
      for (int next = worker; next < worker + kAtOnce; ++next) {
        const Vector<float, 4> part = part_of(min(next, last))[octet][strip][context.lane];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[octet][strip].values[i] += next <= last ? part[i] : 0;
      }
    });
  }
  return true;
}

}  // namespace twinmoe::marlin
