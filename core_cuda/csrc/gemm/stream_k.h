// Stream-K: when tiles would fill only part of the last wave, their k-tiles are laid end to end and
// cut into one equal share for each worker, which here is a thread block of the persistent grid.
//
//   k-tiles   |------ tile 0 ------|------ tile 1 ------|------ tile 2 ------|
//   workers   |---- 0 ----|---- 1 ----|---- 2 ----|---- 3 ----|---- 4 ----|-5|
//
// stream_k.cuh adds up the parts of a tile.
#pragma once

#include "common/scalars.h"

namespace twinmoe::gemm {

// The workers that have a part of a tile; the same one twice if the tile is not split.
struct Sharers {
  int first, last;
};

struct StreamKScratch {
  float* partials;  // [worker][2][the accumulators of a tile]
  int* arrivals;    // [first sharer][warp], zero at the start
};

// For `partials`, on any GPU: frameworks size the scratch before they know which one it is.
constexpr int64_t kMaxPartialBytes = 46 << 20;

// A worker's share of `tiles` that have `k_blocks` each. The fix-up costs a few
// k-blocks, and one more for each part, so shares are not too small, and a small gain leaves tiles
// whole.
TWINMOE_SHARED unsigned stream_k_share(unsigned tiles, unsigned k_blocks, unsigned workers) {
  constexpr unsigned kLeastGain = 12;
  const unsigned even = ceil_div(tiles * k_blocks, workers), least = ceilf(sqrtf(k_blocks));
  const unsigned share = even > least ? even : least;
  return share + kLeastGain <= k_blocks ? share : k_blocks;
}

}  // namespace twinmoe::gemm
