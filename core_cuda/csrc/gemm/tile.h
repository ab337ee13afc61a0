// The shapes of the output tiles that a thread block computes.
//
// The GEMM is computed transposed: weights are the MMA's A operand (M = outputs) and tokens its B
// operand (N = tokens). N can be as small as 8, so a decode batch wastes little, and A can come
// from registers, where the weights are dequantized. A tile's name is outputs x tokens.
//
// A row of the weight matrix is an output, and a row of the activations a token. Beside codes and
// scales "row" means the first, and beside blocks and routing weights the second.
#pragma once

#include "formats/layout.h"

namespace twinmoe::gemm {

struct Tile {
  int tokens;         // the most rows of one expert that it takes
  int frags_m;        // m16 fragments of each warp
  int warps;          // that run MMAs
  int blocks_per_sm;  // the most that registers allow
  int k_blocks = 1;   // in a k-tile of a prefill tile; see forward/arguments.h

  constexpr bool operator==(const Tile&) const = default;
  constexpr int outputs() const { return warps * frags_m * kMmaM; }
  constexpr int panels() const { return outputs() / kAtom; }
  constexpr bool decode() const { return tokens <= 16; }
};

// Decode, with mma.sync. Few outputs make many tiles, so that one token still gives most SMs work.
// The smaller also sorts a small batch by expert itself, which saves a launch.
constexpr Tile kTile64x8{.tokens = 8, .frags_m = 1, .warps = 4, .blocks_per_sm = 4};
constexpr Tile kTile64x16{.tokens = 16, .frags_m = 1, .warps = 4, .blocks_per_sm = 4};

// Prefill, with wgmma in four consumer warpgroups, which hide each other's dequantizing. With at
// most 96 tokens, 4-bit weights leave shared memory for a 256-deep k-tile, which halves the barrier
// waits.
constexpr Tile four_warpgroups(int tokens, int k_blocks) {
  return {.tokens = tokens, .frags_m = 1, .warps = 16, .blocks_per_sm = 1, .k_blocks = k_blocks};
}
constexpr Tile kTile256x64 = four_warpgroups(64, 2);
constexpr Tile kTile256x96 = four_warpgroups(96, 2);
constexpr Tile kTile256x112 = four_warpgroups(112, 1);

// Prefill in two consumer warpgroups, with as many tokens as registers and three stages allow: 176,
// or 160 with 8-bit weights.
constexpr Tile two_warpgroups(int tokens) {
  return {.tokens = tokens, .frags_m = 2, .warps = 8, .blocks_per_sm = 1};
}
constexpr Tile kTile256x176 = two_warpgroups(176);
constexpr Tile kTile256x160 = two_warpgroups(160);

// For a dense layer whose 256-wide tiles would leave SMs idle.
constexpr Tile kTile128x128{.tokens = 128, .frags_m = 1, .warps = 8, .blocks_per_sm = 1};

// Prefill with mma.sync, which has no `setmaxnreg` to move the producers' registers to the
// consumers. Float32 weights take fewer outputs, so that two stages fit in 99 KB.
constexpr Tile kMmaTile256x80 = two_warpgroups(80);
constexpr Tile kMmaTile128x64{.tokens = 64, .frags_m = 1, .warps = 8, .blocks_per_sm = 1};

// On the FP8 tensor cores, for 4-bit and for FP8 weights; see forward/fp8/.
constexpr Tile kFp8Tile128x352{.tokens = 352, .frags_m = 1, .warps = 8, .blocks_per_sm = 1};
constexpr Tile kFp8Tile256x128 = two_warpgroups(128);
constexpr int kFp8Cluster = 2;  // thread blocks that share their loads

// Blocks are cut at multiples of this, for which a prefill kernel has main loops.
constexpr int kWidthStep = 16;

// With four warpgroups, the most tokens that leave registers for a second set of accumulators, in
// which a short group is summed before it is scaled.
constexpr int kMaxShortGroupTokens = 64;

}  // namespace twinmoe::gemm
