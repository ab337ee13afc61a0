// Packed codes to tensor core fragments, in registers and exactly.
//
// Each function takes one lane's words of a fragment, and `RowBytes` for the formats that have a
// byte for each row and group. Registers 0 and 2 of a fragment are its first row's.
#pragma once

#include "formats/codecs.h"
#include "marlin/fragments.cuh"
#include "ptx/math.cuh"

namespace twinmoe::marlin {

// The bytes of four consecutive rows, of which the fragment has `first` and the next.
struct RowBytes {
  uint32_t word;
  int first;

  // A row's byte in the low byte of both halves, under `high`.
  __device__ uint32_t under(uint32_t high, int row) const {
    return __byte_perm(word, high, 0x4040 + 0x0101 * (first + row));
  }
};

template <class T>
constexpr bool kIsBfloat16 = std::is_same_v<T, Bfloat16>;

constexpr uint32_t both(uint32_t half) { return half * 0x10001; }

template <class T>
constexpr uint32_t both_power_of_two(int exponent) {
  return both(kIsBfloat16<T> ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

template <class T>
__device__ __forceinline__ uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  return kIsBfloat16<T> ? ptx::fma_bf16x2(a, b, c) : ptx::fma_f16x2(a, b, c);
}

template <class T>
__device__ __forceinline__ uint32_t add_pair(uint32_t a, uint32_t b) {
  return fma_pair<T>(a, both_power_of_two<T>(0), b);
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pair(uint32_t a, uint32_t b) {
  return fma_pair<T>(a, b, both(0x8000));
}

template <class T, class Pair>
__device__ __forceinline__ WeightFragment<T> make_fragment(Pair pair) {
  return {{pair(0), pair(1), pair(2), pair(3)}};
}

// An integer written into the low mantissa bits of a power of two gives their sum: 0x4300 is 128 in
// bf16, 0x6400 is 1024 in fp16. The zero point, written likewise, then subtracts without rounding.
template <class T, bool ZeroPoints>
__device__ __forceinline__ WeightFragment<T> dequantize(Integer<4, ZeroPoints>,
                                                        const uint32_t* words, RowBytes zeros) {
  if constexpr (!ZeroPoints) zeros.word = 0x08080808;
  return make_fragment<T>([&](int i) {
    if (kIsBfloat16<T> || i % 2 == 0) {
      constexpr uint32_t kPower = kIsBfloat16<T> ? 0x43 : 0x64;
      const uint32_t raised = ptx::and_xor(*words >> 4 * i, both(0x000f), both(kPower << 8));
      return add_pair<T>(raised, zeros.under(0x80 | kPower, i % 2));
    }
    // fp16's mantissa reaches the second nibble too, which saves a shift: (1024 + 16 q) / 16.
    const uint32_t raised = ptx::and_xor(*words >> 4 * (i - 1), both(0x00f0), both(0x6400));
    return fma_pair<T>(raised, both_power_of_two<T>(-4), zeros.under(0, 1) * 16 + both(0xd400));
  });
}

template <class T, bool ZeroPoints>
__device__ __forceinline__ WeightFragment<T> dequantize(Integer<8, ZeroPoints>,
                                                        const uint32_t* words, RowBytes zeros) {
  if constexpr (!ZeroPoints) zeros.word = 0x80808080;
  if constexpr (!kIsBfloat16<T>) {
    return make_fragment<T>([&](int i) {
      const uint32_t raised = __byte_perm(words[i / 2], 0x64, 0x4240 + 0x0101 * (i % 2));
      return add_pair<T>(raised, zeros.under(0xe4, i % 2));
    });
  } else {
    // bf16 has room for seven bits. The eighth picks between subtracting 256 and 128.
    const auto minus_128 = [](uint32_t fields) {
      return add_pair<T>(ptx::and_xor(fields, both(0x7f), both(0x4300)),
                         ptx::and_xor(fields, both(0x80), both(0xc380)));
    };
    return make_fragment<T>([&](int i) {
      const uint32_t centered = minus_128(words[i / 2] >> 8 * (i % 2));
      if constexpr (!ZeroPoints) return centered;
      return fma_pair<T>(minus_128(zeros.under(0, i % 2)), both(0xbf80), centered);
    });
  }
}

// A small float's bits, moved to the same places in a 16-bit one, give its value times a power of
// two, subnormals included. This converts bytes `odd` and `odd + 2`.
template <class T>
__device__ __forceinline__ uint32_t decode_e4m3_pair(uint32_t word, int odd) {
  constexpr int kShift = kIsBfloat16<T> ? 4 : 1;
  const uint32_t high = odd ? word : word << 8, low = odd ? word >> kShift : word << (8 - kShift);
  const uint32_t moved = ptx::and_xor(high, both(0x8000), low & both(0x7f00 >> kShift));
  return multiply_pair<T>(moved, both_power_of_two<T>(kIsBfloat16<T> ? 120 : 8));
}

template <class T>
__device__ __forceinline__ WeightFragment<T> dequantize(Fp8, const uint32_t* words, RowBytes) {
  return make_fragment<T>([&](int i) { return decode_e4m3_pair<T>(words[i / 2], i % 2); });
}

template <class T>
constexpr int kE2m1Exponent = kIsBfloat16<T> ? 126 : 14;

// Register `i` of a fragment, divided by 2^kE2m1Exponent.
template <class T>
__device__ __forceinline__ uint32_t move_e2m1_pair(uint32_t word, int i) {
  const int place = 4 * (i % 2);
  const uint32_t codes = word >> 8 * (i / 2) & both(0xf << place);
  // One copy of the code supplies the sign and one the magnitude. In bf16 they do not overlap, so
  // a single multiplication makes both.
  if constexpr (kIsBfloat16<T>) return codes * (0x1040 >> place) & both(0x81c0);
  return (codes << (12 - place) | codes << (9 - place)) & both(0x8e00);
}

template <class T>
__device__ __forceinline__ WeightFragment<T> dequantize(Mxfp4, const uint32_t* words, RowBytes) {
  return make_fragment<T>([&](int i) {
    return multiply_pair<T>(move_e2m1_pair<T>(*words, i), both_power_of_two<T>(kE2m1Exponent<T>));
  });
}

// A code times its E4M3 scale is exact in both types, so NVFP4 scales its weights and not its sums.
// The scale carries as much of the code's power of two as it has room for; the epilogue, the rest.
constexpr int kNvfp4Shortfall = 7;

template <class T>
__device__ __forceinline__ WeightFragment<T> dequantize(Nvfp4, const uint32_t* words,
                                                        RowBytes scales) {
  return make_fragment<T>([&](int i) {
    const uint32_t two_strips =
        multiply_pair<T>(decode_e4m3_pair<T>(scales.word, i % 2),
                         both_power_of_two<T>(kE2m1Exponent<T> - kNvfp4Shortfall));
    return multiply_pair<T>(move_e2m1_pair<T>(*words, i),
                            ptx::repeat_half(two_strips, scales.first / 2));
  });
}

template <class T, class Weight>
__device__ __forceinline__ WeightFragment<Weight> dequantize(Unquantized<Weight>,
                                                             const uint32_t* words, RowBytes) {
  WeightFragment<Weight> fragment;
  memcpy(fragment.words, words, sizeof fragment.words);
  return fragment;
}

}  // namespace twinmoe::marlin
