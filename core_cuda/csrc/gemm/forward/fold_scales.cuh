// Folds bfloat16 group scales into float16 weights, so that short groups cost the accumulators
// nothing. An int4 code times such a scale has 11 significant bits, which float16 holds exactly.
//
// float16 lacks bfloat16's range, so each row's scales are first multiplied by a gain, a power of
// two that the epilogue takes out again. The gain starts as high as it can be. A scale that would
// overflow lowers it, and the row's accumulators with it. Products are exact down to 2^-20 of a
// row's largest scale.
#pragma once

#include "gemm/forward/context.cuh"

namespace twinmoe::gemm::forward {

// `Target` is the exponent that lowering the gain gives the scale that caused it.
template <int FragsM, int Target = 12>
class ScaleFolder {
 public:
  using Pairs = Vector<uint32_t, FragsM>;  // a 16-bit value for each of the lane's rows

  __device__ ScaleFolder() {
#pragma unroll
    for (uint32_t& pair : gains_.at) pair = both_power_of_two<Bfloat16>(126);
  }

  // The size of the main loop's weights over that of `dequantize`'s, for each of a lane's two rows.
  static __device__ uint32_t units() { return both_power_of_two<Float16>(0); }

  __device__ __forceinline__ Vector<float, 2 * FragsM> acc_scales() const {
    Vector<float, 2 * FragsM> acc_scales;
#pragma unroll
    for (int row = 0; row < 2 * FragsM; ++row) acc_scales[row] = unit(row);
    return acc_scales;
  }

  // Gives the scales as float16. `scale_acc(frag_m, by)` must multiply the accumulators so far.
  template <class ScaleAcc>
  __device__ __forceinline__ Pairs convert(const Pairs& scales, ScaleAcc scale_acc) {
    Pairs halves = amplify(scales);
    uint32_t overflows = 0;
#pragma unroll
    for (const uint32_t pair : halves.at) overflows |= reaches(pair, kMaxExponent<Float16> + 1);
    if (in_any_lane(overflows)) [[unlikely]] {
      lower(scales, scale_acc);
      halves = amplify(scales);
    }
    return halves;
  }

 protected:
  // Sets the top bit of each float16 that has at least this exponent. The other bits mean nothing.
  static __device__ uint32_t reaches(uint32_t pair, int exponent) {
    return (pair & both(0x7c00)) + (both(0x8000) - both_power_of_two<Float16>(exponent));
  }

  static __device__ bool in_any_lane(uint32_t top_bits) {
    return __ballot_sync(kWholeWarp, top_bits & both(0x8000));
  }

  __device__ __forceinline__ Pairs amplify(const Pairs& scales) const {
    Pairs halves;
#pragma unroll
    for (int frag_m = 0; frag_m < FragsM; ++frag_m) {
      const uint32_t pair = multiply_pair<Bfloat16>(scales[frag_m], gains_[frag_m]);
      halves[frag_m] =
          narrow_pair<Float16>(widen_from<Bfloat16>(&pair, 0), widen_from<Bfloat16>(&pair, 1));
    }
    return halves;
  }

  template <class ScaleAcc>
  __device__ __forceinline__ void lower(const Pairs& scales, ScaleAcc scale_acc) {
#pragma unroll
    for (int frag_m = 0; frag_m < FragsM; ++frag_m) {
      // The quad's lanes have the same rows' scales for other inputs.
      uint32_t largest = scales[frag_m] & both(0x7f80);
      largest = __vmaxu2(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
      largest = __vmaxu2(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
      const uint32_t gains =
          __vminu2(gains_[frag_m], both((2 * kMaxExponent<Bfloat16> + Target) << 7) - largest);
      scale_acc(frag_m, {widen_from<Bfloat16>(&gains, 0) * unit(2 * frag_m),
                         widen_from<Bfloat16>(&gains, 1) * unit(2 * frag_m + 1)});
      gains_[frag_m] = gains;
    }
  }

 private:
  __device__ float unit(int row) const {
    return invert_power_of_two(widen_from<Bfloat16>(gains_.at, row));
  }

  Pairs gains_;
};

}  // namespace twinmoe::gemm::forward
