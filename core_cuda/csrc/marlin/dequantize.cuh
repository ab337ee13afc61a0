// Packed codes to tensor core fragments, in registers and exactly. Scales apply later, in float32.
#pragma once

#include "formats/codecs.h"
#include "marlin/fragments.cuh"
#include "ptx/math.cuh"

namespace twinmoe::marlin {

constexpr uint32_t both(uint32_t half) { return half * 0x10001; }

// A code written into the low mantissa bits of a power of two gives that power plus the code.
// Subtracting the power and the offset of 8 then leaves the value.
template <class T>
__device__ __forceinline__ WeightFragment<T> dequantize(Int4, const uint32_t* words) {
  WeightFragment<T> fragment;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    uint32_t& values = fragment.words[pair];
    if constexpr (std::is_same_v<T, Bfloat16>) {
      values = ptx::and_or(*words >> 4 * pair, both(0x000f), both(0x4300));  // 128 + code
      values = ptx::fma_bf16x2(values, both(0x3f80), both(0xc308));          // * 1 - 136
    } else if (pair % 2 == 0) {
      values = ptx::and_or(*words >> 4 * pair, both(0x000f), both(0x6400));  // 1024 + code
      values = ptx::fma_f16x2(values, both(0x3c00), both(0xe408));           // * 1 - 1032
    } else {
      // fp16's mantissa reaches the second nibble too, which saves a shift.
      values = ptx::and_or(*words >> 4 * (pair - 1), both(0x00f0), both(0x6400));
      values = ptx::fma_f16x2(values, both(0x2c00), both(0xd480));  // / 16 - 72
    }
  }
  return fragment;
}

template <class T, class Weight>
__device__ __forceinline__ WeightFragment<Weight> dequantize(Unquantized<Weight>,
                                                             const uint32_t* words) {
  WeightFragment<Weight> fragment;
  memcpy(fragment.words, words, sizeof fragment.words);
  return fragment;
}

}  // namespace twinmoe::marlin
