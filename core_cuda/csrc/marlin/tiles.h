// The closed list of GEMM tile shapes, and how one is chosen.
#pragma once

#include <iterator>

#include "api/problems.h"

namespace twinmoe::marlin {

// A thread block computes `rows()` outputs for up to `tokens` rows of one expert.
struct Tile {
  int tokens;
  int strips;  // of 16 outputs, per warp
  int warps;   // that multiply
  int stages;  // of the copy pipeline, each one square deep
  int blocks_per_sm;
  bool hopper = false;  // for the kernel with warps that only copy

  constexpr bool wgmma() const { return hopper && tokens > 32; }
  constexpr bool narrow() const { return tokens <= 16; }
  constexpr int rows() const { return warps * strips * kFragment; }
};

// The portable tiles, then Hopper's, each in order of `tokens`. Wider codes take fewer strips or
// stages, to fit shared memory.
template <int Bits>
struct Tiles;

template <>
struct Tiles<4> {
  static constexpr Tile kAll[] = {
      {.tokens = 8, .strips = 4, .warps = 4, .stages = 4, .blocks_per_sm = 3},
      {.tokens = 16, .strips = 4, .warps = 4, .stages = 4, .blocks_per_sm = 2},
      {.tokens = 64, .strips = 2, .warps = 4, .stages = 4, .blocks_per_sm = 2},
      {.tokens = 8, .strips = 4, .warps = 4, .stages = 5, .blocks_per_sm = 3, .hopper = true},
      {.tokens = 16, .strips = 4, .warps = 4, .stages = 5, .blocks_per_sm = 3, .hopper = true},
      {.tokens = 128, .strips = 2, .warps = 8, .stages = 8, .blocks_per_sm = 1, .hopper = true},
  };
};

template <>
struct Tiles<8> {
  static constexpr Tile kAll[] = {
      {.tokens = 16, .strips = 2, .warps = 4, .stages = 4, .blocks_per_sm = 3},
      {.tokens = 64, .strips = 2, .warps = 4, .stages = 4, .blocks_per_sm = 2},
      {.tokens = 16, .strips = 2, .warps = 4, .stages = 5, .blocks_per_sm = 3, .hopper = true},
      {.tokens = 96, .strips = 2, .warps = 8, .stages = 6, .blocks_per_sm = 1, .hopper = true},
  };
};

template <>
struct Tiles<16> {
  static constexpr Tile kAll[] = {
      {.tokens = 16, .strips = 1, .warps = 4, .stages = 4, .blocks_per_sm = 3},
      {.tokens = 64, .strips = 2, .warps = 4, .stages = 4, .blocks_per_sm = 2},
      {.tokens = 16, .strips = 1, .warps = 4, .stages = 6, .blocks_per_sm = 3, .hopper = true},
      {.tokens = 128, .strips = 2, .warps = 8, .stages = 4, .blocks_per_sm = 1, .hopper = true},
  };
};

template <>
struct Tiles<32> {
  static constexpr Tile kAll[] = {
      {.tokens = 32, .strips = 1, .warps = 4, .stages = 4, .blocks_per_sm = 2},
  };
};

struct TileChoice {
  int index;
  Tile tile;
  int block_rows;  // the most rows that a block is given
};

// The narrowest tile that most experts' rows fit in, so that their weights are read once. The
// routing is on the device, so this goes by the mean and spread of uniform routing.
inline TileChoice choose_tile(const LayerProblem& problem, bool hopper) {
  const float mean = static_cast<float>(problem.slots()) / problem.routing.experts;
  const float most_rows = std::fmin(problem.tokens, mean + 1.5f * std::sqrt(mean));

  // wgmma takes one type for both operands, and unquantized weights keep theirs.
  const bool mixed =
      problem.up.format == Format::kUnquantized && problem.up.codes.dtype != problem.dtype;

  TileChoice choice{};
  with_codec(problem.up.format, problem.up.codes.dtype, [&]<class Codec>(Codec) {
    const auto& tiles = Tiles<Codec::kBits>::kAll;
    for (int index = 0; index < std::ssize(tiles); ++index) {
      if (tiles[index].hopper != (hopper && !mixed)) continue;
      choice = {index, tiles[index], tiles[index].tokens};
      if (tiles[index].tokens >= most_rows) break;
    }
  });

  // Merging wide tiles is dear, so a small dense layer gets its parallelism from narrower blocks.
  constexpr int kEnoughTiles = 64, kFewestRows = 32;
  const int row_tiles = ceil_div(problem.up.rows, choice.tile.rows());
  while (choice.tile.wgmma() && !problem.routed && choice.block_rows > kFewestRows &&
         ceil_div(problem.tokens, choice.block_rows) * row_tiles < kEnoughTiles) {
    choice.block_rows /= 2;
  }
  return choice;
}

}  // namespace twinmoe::marlin
