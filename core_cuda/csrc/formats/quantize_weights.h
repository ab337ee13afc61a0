// Round-to-nearest weight quantization, by the recipes of compressed-tensors.
//
// Every operation is correctly rounded and none can fuse, so the CPU and the GPU agree to the bit.
#pragma once

#include <type_traits>

#include "formats/codecs.h"
#include "formats/quantize_activations.h"

namespace twinmoe {

// How far some weights lie from zero. NaN wins, so that it shows in the output and does not pass
// for a number. Without zero points, `above` is for both sides.
struct Range {
  float below = 0, above = 0;

  TWINMOE_SHARED float magnitude() const { return max_or_nan(below, above); }

  template <class Codec>
  TWINMOE_SHARED void add(float weight) {
    if constexpr (Codec::kZeroPoints) below = max_or_nan(-weight, below);
    above = max_or_nan(Codec::kZeroPoints ? weight : fabsf(weight), above);
  }
};

// Turns weights into codes at one scale.
template <class Codec>
class alignas(16) Encoder {
 public:
  // `step` is the weight that a code of 1 stands for. `zero` is an integer format's zero point. The
  // other formats add it, so that -0 keeps the sign of a zero weight and 0 drops it.
  TWINMOE_SHARED Encoder(float step, float zero) : unit_(0), divisor_{1, 1}, zero_(zero) {
    if (!(fabsf(step) > 0 && fabsf(step) < INFINITY)) return;
    const float bounded = fminf(fmaxf(fabsf(step), 0x1p-126f), 0x1p126f);
    const float power = bit_cast<float>(bit_cast<uint32_t>(bounded) & 0x7f800000u);
    unit_ = copysignf(invert_power_of_two(power), step);
    divisor_ = {step * unit_};
  }

  // Two codes, 16 bits apart.
  TWINMOE_SHARED uint32_t encode(float low, float high) const {
    if constexpr (kIsInteger<Codec>) {
      // Adding it rounds to an integer, in the low bits.
      constexpr float kUnits = 0x1.8p23f, kTop = (1 << Codec::kBits) - 1;
      const float zero = Codec::kZeroPoints ? zero_ : Codec::kZero;
      const auto round = [&](float weight) {
        const float steps = divisor_.divide(weight * unit_);
        return bit_cast<uint32_t>(fminf(fmaxf(steps, -zero), kTop - zero) + kUnits);
      };
      const uint32_t units = bit_cast<uint32_t>(kUnits);
      const uint32_t zeros = (bit_cast<uint32_t>(zero + kUnits) - units) * 0x10001;
      return round(low) + (round(high) << 16) + (zeros - units);
    } else {
      low = fmaf(low, unit_, zero_), high = fmaf(high, unit_, zero_);
      uint32_t codes;
      if constexpr (Codec::kBits == 8) {
        codes = encode_e4m3_pair(divisor_.divide(low), divisor_.divide(high));
        codes = (codes << 8 | codes) & 0xff00ff;
      } else {
        codes = encode_e2m1(low) | encode_e2m1(high) << 16;
      }
      return unit_ ? codes : 0;
    }
  }

 private:
  // As `Nvfp4Recipe::encode` does.
  TWINMOE_SHARED uint32_t encode_e2m1(float weight) const {
    constexpr float kUnits = 0x1p23f;
    const float steps = divisor_.divide(fabsf(weight));
    const float code = fminf(fminf(fmaf(steps, 2, kUnits), steps + (kUnits + 2)),
                             fminf(fmaf(steps, 0.5f, kUnits + 4), kUnits + 7));
    return (bit_cast<uint32_t>(code) & 7) | (bit_cast<uint32_t>(weight) >> 28 & E2M1::kSign);
  }

  // The power of two that brings the step into `Divisor`'s range, or 0 if it is 0 or not finite.
  float unit_;
  Divisor divisor_;
  float zero_;
};

TWINMOE_SHARED float round_to(Dtype dtype, float value) {
  if (dtype == Dtype::kFloat32) return value;
  return dtype == Dtype::kFloat16 ? widen(narrow<Float16>(value)) : widen(narrow<Bfloat16>(value));
}

// What is stored for a group, and the step that its codes are rounded against.
struct GroupScale {
  float scale;  // where scales are bytes, the value of the byte
  float step, zero = 0;
};

struct WeightRecipe {
  float steps;  // that an integer format's range is divided into, or 0 for as many as it has
  Dtype dtype;  // that its scales are rounded to

  // NVFP4's divisor takes the matrix's largest weight to the largest code at the largest scale.
  static TWINMOE_SHARED float choose_divisor(float largest) {
    return largest < 1e-30f ? 1 : 6 * 448 / largest;
  }

  // `divisor` is NVFP4's.
  template <class Codec>
  TWINMOE_SHARED GroupScale choose(Range range, float divisor) const {
    const float largest = range.magnitude();
    if constexpr (std::is_same_v<Codec, Fp8>) {
      return {largest / 448, largest / 448};
    } else if constexpr (std::is_same_v<Codec, Nvfp4>) {
      const uint32_t code = encode_e4m3_pair(fminf(largest / 6 * divisor, 448), 0);
      return {float(code), E4M3::decode(code) / divisor};
    } else if constexpr (std::is_same_v<Codec, Mxfp4>) {
      // The smallest power of two that clips nothing.
      const uint32_t code =
          largest < INFINITY ? (bit_cast<uint32_t>(largest / 6) + 0x7fffff) >> 23 : 255;
      return {float(code), decode_e8m0(code)};
    } else {
      constexpr float kTop = (1 << Codec::kBits) - 1, kSteps = Codec::kZeroPoints ? kTop : kTop / 2;
      const float step = round_to(dtype, (range.below + range.above) / (steps ? steps : kSteps));
      if (!Codec::kZeroPoints || !(step > 0)) return {step, step};
      return {step, step, fminf(rintf(range.below / step), kTop)};
    }
  }
};

}  // namespace twinmoe
