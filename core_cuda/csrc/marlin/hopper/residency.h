// How a GEMM's thread blocks share an SM.
#pragma once

#include "api/launch.cuh"

namespace twinmoe::marlin::hopper {

struct Residency {
  int blocks_per_sm = 1, teams = 1, shared_bytes;
  int cluster = 1;  // thread blocks that share a tile
};

Residency place_narrow(const gpu::Device& device, int64_t tiles, bool may_split);

}  // namespace twinmoe::marlin::hopper
