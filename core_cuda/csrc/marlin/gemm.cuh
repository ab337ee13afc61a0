// Launches the GEMM's variant for a choice of tile.
#pragma once

#include "marlin/hopper/launch.cuh"
#include "marlin/portable/kernel.cuh"

namespace twinmoe::marlin {

template <class T, class Codec>
constexpr bool hopper_has(Tile tile) {
  if (kOnFp8Cores<Codec>) return false;
  if (std::is_same_v<Codec, FoldedInt4>) return !tile.narrow();
  if (Codec::kScales == Scales::kNone) return std::is_same_v<Codec, Unquantized<T>>;
  // Short groups stop at the middle tile, and E8M0 has no others.
  const bool only_short = Codec::kScales == Scales::kE8M0 && scales_sums<T, Codec>();
  return !only_short || tile.tokens <= kMiddleTile.tokens;
}

template <class T, class Codec, Tile Shape>
bool launch_if_chosen(const gpu::Launcher& launcher, const Gemm& gemm) {
  if constexpr (hopper_has<T, Codec>(Shape)) {
    if (gemm.workspace.choice.tile.tokens != Shape.tokens) return false;
    hopper::launch<hopper::Context<T, Codec, Shape>>(launcher, gemm);
    return true;
  } else {
    return false;
  }
}

template <class T, class Codec>
void launch_gemm(const gpu::Launcher& launcher, const Gemm& gemm) {
  if constexpr (kOnFp8Cores<Codec>) {
    return hopper::launch<hopper::Context<T, Codec, kFp8Tile>>(launcher, gemm);
  } else if constexpr (!std::is_same_v<Codec, FoldedInt4>) {
    if (!gemm.workspace.choice.hopper) return portable::launch_tile<T, Codec>(launcher, gemm);
  }
  const bool launched = launch_if_chosen<T, Codec, kNarrowTile>(launcher, gemm) ||
                        launch_if_chosen<T, Codec, kMiddleTile>(launcher, gemm) ||
                        launch_if_chosen<T, Codec, wide_tile(Codec::kBits)>(launcher, gemm);
  if (!launched) throw std::logic_error("chose a tile that is not compiled");
}

}  // namespace twinmoe::marlin
