// The tile scheduler: in each wave, every worker takes the next run of tiles.
//
// Blocks come sorted with the most rows first. Prefill waves go back and forth over the workers,
// which evens out their loads, and a partial last wave is shared by stream-K. Decode tiles all cost
// about the same. Their waves go one way, so that the last falls to the workers that started first.
#pragma once

#include "gemm/forward/context.cuh"

namespace twinmoe::gemm::forward {

// K-tiles [k_begin, k_end) of `Arguments::run_length` tiles of one block, from `tile_m` on.
// `k_end` is 0 once the worker is done.
struct TileRun {
  int block, tile_m;
  int k_begin, k_end;
  Sharers sharers;
};

// All of it is unsigned, as that divides faster.
template <class Ctx>
class Scheduler {
 public:
  __device__ Scheduler(const Arguments& arguments, unsigned blocks)
      : arguments_(arguments),
        blocks_(blocks),
        whole_(blocks * arguments.runs),
        share_(arguments.k_tiles) {
    if (Ctx::kDecode || !arguments.stream_k) return;
    const unsigned left = whole_ % gridDim.x;
    share_ =
        ceil_div(stream_k_share(left, arguments.k_tiles * Ctx::kKBlocks, gridDim.x), Ctx::kKBlocks);
    if (share_ < unsigned(arguments.k_tiles)) whole_ -= left;
  }

  __device__ __forceinline__ TileRun operator[](unsigned wave) const {
    const unsigned k_tiles = arguments_.k_tiles, before = wave * gridDim.x;
    if (Ctx::kSortsSlots && arguments_.combines) {
      const unsigned block = wave * gridDim.y + blockIdx.y;
      return {int(block), int(blockIdx.x), 0, block < blocks_ ? int(k_tiles) : 0};
    }
    const bool backwards = !Ctx::kDecode && wave & 1;
    const unsigned index = before + (backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index < whole_) return locate(index, 0, k_tiles, {});
    if (Ctx::kDecode || share_ == k_tiles) return {};

    // A stream-K share is shorter than a tile, so it touches at most two: one in each further wave.
    const unsigned begin = blockIdx.x * share_,
                   tile = begin / k_tiles + (before - whole_) / gridDim.x;
    const unsigned start = tile * k_tiles;
    if (start >= begin + share_ || whole_ + tile >= blocks_ * arguments_.runs) return {};
    return locate(whole_ + tile, max(begin, start) - start, min(begin + share_ - start, k_tiles),
                  {int(start / share_), int((start + k_tiles - 1) / share_)});
  }

 private:
  // Runs are numbered in rasters of several blocks, in which the block changes fastest.
  __device__ __forceinline__ TileRun locate(unsigned index, int k_begin, int k_end,
                                            Sharers sharers) const {
    const unsigned runs = arguments_.runs, raster = Ctx::kDecode ? 1 : arguments_.raster_blocks;
    const unsigned first = index / (raster * runs) * raster, within = index - first * runs;
    const unsigned height = Ctx::kDecode ? 1 : min(raster, blocks_ - first);
    return {int(first + within % height), int(within / height * arguments_.run_length), k_begin,
            k_end, sharers};
  }

  const Arguments& arguments_;
  unsigned blocks_;
  unsigned whole_;  // runs that stream-K does not cut
  unsigned share_;  // a worker's k-tiles of the others
};

}  // namespace twinmoe::gemm::forward
