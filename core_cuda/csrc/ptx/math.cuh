// Conversions and arithmetic. 16-bit floats are passed as their bits.
#pragma once

#include <cstdint>

namespace twinmoe::ptx {

__device__ __forceinline__ float f16_to_f32(uint16_t half) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half));
  return wide;
}

__device__ __forceinline__ uint16_t f32_to_f16(float wide) {
  uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(wide));
  return half;
}

__device__ __forceinline__ uint16_t f32_to_bf16(float wide) {
  uint16_t half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(wide));
  return half;
}

template <bool Bf16>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (Bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

__device__ __forceinline__ uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__device__ __forceinline__ uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Within 2 ulp, in one instruction each. Subnormal results become zero.
__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `__byte_perm(word, 0, indices)` for indices under 8, without its instruction that masks them.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t word, uint32_t indices) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(indices));
  return word;
}

// Bytes `low` and `high` of a word, each sign-extended to 16 bits.
__device__ __forceinline__ uint32_t extend_bytes(uint32_t word, int low, int high) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0x8080 + 0x11 * low + 0x1100 * high));
  return word;
}

// (mask & set) | (~mask & clear) as one lop3. Given that expression, the compiler takes it apart to
// merge it with later masks.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(set), "r"(clear));
  return mask;
}

// Broadcasts one half of a pair. Written this way, ptxas folds it into the operand of an f16x2 or
// bf16x2 instruction.
__device__ __forceinline__ uint32_t repeat_half(uint32_t pair, int high) {
  if (high) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  }
  return pair;
}

}  // namespace twinmoe::ptx
