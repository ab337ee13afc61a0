// Fingerprints of packed experts, by which ranks recognize them. See twinmoe/_weights/identity.py.
#pragma once

#include "common/scalars.h"

namespace twinmoe {

// One step of a hash.
TWINMOE_SHARED uint32_t mix(uint32_t hash, uint32_t word) {
  const uint64_t product = (uint64_t{hash} << 32 | word) * 0x9e3779b97f4a7c15 + 1;
  return (product ^ product >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

// A row of `Experts._identity`.
struct alignas(8) Identity {
  static constexpr uint32_t kFingerprintMask = 0x7fffffff;

  int origin, layer, number, count, fingerprint, total;
};

// Writes the identity of an expert that no checkpoint holds, from a sample of each of its arrays.
// It has a warp's indices, so that the experts' scattered loads spread over the SMs.
struct Identify {
  static constexpr int kArrays = 4, kSamples = 128;
  static constexpr int kAtOnce = 32;  // loads in flight

  struct Sampled {
    const uint32_t* words;
    int64_t each;  // words of an expert, or 0 if there is no such array
  } arrays[kArrays];
  Identity* identities;

  TWINMOE_SHARED void operator()(int64_t index) const {
    if (index % kLanes) return;
    const int64_t expert = index / kLanes;
    uint32_t hash = 0;
    TWINMOE_UNROLL
    for (const Sampled& array : arrays) {
      // Scattered, since a regular stride could meet nothing but padding.
      TWINMOE_ROLLED
      for (int first = 0; array.each && first < kSamples; first += kAtOnce) {
        uint32_t words[kAtOnce];
        TWINMOE_UNROLL
        for (int i = 0; i < kAtOnce; ++i)
          words[i] =
              array.words[expert * array.each + (mix(0, first + i) * uint64_t(array.each) >> 32)];
        TWINMOE_UNROLL
        for (const uint32_t word : words) hash = mix(hash, word);
      }
    }
    identities[expert] = {0, 0, 0, 0, int(hash & Identity::kFingerprintMask), 0};
  }
};

}  // namespace twinmoe
