// How a layer's GEMMs are tiled. plan_tiles.cpp makes these choices, from sizes alone: the routing
// is on the device, and the scratch has to be sized before the GPU is known.
#pragma once

#include <vector>

#include "gemm/variants.h"
#include "layer/problem.h"

namespace twinmoe::layer {

// The same for all of a layer's GEMMs, since a change of kernel between them costs 2 us. Only a
// down in another format may lack the tile, and then takes the most similar.
struct Tiling {
  gemm::Kernel kernel;  // the GPU's best; see `kernel_for` in plan_tiles.cpp
  gemm::Tile tile;
  gemm::Math math = gemm::Math::k16Bit;
  BlockShape blocks;
  bool stream_k = false;        // whether workers may share a tile
  bool gate_beside_up = false;  // gate and up have a GEMM each, and the two run at the same time
  bool requantizes = false;     // the first GEMM's epilogue quantizes the inputs of the second

  bool folds() const { return math == gemm::Math::kFolded; }
  bool fp8_cores() const { return math == gemm::Math::kFp8Cores; }
};

Tiling choose_tiling(const LayerProblem& problem, bool has_wgmma);

// How many of a call's `tokens` to run in one pass. A dense layer takes several, so that its
// scratch has room to fold its scales.
int64_t tokens_at_once(LayerProblem problem, int64_t tokens);

// The row of the table of variants for one of the layer's matrices.
int choose_variant(const Tiling& tiling, const PackedMatrix& matrix, Dtype dtype);

// `moe_batched` without a hint knows nothing of its load, and no tile suits every load. So it runs
// the layer in one pass for each tile. The first launch reads the counts, and lists blocks only for
// the pass whose range they fall in. The other passes' kernels find none, and leave at once.
std::vector<LayerProblem> plan_passes(LayerProblem problem, bool has_wgmma);

}  // namespace twinmoe::layer
