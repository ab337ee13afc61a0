// Launches the GEMM's variant for a choice of tile.
#pragma once

#include "marlin/hopper/launch.cuh"
#include "marlin/portable/kernel.cuh"

namespace twinmoe::marlin {

template <class T, class Codec>
void launch_gemm(const gpu::Launcher& launcher, const Gemm& gemm) {
  if constexpr (kOnFp8Cores<Codec>) {
    return hopper::launch<hopper::Context<T, Codec, fp8_tile(Codec::kScales)>>(launcher, gemm);
  } else if constexpr (!std::is_same_v<Codec, FoldedInt4>) {
    if (!gemm.workspace.choice.hopper) return portable::launch_tile<T, Codec>(launcher, gemm);
  }
  hopper::with_tile<T, Codec>(gemm.workspace.choice.tile, [&]<Tile Shape>() {
    using enum hopper::Groups;
    if constexpr (!kOftenShortGroups<Codec> || Shape.narrow()) {
      hopper::launch<hopper::Context<T, Codec, Shape>>(launcher, gemm);
    } else if (gemm.projection.matrix.short_groups()) {
      hopper::launch<hopper::Context<T, Codec, Shape, kShort>>(launcher, gemm);
    } else {
      hopper::launch<hopper::Context<T, Codec, Shape, kLong>>(launcher, gemm);
    }
  });
}

}  // namespace twinmoe::marlin
