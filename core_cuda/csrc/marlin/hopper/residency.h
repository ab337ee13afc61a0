// How a GEMM's thread blocks share an SM.
#pragma once

#include "api/launch.cuh"

namespace twinmoe::marlin::hopper {

struct Residency {
  int blocks_per_sm = 1, teams = 1, shared_bytes;
  int cluster = 1;  // thread blocks that share a tile
};

struct NarrowGemm {
  int64_t tiles;   // at most
  bool may_split;  // a tile, between teams
  bool opens_op;   // its blocks then take the first room that an earlier op leaves, however uneven
  bool shallow_down;  // a layer's last GEMM, of few steps
};

Residency place_narrow(const gpu::Device& device, const NarrowGemm& gemm);

}  // namespace twinmoe::marlin::hopper
