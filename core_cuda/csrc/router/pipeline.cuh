// The cp.async pipeline that brings a tile's weights and tokens into shared memory.
#pragma once

#include "router/chains.cuh"
#include "router/launches.h"

namespace twinmoe::gpu::router {

constexpr int kStageInputs = StagedLogitsLaunch::kStageInputs, kKTiles = kStageInputs / kKTile;

// One operand's rows in a stage, in chunks of 16 bytes. The two quads that read together are
// `RowsApart`, and every other such row is swizzled so that they meet in no bank. With 0, ldmatrix
// reads them instead.
template <class T, int Rows, int RowsApart, int Threads>
class Operand {
 public:
  static constexpr int kRowBytes = kStageInputs * sizeof(T), kBytes = Rows * kRowBytes;

  __device__ Operand(Values matrix, int first_row, int rows, int columns)
      : row_(threadIdx.x / kChunks),
        chunk_(threadIdx.x % kChunks),
        rows_left_(rows - first_row - row_),
        columns_(columns),
        source_(matrix.as<T>() + int64_t{first_row + row_} * columns + chunk_ * kPerChunk) {}

  static __device__ __forceinline__ int offset(unsigned row, int chunk) {
    if constexpr (RowsApart == 0) {
      return row * kRowBytes + (chunk ^ row % 8) * 16;
    } else {
      return row * kRowBytes + (chunk ^ row / RowsApart % 2 * (sizeof(T) == 2 ? 4 : 1)) * 16;
    }
  }

  // Fills in zeros past the matrix.
  __device__ __forceinline__ void load(char* stage, int column) const {
    const bool inside = column + chunk_ * kPerChunk < columns_;
#pragma unroll
    for (int row = 0; row < Rows; row += kRowsAtOnce) {
      ptx::cp_async_zfill_if(true, stage + offset(row_, chunk_) + row * kRowBytes,
                             source_ + column + row * columns_, inside && row < rows_left_);
    }
  }

  // The lane's inputs of `row` + `more` rows, which must have the same swizzle.
  static __device__ __forceinline__ Eight<T> read(const char* stage, int row, int more,
                                                  int k_tile) {
    Vector<Vector<uint32_t, 4>, sizeof(T) / 2> chunks;
    const int first = (k_tile * kKTile + threadIdx.x % 4 * 8) / kPerChunk;
#pragma unroll
    for (int i = 0; i < int(sizeof(T)) / 2; ++i) {
      chunks[i] = *reinterpret_cast<const Vector<uint32_t, 4>*>(stage + offset(row, first + i) +
                                                                more * kRowBytes);
    }
    return bit_cast<Eight<T>>(chunks);
  }

 private:
  static constexpr int kPerChunk = 16 / sizeof(T), kChunks = kStageInputs / kPerChunk;
  static constexpr int kRowsAtOnce = Threads / kChunks;
  static_assert(kRowsAtOnce % 8 == 0);

  int row_, chunk_, rows_left_, columns_;
  const T* source_;
};

// Where a thread block's share of the logits starts.
struct TilePlace {
  int expert, token, part;
  int parts;  // that it sums
};

template <class Weights, class Inputs, int Stages>
class Pipeline {
 public:
  static constexpr int kStageBytes = Weights::kBytes + Inputs::kBytes;

  __device__ Pipeline(const RouteProblem& problem, TilePlace place)
      : weights_(problem.weight, place.expert, problem.experts, problem.hidden),
        inputs_(problem.x, place.token, problem.tokens, problem.hidden),
        column_(place.part * kChains * problem.chain_length()),
        end_(column_ + place.parts * kChains * problem.chain_length()) {}

  __device__ __forceinline__ void start() {
    for (stage_ = 1; stage_ < Stages; ++stage_) refill();
    stage_ = Stages - 1;
  }

  // Waits for the next stage, and for every warp to be done with the last.
  __device__ __forceinline__ void advance() {
    ptx::cp_async_wait<Stages - 2>();
    __syncthreads();
    if (++stage_ == Stages) stage_ = 0;
  }

  // Once after each `advance`.
  __device__ __forceinline__ void refill() {
    char* const stage = shared_ + (stage_ ? stage_ - 1 : Stages - 1) * kStageBytes;
    if (column_ < end_)
      weights_.load(stage, column_), inputs_.load(stage + Weights::kBytes, column_);
    ptx::cp_async_commit();
    column_ += kStageInputs;
  }

  __device__ const char* weights() const { return shared_ + stage_ * kStageBytes; }
  __device__ const char* inputs() const { return weights() + Weights::kBytes; }
  __device__ char* end() const { return shared_ + Stages * kStageBytes; }

 private:
  const Weights weights_;
  const Inputs inputs_;
  char* const shared_ = ptx::pinned_shared_memory();
  int column_, end_;  // of the loads
  int stage_;         // that is being read
};

}  // namespace twinmoe::gpu::router
