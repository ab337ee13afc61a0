// Symmetric round-to-nearest int4, by the recipe of compressed-tensors.
#pragma once

#include "formats/codecs.h"

namespace twinmoe {

// Quantizes one group of one row into stored form.
template <class Scale>
struct QuantizeInt4 {
  Values weight;
  int columns, group_size, groups;
  uint32_t* codes;
  Scale* scales;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const int64_t row = index / groups * columns, begin = row + index % groups * group_size;
    const int64_t end = begin + group_size < row + columns ? begin + group_size : row + columns;

    // NaN wins, so that it shows in the output and does not pass for a number.
    float largest = 0;
    for (int64_t i = begin; i < end; ++i) {
      const float magnitude = fabsf(weight.real(i));
      if (magnitude > largest || magnitude != magnitude) largest = magnitude;
    }
    scales[index] = narrow<Scale>(largest / 7.5f);
    const float scale = widen(scales[index]);

    for (int64_t i = begin; i < end; i += 8) {
      uint32_t word = 0;
      for (int field = 0; field < 8; ++field) {
        const float steps = scale > 0 ? rintf(weight.real(i + field) / scale) : 0;
        word |= static_cast<uint32_t>(fminf(fmaxf(steps, -8), 7) + Int4::kZero) << (4 * field);
      }
      codes[i / 8] = word;
    }
  }
};

}  // namespace twinmoe
