// The recipes that quantize activations. docs/activations.md defines them. They work on chunks: 16
// consecutive values of a row, which is one NVFP4 group and one thread's share.
//
// Every operation is correctly rounded and none can fuse, so the CPU and the GPU agree to the bit.
#pragma once

#include <algorithm>
#include <type_traits>

#include "formats/minifloats.h"
#if __CUDA_ARCH__ >= 890
#include "ptx/fp8.cuh"
#endif

namespace twinmoe {

// How activations are quantized: by one of these recipes, or not at all.
enum class Quantizing { kNone, kFp8, kNvfp4, kFp8Token };

constexpr int kChunk = 16;
using Chunk = Vector<float, kChunk>;

constexpr uint32_t kE4M3Nan = 0x7f;

// A running amax. It is kept as bits, which compare as the magnitudes do, with NaN above infinity.
struct Largest {
  uint32_t bits = 0;

  TWINMOE_SHARED void add(const Chunk& values) {
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; ++i)
      bits = bit_cast<uint32_t>(max_or_nan(value(), fabsf(values[i])));
  }

  TWINMOE_SHARED float value() const { return bit_cast<float>(bits); }
};

// Divides in three instructions. Correcting by the exact remainder makes the quotient correctly
// rounded, unless it overflows, which gives NaN.
struct Divisor {
  float value, reciprocal = invert(value);

  // Correctly rounded, for normal numbers with normal results. CUDA's division takes the same
  // steps, but also has a slow path for the other cases.
  static TWINMOE_SHARED float invert(float value) {
#ifdef __CUDA_ARCH__
    const float estimate = ptx::reciprocal(value);
    return fmaf(estimate, -fmaf(value, estimate, -1), estimate);
#else
    return 1 / value;
#endif
  }

  TWINMOE_SHARED float divide(float dividend) const {
    const float estimate = dividend * reciprocal;
    return fmaf(-fmaf(estimate, value, -dividend), reciprocal, estimate);
  }
};

TWINMOE_SHARED uint32_t encode_e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return ptx::f32_pair_to_e4m3(low, high);
#else
  const auto one = [](float value) {
    return value != value ? kE4M3Nan
                          : E4M3::encode(value) | (bit_cast<uint32_t>(value) >> 24 & 0x80);
  };
  return one(low) | one(high) << 8;
#endif
}

// A recipe chooses a group's scale from its amax. `step` is the value of a code of 1 at that scale.
struct Fp8Recipe {
  using Codes = Vector<uint32_t, 4>;
  using Scale = float;
  static constexpr bool kSharesScales = true;  // between chunks

  bool power_of_two = false;  // whether to round scales up to one

  TWINMOE_SHARED Scale choose_scale(float largest) const {
    if (largest != largest) return bit_cast<float>(0x7fc00000u);
    if (largest == INFINITY) return largest;
    const float scale = Divisor{448, 1.f / 448}.divide(fmaxf(largest, 1e-10f));
    return power_of_two ? bit_cast<float>((bit_cast<uint32_t>(scale) + 0x7fffff) & ~0x7fffffu)
                        : scale;
  }

  static TWINMOE_SHARED float step(Scale scale) { return scale; }

  static TWINMOE_SHARED Codes encode(const Chunk& values, Divisor step) {
    Codes codes{};
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; i += 2) {
      codes[i / 4] |= encode_e4m3_pair(step.divide(values[i]), step.divide(values[i + 1]))
                      << i % 4 * 8;
    }
    return codes;
  }

  // `encode` makes a NaN code only with a scale that is not finite either.
  static TWINMOE_SHARED float decode(const Codes& codes, int i) {
    return E4M3::decode(codes[i / 4] >> i % 4 * 8);
  }
};

struct Nvfp4Recipe {
  using Codes = Vector<uint32_t, 2>;
  using Scale = uint8_t;
  static constexpr bool kSharesScales = false;

