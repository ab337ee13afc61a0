// How a GEMM's thread blocks share an SM.
#pragma once

#include "api/launch.cuh"

namespace twinmoe::marlin::hopper {

struct Residency {
  int blocks_per_sm = 1, teams = 1, shared_bytes;
  int cluster = 1;  // thread blocks that share a tile
};

// With `opens_op` the blocks take the first room that an earlier op leaves, which may be uneven.
Residency place_narrow(const gpu::Device& device, int64_t tiles, bool may_split, bool opens_op);

}  // namespace twinmoe::marlin::hopper
