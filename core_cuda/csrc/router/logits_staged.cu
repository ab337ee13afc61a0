// The router's logits for many tokens: a GEMM whose warps share their operands through a cp.async
// pipeline. It sums in the order of chains.cuh.
#include "common/launch.cuh"
#include "router/chains.cuh"
#include "router/launches.h"

namespace twinmoe::gpu {
namespace {

using namespace router;
using Staged = StagedLogitsLaunch;

constexpr int kStageInputs = Staged::kStageInputs;

// One operand's rows in a stage, in chunks of 16 bytes. The two quads that read together are
// `RowsApart`, and every other such row is swizzled so that they meet in no bank.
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
  static_assert(kRowsAtOnce % (2 * RowsApart) == 0);

  static __device__ __forceinline__ int offset(unsigned row, int chunk) {
    return row * kRowBytes + (chunk ^ row / RowsApart % 2 * (sizeof(T) == 2 ? 4 : 1)) * 16;
  }

  int row_, chunk_, rows_left_, columns_;
  const T* source_;
};

// A lane's four rows of the A fragments stand for consecutive experts, so it stores them at once.
template <class T, class Weight, int Experts, int Tokens, int Warps>
class TileOfLogits {
 public:
  __device__ TileOfLogits(const RouteProblem& problem, int first_expert, int first_token)
      : problem_(problem),
        first_expert_(first_expert),
        first_token_(first_token),
        weights_(problem.weight, first_expert, problem.experts, problem.hidden),
        inputs_(problem.x, first_token, problem.tokens, problem.hidden) {}

  // Sums `count` parts from `first` on.
  __device__ __forceinline__ void run(int first, int count) {
    const int part_length = kChains * problem_.chain_length();
    column_ = first * part_length, end_ = column_ + count * part_length;
    for (int stage = 0; stage < kStages - 1; ++stage) load(stage);
    auto* const totals = reinterpret_cast<Four*>(stage_at(kStages)) + threadIdx.x;
    Four sums[kLaneTokens];
#pragma unroll 1
    for (int part = 0; part < count; ++part) {
      sum_part(sums, part_length);
#pragma unroll
      for (int token = 0; token < kLaneTokens; ++token) {
        const Four total = part ? totals[token * kThreads] : Four{};
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[token][i] += total[i];
        if (part + 1 < count) totals[token * kThreads] = sums[token];
      }
    }
    store(sums, first);
  }

 private:
  static constexpr LogitsTile kTile{Experts, Tokens, Warps};
  static constexpr int kThreads = Warps * kLanes, kStages = Staged::stages(kTile, sizeof(Weight));
  static constexpr int kWarpsM = Experts / Staged::kWarpExperts;
  static constexpr int kFragsM = Staged::kWarpExperts / kMmaM;
  static constexpr int kFragsN = Tokens / (Warps / kWarpsM) / kMmaN, kLaneTokens = 2 * kFragsN;

  using Four = Vector<float, 4>;  // experts
  using Weights = Operand<Weight, Experts, 4, kThreads>;
  using Inputs = Operand<T, Tokens, 1, kThreads>;
  using Acc = AccFragment[kFragsM][kFragsN];

  __device__ char* stage_at(int stage) const {
    return shared_ + stage * (Weights::kBytes + Inputs::kBytes);
  }

  __device__ __forceinline__ void load(int stage) {
    if (column_ < end_) {
      weights_.load(stage_at(stage), column_);
      inputs_.load(stage_at(stage) + Weights::kBytes, column_);
    }
    ptx::cp_async_commit();
    column_ += kStageInputs;
  }

  __device__ __forceinline__ void multiply_stage(Acc& acc, int k_tile) const {
    const char* const stage = stage_at(stage_);
    Eight<Weight> weights[kFragsM][2];
    Eight<T> inputs[kFragsN];
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i / 2][i % 2] = Weights::read(stage, expert_, i, k_tile);
#pragma unroll
    for (int i = 0; i < kFragsN; ++i)
      inputs[i] = Inputs::read(stage + Weights::kBytes, warp_token_ + quad_, i * kMmaN, k_tile);
    // A fragment takes its registers from two loads. Given plain copies, ptxas makes them anew for
    // each MMA, so they pass through an operation that it cannot see to be idle.
    if constexpr (std::is_same_v<Weight, T>) {
#pragma unroll
      for (int i = 0; i < 16; ++i) weights[i / 8][i / 4 % 2][i % 4] += problem_.hidden % kMmaK;
    }
    multiply_k_tile<T, Weight>(acc, weights, inputs);
  }

