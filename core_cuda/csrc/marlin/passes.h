// Batches whose counts are on the device, and of whose sizes nothing is known.
//
// No tile suits every load, so each has a pass. One launch reads the counts, and lists the blocks
// for the pass whose range they fall in. The other passes' kernels find none, and leave at once.
#pragma once

#include <vector>

#include "marlin/workspace.h"

namespace twinmoe::marlin {

// The largest mean of an expert's rows at which `choose_hopper_tile` takes each smaller tile:
// 9 + 1.5 * sqrt(9) <= 14, and 70 + 3 * sqrt(70) <= 96.
constexpr std::pair<int, Tile> kMostMeanRows[] = {{9, kNarrowTile}, {70, kMiddleTile}};
static_assert(std::ssize(kMostMeanRows) + 1 == Batches::kMaxPasses);

inline std::vector<LayerProblem> passes_of(LayerProblem problem) {
  std::vector<LayerProblem> passes;
  Batches& batches = problem.batches;
  for (const auto& [most, tile] : kMostMeanRows) {
    if (!problem.unknown_fill || batches.capacity <= tile.tokens) break;
    LayerProblem& small = passes.emplace_back(problem);
    small.fill = float(most) / batches.capacity;
    small.batches.most = most * batches.experts;
    batches.fewest = small.batches.most + 1;
    ++problem.pass;
  }
  passes.push_back(problem);
  return passes;
}

// For any back end.
inline int64_t scratch_bytes(const LayerProblem& problem) {
  int64_t bytes = Workspace(problem, /*hopper=*/false).bytes;
  for (const LayerProblem& pass : passes_of(problem))
    bytes = std::max({bytes, Workspace(pass, false).bytes, Workspace(pass, true).bytes});
  return bytes;
}

}  // namespace twinmoe::marlin
