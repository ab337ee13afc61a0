// Applies group scales without a second set of accumulators, whose registers would halve the tile.
//
// A row's accumulators are kept in units of its present group's scale, so the MMA adds raw codes to
// them. Between groups they are multiplied by the old scale over the new:
//
//   s0 p0 + s1 p1 + s2 p2  =  ((p0 * s0/s1 + p1) * s1/s2 + p2) * s2
//
// The epilogue applies the last scale. For the ratios to stay finite, a scale counts as at least
// 2^-40 of the row's largest so far.
#pragma once

#include "gemm/forward/context.cuh"

namespace twinmoe::gemm::forward {

// The four lanes of a quad hold the same two or four rows, so each keeps track of one.
template <class Ctx>
class Rescaler {
 public:
  static __device__ int own_output(const Ctx& context) {
    return unsigned(context.lane) % Ctx::kLaneOutputs;
  }

  // Takes the next group's scale of the lane's own row.
  __device__ __forceinline__ void advance(float scale) {
    largest_ = fmaxf(largest_, fabsf(scale));
    const float least = fmaxf(largest_ * 0x1p-40f, 0x1p-126f);
    const float unit = fabsf(scale) < least ? least : scale;  // which lets NaN through
    // One Newton step makes the ratio of equal scales exactly 1.
    const float inverse = ptx::reciprocal(unit), rough = unit_ * inverse;
    ratio_ = fmaf(fmaf(-rough, unit, unit_), inverse, rough);
    unit_ = unit;
  }

  // Advancing by this changes nothing. It is 0 if all scales were, but keeps a NaN.
  __device__ float unit() const { return largest_ == 0 ? 0 * unit_ : unit_; }

  __device__ __forceinline__ OutputScales ratios(int frag_m) const {
    return {of_row(ratio_, 2 * frag_m), of_row(ratio_, 2 * frag_m + 1)};
  }

  __device__ __forceinline__ typename Ctx::AccScales acc_scales() const {
    typename Ctx::AccScales acc_scales;
#pragma unroll
    for (int row = 0; row < Ctx::kLaneOutputs; ++row) acc_scales[row] = of_row(unit(), row);
    return acc_scales;
  }

 private:
  static __device__ __forceinline__ float of_row(float own, int row) {
    return __shfl_sync(kWholeWarp, own, row, 4);
  }

  float unit_ = 0, largest_ = 0, ratio_;
};

}  // namespace twinmoe::gemm::forward
