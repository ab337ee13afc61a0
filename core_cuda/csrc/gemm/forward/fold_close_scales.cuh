// A cheaper way to fold int4's scales: one multiply-add for each pair of codes, not two.
//
// A masked code is that many of float16's smallest subnormal, so code x scale - 8 x scale is exact
// only if the scale is a whole number. With the gain of fold_scales.cuh, every scale within 2^-7 of
// its row's largest is one: those are close. A warp that meets a smaller scale goes over to the
// general `dequantize` for the rest of its tile.
#pragma once

#include "gemm/forward/fold_scales.cuh"

namespace twinmoe::gemm::forward {

// For a warp with one m16 fragment.
class CloseScaleFolder : ScaleFolder<1, 14> {
 public:
  // Whether all scales so far were close enough for `dequantize_close`.
  __device__ bool close() const { return close_; }

  static __device__ __forceinline__ WeightFragment<Float16> dequantize_close(const uint32_t* word,
                                                                             uint32_t scales) {
    const uint32_t zeros = both(0x8000) | Int4::kZero | Int4::kZero << 4 << 16;  // as fields
    const uint32_t offsets = multiply_pair<Float16>(scales, zeros);
    return make_fragment<Float16>([&](int i) {
      return fma_pair<Float16>(nibbles(*word, i), ptx::repeat_half(scales, i % 2),
                               ptx::repeat_half(offsets, i % 2));
    });
  }

  // As `ScaleFolder::units`. Close weights are 2^-15 and 2^-11 of the size; see `enlarged`.
  __device__ uint32_t units() const { return close_ ? 0x1000'0200 : both_power_of_two<Float16>(0); }

  __device__ __forceinline__ OutputScales acc_scales() const {
    return enlarged(ScaleFolder::acc_scales(), close_);
  }

  // Converts a k-tile's scales in place. Unlike two calls of `ScaleFolder::convert`, it takes one
  // warp vote, and inlines `scale_acc` once.
  template <int KBlocks, class ScaleAcc>
  __device__ __forceinline__ void convert(Pairs (&scales)[KBlocks], ScaleAcc scale_acc) {
    Pairs halves[KBlocks];
    uint32_t large = 0, small = 0;
    const auto amplify_all = [&]() TWINMOE_INLINED {
      uint32_t whole = ~0u;
#pragma unroll
      for (int k_block = 0; k_block < KBlocks; ++k_block) {
        halves[k_block] = amplify(scales[k_block]);
        large |= reaches(halves[k_block][0], kMaxExponent<Float16> + 1);
        whole &= reaches(halves[k_block][0], kWhole);
      }
      small = close_ ? ~whole : 0;
    };
    amplify_all();
    if (in_any_lane(large | small)) [[unlikely]] {
      uint32_t largest = scales[0][0] & both(0x7f80);
#pragma unroll
      for (int k_block = 1; k_block < KBlocks; ++k_block)
        largest = __vmaxu2(largest, scales[k_block][0] & both(0x7f80));
      OutputScales ratios;
      lower({largest}, [&](int, OutputScales by) { ratios = by; });
      amplify_all();
      const bool goes_over = in_any_lane(small);
      scale_acc(0, enlarged(ratios, goes_over));
      close_ &= !goes_over;
    }
#pragma unroll
    for (int k_block = 0; k_block < KBlocks; ++k_block) scales[k_block] = halves[k_block];
  }

 private:
  static constexpr int kWhole = 7;  // the exponent from which bfloat16's bits make a whole number

  // Multiplies by as much as the weights from `dequantize` exceed those from `dequantize_close`.
  static __device__ OutputScales enlarged(OutputScales rows, bool wanted) {
    constexpr int kFirst = 1 << kMaxExponent<Float16>, kSecond = kFirst >> 4;
    return {rows[0] * (wanted ? kFirst : 1.f), rows[1] * (wanted ? kSecond : 1.f)};
  }

  bool close_ = true;
};

}  // namespace twinmoe::gemm::forward
