// What a field of each weight format means, before its scale.
#pragma once

#include "formats/layout.h"

namespace twinmoe {

struct Int4 {
  static constexpr int kBits = 4;
  static constexpr bool kScaled = true;
  static constexpr uint32_t kZero = 8;

  static TWINMOE_SHARED float value(uint32_t field) { return static_cast<int>(field - kZero); }
};

template <class Weight>
struct Unquantized {
  static constexpr int kBits = 8 * sizeof(Weight);
  static constexpr bool kScaled = false;
  static constexpr uint32_t kZero = 0;

  static TWINMOE_SHARED float value(uint32_t field) {
    if constexpr (kBits == 32) {
      return bit_cast<float>(field);
    } else {
      return widen(Weight{static_cast<uint16_t>(field)});
    }
  }
};

template <class Codec>
TWINMOE_SHARED uint32_t read_field(uint32_t word, int field) {
  return word >> (field * Codec::kBits) & (~0u >> (32 - Codec::kBits));
}

// Call `body` with a value of the codec type for `format`.
template <class Body>
void with_codec(Format format, Dtype codes, Body body) {
  if (format == Format::kInt4) return body(Int4{});
  with_float_type(codes, [&]<class Weight>(Weight) { body(Unquantized<Weight>{}); });
}

}  // namespace twinmoe
