// Stands in for csrc/ptx/fp8.cuh.
#pragma once

#include "formats/quantize_activations.h"

namespace twinmoe::ptx {

inline uint32_t f16_pairs_to_e4m3(uint32_t low, uint32_t high) {
  const auto pair = [](uint32_t halves) {
    return encode_e4m3_pair(widen_from<Float16>(&halves, 0), widen_from<Float16>(&halves, 1));
  };
  return pair(low) | pair(high) << 16;
}

}  // namespace twinmoe::ptx
