// The backward GEMM for every GPU. A thread block takes one tile, and all its warps both load and
// multiply.
#pragma once

#include "gemm/backward/warp_tile.cuh"

namespace twinmoe::gemm::backward {

// Along the grid's x come the parts of a block's rows, then its tiles, and then the blocks, so that
// thread blocks which run together share their operands in L2.
template <class Codec>
__global__ void __launch_bounds__(Geometry::kLoadingThreads, 2)
    sm80_kernel(const __grid_constant__ BackwardGemm gemm) {
  constexpr Geometry G = sm80_geometry(Codec::kBits);
  constexpr int kStages = sm80_stages(G.bits);
  static_assert(kStages >= 2 && G.warps() * kLanes == G.kLoadingThreads);
  const unsigned parts = ceil_div(gemm.blocks.shape.capacity, G.tokens);
  const unsigned tiles = ceil_div(gemm.matrix.columns, G.columns());
  const int index = blockIdx.x / parts / tiles, tile = blockIdx.x / parts % tiles;
  const int skipped = blockIdx.x % parts * G.tokens, lane = threadIdx.x % kLanes;
  ptx::pdl_wait_and_trigger();
  if (index >= gemm.blocks.count()) return;
  RowBlock block = gemm.blocks[index];
  block = {block.expert, block.first + skipped, min(block.count - skipped, G.tokens)};
  if (block.count <= 0) return;

  Loader<Codec, G> loader(gemm, block, tile, threadIdx.x);
  const WarpTile<Codec, G> own(gemm, threadIdx.x / kLanes, lane, block.expert);
  typename WarpTile<Codec, G>::Acc acc = {};
  const auto stage_of = [&](unsigned panel) {
    return ptx::shared_memory() + panel % kStages * G.stage_bytes();
  };
  const int panels = gemm.matrix.panels(), steps = panels + ceil_div(gemm.ranked.width, kMmaK);
#pragma unroll 1
  for (int next = 0; next < steps + kStages - 1; ++next) {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();
    if (next < panels) {
      loader.load(stage_of(next));
    } else if (next < steps) {
      load_ranks<G>(gemm, block, tile, (next - panels) * kMmaK, threadIdx.x, stage_of(next));
    }
    ptx::cp_async_commit();
    const int step = next - (kStages - 1);
    if (step < 0) continue;
    const char* const stage = stage_of(step);
    if (step >= panels) {
      own.add_ranks(stage, block.count, acc);
      continue;
    }
#pragma unroll
    for (int frag_k = 0; frag_k < kFragsK; ++frag_k) {
      Fragments weights;
      own.dequantize(own.read(stage, frag_k), weights);
      own.multiply(weights, stage, frag_k, block.count, acc);
    }
    if (step == panels - 1) own.scale(acc, block.count);
  }
  own.store(acc, block, tile);
}

}  // namespace twinmoe::gemm::backward