  TWINMOE_SHARED Scale choose_scale(float largest) const {
    return largest != largest ? kE4M3Nan : encode_e4m3_pair(fmaxf(largest * (1.f / 6), 0x1p-9f), 0);
  }

  static TWINMOE_SHARED float step(Scale scale) {
    return (scale & kE4M3Nan) == kE4M3Nan ? NAN : E4M3::decode(scale);
  }

  // E2M1's magnitudes are evenly spaced in [0, 2], [2, 4] and [4, 6], so the code of x is the least
  // of 2x, x + 2, x / 2 + 4 and 7. Adding 2^23 rounds each of them once, to an integer in the low
  // bits. They are compared as bits, so that the NaN of an overflow gives 7.
  static TWINMOE_SHARED Codes encode(const Chunk& values, Divisor step) {
    constexpr float kUnits = 0x1p23f;
    const auto lower = [](uint32_t bits, float candidate) {
      return bit_cast<uint32_t>(candidate) < bits ? bit_cast<uint32_t>(candidate) : bits;
    };
    Codes codes{};
    TWINMOE_UNROLL
    for (int i = kChunk - 1; i >= 0; --i) {
      const float steps = fabsf(step.divide(values[i]));
      uint32_t code = lower(bit_cast<uint32_t>(kUnits + 7), fmaf(steps, 2, kUnits));
      code = lower(lower(code, steps + (kUnits + 2)), fmaf(steps, 0.5f, kUnits + 4));
      const uint32_t with_sign = codes[i / 8] << 1 | bit_cast<uint32_t>(values[i]) >> 31;
      codes[i / 8] = with_sign * 8 + (code - bit_cast<uint32_t>(kUnits));
    }
    return step.value == step.value ? codes : Codes{};  // NaN's sign differs between chips
  }

  static TWINMOE_SHARED float decode(const Codes& codes, int i) {
    return E2M1::decode(codes[i / 8] >> i % 8 * 4);
  }
};

// Without calibration, NVFP4 values get a second scale, their range: the power of two that takes
// their amax into [1024, 2048). That is near the most that NVFP4 holds, 6 x 448, so the relative
// error does not depend on the values' size. As a power of two, it keeps them exact in 16 bits.
struct Nvfp4Range {
  uint8_t exponent = 127;  // of the power of two, biased as a float's

  static TWINMOE_SHARED Nvfp4Range holding(float largest) {
    const uint32_t exponent = bit_cast<uint32_t>(largest) >> 23 & 0xff;
    return {uint8_t(exponent > 10 ? exponent - 10 : 1)};
  }

  TWINMOE_SHARED float unit() const { return bit_cast<float>(uint32_t{exponent} << 23); }
  TWINMOE_SHARED float global_scale() const { return invert_power_of_two(unit()); }
};

template <class Recipe>
struct QuantizedChunk {
  typename Recipe::Codes codes;
  typename Recipe::Scale scale;

  // `largest` is of the whole group that shares the scale.
  static TWINMOE_SHARED QuantizedChunk of(Recipe recipe, Chunk values, float largest,
                                          float global_scale) {
    if constexpr (std::is_same_v<Recipe, Nvfp4Recipe>) {
      TWINMOE_UNROLL
      for (int i = 0; i < kChunk; ++i) values[i] = fmaf(values[i], global_scale, 0);  // no -0
      largest = fabsf(largest * global_scale);
    }
    const auto scale = recipe.choose_scale(largest);
    return {Recipe::encode(values, {Recipe::step(scale)}), scale};
  }

  // The values are still multiplied by the global scale, unless `unit` is its inverse.
  TWINMOE_SHARED Chunk values(float unit = 1) const {
    const float step = Recipe::step(scale) * unit;
    Chunk decoded;
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; ++i) decoded[i] = Recipe::decode(codes, i) * step;
    return decoded;
  }
};

}  // namespace twinmoe