  __device__ __forceinline__ void sum_part(Four (&sums)[kLaneTokens], int length) {
#pragma unroll
    for (Four& four : sums) four = {};
    Acc acc = {};
    int in_chain = 0;
#pragma unroll 1
    for (int done = 0; done < length; done += kStageInputs) {
      ptx::cp_async_wait<kStages - 2>();
      __syncthreads();
#pragma unroll
      for (int k_tile = 0; k_tile < kStageInputs / kKTile; ++k_tile) {
        multiply_stage(acc, k_tile);
        if (k_tile == 0) load(stage_ ? stage_ - 1 : kStages - 1);  // behind the first MMAs
        if ((in_chain += kChains * kKTile) == length) end_chain(sums, acc), in_chain = 0;
      }
      if (++stage_ == kStages) stage_ = 0;
    }
  }

  static __device__ __forceinline__ void end_chain(Four (&sums)[kLaneTokens], Acc& acc) {
#pragma unroll
    for (int i = 0; i < 4 * kLaneTokens; ++i) {
      const int token = i / 4, expert = i % 4;
      float& value = acc[expert / 2][token / 2].at(expert % 2, token % 2);
      sums[token][expert] += value, value = 0;
    }
  }

  __device__ __forceinline__ void store(const Four (&sums)[kLaneTokens], int part) const {
    const int expert = first_expert_ + expert_, experts_left = problem_.experts - expert;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = first_token_ + warp_token_ + i / 2 * kMmaN + threadIdx.x % 4 * 2 + i % 2;
      if (token >= problem_.tokens || experts_left <= 0) return;
      float* const logits = problem_.logits_of(token, part) + expert;
      if (problem_.experts % 4 == 0) {
        *reinterpret_cast<Four*>(logits) = sums[i];
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          if (j < experts_left) logits[j] = sums[i][j];
      }
    }
  }

  const RouteProblem& problem_;
  const int first_expert_, first_token_;
  const Weights weights_;
  const Inputs inputs_;
  char* const shared_ = ptx::pinned_shared_memory();
  const int warp_ = threadIdx.x / kLanes, quad_ = threadIdx.x % kLanes / 4;
  const int expert_ = warp_ % kWarpsM * Staged::kWarpExperts + 4 * quad_;  // the lane's first
  const int warp_token_ = warp_ / kWarpsM * kFragsN * kMmaN;
  int column_, end_;  // of the loads
  int stage_ = 0;     // that is being multiplied
};

// Thread blocks that read the same tokens are neighbours in the grid, so that L2 serves them.
template <class T, class Weight, int Experts, int Tokens, int Warps>
__global__ void __launch_bounds__(Warps* kLanes, 1) staged_logits_kernel(const RouteProblem given) {
  const int parts = given.parts(), tiles = gridDim.x / parts;
  int first_expert = blockIdx.x % tiles * Experts;
  const RouteProblem problem = given.of_tile(first_expert);
  TileOfLogits<T, Weight, Experts, Tokens, Warps> tile(problem, first_expert, blockIdx.y * Tokens);
  ptx::pdl_wait_and_trigger();
  tile.run(blockIdx.x / tiles, kParts / parts);
}

}  // namespace

void launch(const Launcher& launcher, const StagedLogitsLaunch& logits) {
  with_half_type(logits.problem.x.dtype, [&]<class T>(T) {
    with_float_type(logits.problem.weight.dtype, [&]<class Weight>(Weight) {
      const auto with = [&]<LogitsTile Tile>() {
        if (logits.tile != Tile) return;
        launcher.launch<staged_logits_kernel<T, Weight, Tile.experts, Tile.tokens, Tile.warps>>(
            logits.config, logits.problem);
      };
      with.template operator()<Staged::k64x64>();
      with.template operator()<Staged::k128x64>();
      if constexpr (std::is_same_v<Weight, T>) with.template operator()<Staged::k128x128>();
    });
  });
}

}  // namespace twinmoe::gpu
