// Spreads the GEMM over the workers, which are the thread blocks of a persistent grid.
//
// A tile is one block of rows by one span of outputs, and takes a step for each square of inputs.
// Whole rounds of tiles are dealt out in turn, so that neighbours find each other's operands in
// L2. What is left, which at decode is everything, is cut into equal shares of steps wherever tile
// boundaries fall. So every SM has work, however few experts the routing turns out to touch.
#pragma once

#include "marlin/context.cuh"

namespace twinmoe::marlin {

// Steps [begin, end) of one tile.
struct Segment {
  int tile, begin, end;
};

class Schedule {
 public:
  __device__ Schedule(const Arguments& arguments, int tile_rows)
      : depth_(arguments.projection.matrix.squares()),
        row_tiles_(ceil_div(arguments.projection.matrix.rows, tile_rows)),
        run_(arguments.run) {
    const int workers = gridDim.x, tiles = arguments.projection.blocks.count() * row_tiles_;
    dealt_ = tiles / workers / run_ * run_;
    const int steps = (tiles - dealt_ * workers) * depth_;
    share_ = round_up(max(ceil_div(steps, workers), kMinShare), arguments.share_step);
    end_ = min(begin() + share_, steps);
    segments_ = dealt_ + (begin() < end_ ? (end_ - 1) / depth_ - begin() / depth_ + 1 : 0);
  }

  __device__ int segments() const { return segments_; }

  __device__ Segment segment(int index) const {
    if (index < dealt_) {
      return {static_cast<int>(index / run_ * gridDim.x + blockIdx.x) * run_ + index % run_, 0,
              depth_};
    }
    const int tile = begin() / depth_ + index - dealt_, start = tile * depth_;
    return {dealt_tiles() + tile, max(begin() - start, 0), min(end_ - start, depth_)};
  }

  __device__ int block(Segment segment) const { return segment.tile / row_tiles_; }
  __device__ int row_tile(Segment segment) const { return segment.tile % row_tiles_; }
  __device__ bool is_whole(Segment segment) const { return segment.end - segment.begin == depth_; }

  // The consecutive workers that share a tile which is not whole.
  __device__ int first_worker(Segment segment) const {
    return (segment.tile - dealt_tiles()) * depth_ / share_;
  }
  __device__ int last_worker(Segment segment) const {
    return ((segment.tile - dealt_tiles() + 1) * depth_ - 1) / share_;
  }

 private:
  // Below this, merging the partial sums costs more than the split saves.
  static constexpr int kMinShare = 2;

  __device__ int begin() const { return blockIdx.x * share_; }
  __device__ int dealt_tiles() const { return dealt_ * gridDim.x; }

  int depth_, row_tiles_, run_;
  int dealt_;        // whole tiles for each worker
  int share_, end_;  // in steps of the remaining tiles
  int segments_;
};

}  // namespace twinmoe::marlin
