// The conversion to FP8 of sm_89 and later.
#pragma once

#include <cstdint>

namespace twinmoe::ptx {

// Rounds to nearest even, and saturates.
__device__ __forceinline__ uint32_t f32_pair_to_e4m3(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

// The same for two pairs of float16.
__device__ __forceinline__ uint32_t f16_pairs_to_e4m3(uint32_t low, uint32_t high) {
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f16x2 l, %0; cvt.rn.satfinite.e4m3x2.f16x2 h, %1;\n"
      "mov.b32 %0, {l, h};}"
      : "+r"(low)
      : "r"(high));
  return low;
}

}  // namespace twinmoe::ptx
