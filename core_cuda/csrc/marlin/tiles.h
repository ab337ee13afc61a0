// The closed list of GEMM tile shapes, and how one is chosen.
#pragma once

#include <iterator>

#include "api/problems.h"

namespace twinmoe::marlin {

// A thread block computes `rows()` outputs for up to `tokens` rows of one expert.
struct Tile {
  int tokens;
  int strips;  // of 16 outputs, per warp
  int warps;
  int stages;  // of the copy pipeline, each one square deep
  int blocks_per_sm;

  constexpr int rows() const { return warps * strips * kFragment; }
  constexpr int threads() const { return warps * kLanes; }
};

// Each list is in order of `tokens`. Wider codes take fewer strips, to fit shared memory.
template <int Bits>
struct Tiles;

template <>
struct Tiles<4> {
  static constexpr Tile kAll[] = {
      {.tokens = 8, .strips = 4, .warps = 4, .stages = 4, .blocks_per_sm = 3},
      {.tokens = 16, .strips = 4, .warps = 4, .stages = 4, .blocks_per_sm = 3},
      {.tokens = 32, .strips = 4, .warps = 4, .stages = 4, .blocks_per_sm = 2},
      {.tokens = 64, .strips = 4, .warps = 4, .stages = 4, .blocks_per_sm = 2},
  };
};

template <>
struct Tiles<16> {
  static constexpr Tile kAll[] = {
      {.tokens = 16, .strips = 2, .warps = 4, .stages = 4, .blocks_per_sm = 2},
      {.tokens = 64, .strips = 2, .warps = 4, .stages = 4, .blocks_per_sm = 2},
  };
};

template <>
struct Tiles<32> {
  static constexpr Tile kAll[] = {
      {.tokens = 32, .strips = 1, .warps = 4, .stages = 4, .blocks_per_sm = 2},
  };
};

// The narrowest tile that most experts' rows fit in, so that their weights are read once. The
// routing is on the device, so this goes by the mean and spread of uniform routing.
template <int Bits>
int choose_tile(const MoeProblem& problem) {
  const float mean = static_cast<float>(problem.slots()) / problem.routing.experts;
  const float most_rows = std::fmin(problem.tokens, mean + 2 * std::sqrt(mean));
  int index = 0;
  while (index + 1 < std::ssize(Tiles<Bits>::kAll) && Tiles<Bits>::kAll[index].tokens < most_rows) {
    ++index;
  }
  return index;
}

}  // namespace twinmoe::marlin
