// Turns packed codes into an MMA's A fragment, in registers and without rounding.
//
// `dequantize` takes one lane's words of a 16 x 16 fragment and gives its four registers, each a
// pair of neighbouring inputs. Registers 0 and 2 belong to the lane's first row, and 1 and 3 to its
// second. Some formats have a byte for each row and group: a zero point, or an E4M3 or E8M0 scale.
// `prepare_rows` turns the two rows' bytes into `row_params`, one 16-bit float for each.
#pragma once

#include <bit>

#include "common/fragments.cuh"
#include "formats/codecs.h"
#include "ptx/math.cuh"

namespace twinmoe::gemm {

// Int4 whose bfloat16 scales go into the weights. The products have 11 bits, which float16 holds.
template <bool ZeroPoints>
struct FoldedInt4 : Integer<4, ZeroPoints> {};

// The bytes of up to four consecutive rows, of which the fragment has `first` and the next.
struct RowBytes {
  uint32_t word;
  int first;

  // The two rows' bytes, each at the bottom of one half.
  __device__ uint32_t spread() const { return __byte_perm(word, 0, 0x4140 + 0x0101 * first); }
};

// The exponents of T's largest power of two, and of its smallest subnormal.
template <class T>
constexpr int kMaxExponent = kIsBfloat16<T> ? 127 : 15;
template <class T>
constexpr int kMinExponent = kIsBfloat16<T> ? -133 : -24;

// `dequantize` leaves weights too small by 2 to this power, which the epilogue makes up.
template <class T, class Codec>
constexpr int kShortfall = 0;
template <class T, int Bits, bool ZeroPoints>
constexpr int kShortfall<T, Integer<Bits, ZeroPoints>> = -kMinExponent<T> - kMaxExponent<T>;
template <class T, bool ZeroPoints>
constexpr int kShortfall<T, FoldedInt4<ZeroPoints>> = kShortfall<Float16, Int4>;
template <class T>
constexpr int kShortfall<T, Nvfp4> = 7;

// A 16-bit value in both halves of a word.
constexpr uint32_t both(uint32_t half) { return half * 0x10001; }

template <class T>
constexpr uint32_t both_power_of_two(int exponent) {
  return both((kMaxExponent<T> + exponent) << (kIsBfloat16<T> ? 7 : 10));
}

template <class T>
__device__ __forceinline__ uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  return kIsBfloat16<T> ? ptx::fma_bf16x2(a, b, c) : ptx::fma_f16x2(a, b, c);
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pair(uint32_t a, uint32_t b) {
  return fma_pair<T>(a, b, both(0x8000));  // adds -0; sm_80 has no bfloat16 multiply
}

template <class T, class Pair>
__device__ __forceinline__ WeightFragment<T> make_fragment(Pair pair) {
  return {{pair(0), pair(1), pair(2), pair(3)}};
}

// The two 4-bit fields of a fragment's register `i`. Those of its second row lie 4 bits up.
__device__ __forceinline__ uint32_t nibbles(uint32_t word, int i) {
  return word >> 8 * (i / 2) & both(0xf << 4 * (i % 2));
}

// An integer in the low bits of a 16-bit float is that many of its smallest subnormal. So a mask
// makes a float of a code, and one multiply-add brings it into range and takes off the zero point.
template <class T, int Bits, bool ZeroPoints>
__device__ __forceinline__ WeightFragment<T> dequantize(Integer<Bits, ZeroPoints>,
                                                        const uint32_t* words,
                                                        uint32_t row_params) {
  constexpr uint32_t kOffset =
      both(0x8000) | both_power_of_two<T>(Bits - 1 + kMinExponent<T> + kMaxExponent<T>);
  return make_fragment<T>([&](int i) {
    const int place = Bits == 4 ? 4 * (i % 2) : 0;
    const uint32_t fields =
        Bits == 4 ? nibbles(*words, i) : __byte_perm(words[i % 2], 0, 0x4140 + 0x0202 * (i / 2));
    return fma_pair<T>(fields, both_power_of_two<T>(kMaxExponent<T> - place),
                       ZeroPoints ? ptx::repeat_half(row_params, i % 2) : kOffset);
  });
}

// It takes off 8 in any case; forward/zero_points.cuh adds the rest.
template <class T, bool ZeroPoints>
__device__ __forceinline__ WeightFragment<T> dequantize(FoldedInt4<ZeroPoints>,
                                                        const uint32_t* words,
                                                        uint32_t row_params) {
  static_assert(std::is_same_v<T, Float16>);
  const WeightFragment<T> codes = dequantize<T>(Int4{}, words, 0);
  return make_fragment<T>(
      [&](int i) { return multiply_pair<T>(codes.words[i], ptx::repeat_half(row_params, i % 2)); });
}

// A small float's bits, moved to the same places in a 16-bit one, give its value times a power of
// two, subnormals included. This converts bytes `low` and `high`.
template <class T>
__device__ __forceinline__ uint32_t decode_e4m3_pair(uint32_t word, int low, int high) {
  constexpr int kShift = kIsBfloat16<T> ? 4 : 7;
  const uint32_t moved =
      ptx::extend_bytes(word, low, high) << kShift & both(0x8000 | 0x7f << kShift);
  return multiply_pair<T>(moved, both_power_of_two<T>(kMaxExponent<T> - 7));
}

template <class T>
__device__ __forceinline__ WeightFragment<T> dequantize(Fp8, const uint32_t* words, uint32_t) {
  return make_fragment<T>(
      [&](int i) { return decode_e4m3_pair<T>(words[i % 2], i / 2 * 2, i / 2 * 2 + 1); });
}

template <class T>
constexpr int kE2m1Exponent = kMaxExponent<T> - 1;

// Register `i` of a fragment, divided by 2^kE2m1Exponent. A rotated copy of the word has each
// magnitude at the right distance from its sign. One selection joins them for two codes, which lie
// where they do not overlap, and shifts bring each up.
template <class T>
__device__ __forceinline__ uint32_t move_e2m1_pair(uint32_t word, int i) {
  constexpr int kMagnitude = kIsBfloat16<T> ? 6 : 9, kApart = kIsBfloat16<T> ? 4 : 8;
  const int place = 4 * i, upper = place | kApart, rise = 12 - upper;
  const uint32_t two = ptx::select_bits(both((0x8000 | 0x8000 >> kApart) >> rise), word,
                                        std::rotr(word, 12 - kMagnitude));
  return std::rotl(two, rise) << (upper - place) & both(0x8000 | 7 << kMagnitude);
}

// Only bfloat16 has the range of an E8M0 scale. With float16 the main loop applies it.
template <class T>
__device__ __forceinline__ WeightFragment<T> dequantize(Mxfp4, const uint32_t* words,
                                                        uint32_t row_params) {
  return make_fragment<T>([&](int i) {
    const uint32_t codes =
        multiply_pair<T>(move_e2m1_pair<T>(*words, i), both_power_of_two<T>(kE2m1Exponent<T>));
    if constexpr (!kIsBfloat16<T>) return codes;
    return multiply_pair<T>(codes, ptx::repeat_half(row_params, i % 2));
  });
}

// A code times its E4M3 scale is exact in both types.
template <class T>
__device__ __forceinline__ WeightFragment<T> dequantize(Nvfp4, const uint32_t* words,
                                                        uint32_t row_params) {
  return make_fragment<T>([&](int i) {
    return multiply_pair<T>(move_e2m1_pair<T>(*words, i), ptx::repeat_half(row_params, i % 2));
  });
}

template <class T, class Weight>
__device__ __forceinline__ WeightFragment<Weight> dequantize(Unquantized<Weight>,
                                                             const uint32_t* words, uint32_t) {
  WeightFragment<Weight> fragment;
  memcpy(fragment.words, words, sizeof fragment.words);
  return fragment;
}

// Gives the negated zero points, or the scales, in the units that `dequantize` takes.
template <class T, class Codec>
__device__ __forceinline__ uint32_t prepare_rows(Codec, RowBytes bytes) {
  if constexpr (Codec::kZeroPoints) {
    return multiply_pair<T>(bytes.spread(), both(0x8000) | both_power_of_two<T>(kMaxExponent<T>));
  } else if constexpr (Codec::kScales == Scales::kE4M3) {
    // The scale carries as much of the code's power of two as it has room for.
    return multiply_pair<T>(decode_e4m3_pair<T>(bytes.word, bytes.first, bytes.first + 1),
                            both_power_of_two<T>(kE2m1Exponent<T> - kShortfall<T, Nvfp4>));
  } else {
    return __vmaxu2(bytes.spread() << 7, both(0x40));  // E8M0, whose code 0 is 2^-127
  }
}

template <class T, class Codec>
using FragmentOf = decltype(dequantize<T>(Codec{}, nullptr, {}));

}  // namespace twinmoe::gemm
