// Stands in for csrc/ptx/math.cuh.
#pragma once

#include <cuda_runtime.h>

#include "common/scalars.h"

namespace twinmoe::ptx {

template <class T>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto at = [](uint32_t pair, int i) { return widen(bit_cast<Vector<T, 2>>(pair)[i]); };
  const auto result = [&](int i) { return narrow<T>(std::fma(at(a, i), at(b, i), at(c, i))); };
  return bit_cast<uint32_t>(Vector<T, 2>{result(0), result(1)});
}

constexpr auto fma_f16x2 = fma_pairs<Float16>;
constexpr auto fma_bf16x2 = fma_pairs<Bfloat16>;

inline float exp2(float x) { return std::exp2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline uint32_t pick_bytes(uint32_t word, uint32_t indices) {
  return __byte_perm(word, 0, indices);
}
inline uint32_t extend_bytes(uint32_t word, int low, int high) {
  const auto bytes = bit_cast<Vector<int8_t, 4>>(word);
  return bit_cast<uint32_t>(Vector<int16_t, 2>{bytes[low], bytes[high]});
}
inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}
inline uint32_t repeat_half(uint32_t pair, int high) {
  return (pair >> 16 * high & 0xffff) * 0x10001;
}

}  // namespace twinmoe::ptx
