// The router's float32 logits for few tokens, which are bound by latency. Each lane loads both
// operands straight from global memory. It sums in the order of chains.cuh.
#include "common/launch.cuh"
#include "router/chains.cuh"
#include "router/launches.h"

namespace twinmoe::gpu {
namespace {

using namespace router;

template <LogitsTile Tile, class Weight>
struct TileShape {
  static constexpr int kExperts = Tile.experts, kFragsM = kExperts / kMmaM;
  static constexpr int kTokens = Tile.tokens, kFragsN = kTokens / kMmaN;
  static constexpr int kKTilesAtOnce = 16 / kFragsM / sizeof(Weight);  // their loads are in flight
};

// 8 values of one row. Rows past the end repeat the last; inputs from `end` on are zero.
template <class T>
__device__ __forceinline__ Eight<T> load_eight(const RouteProblem& problem, Values matrix, int row,
                                               int rows, int column, int end) {
  const T* source = matrix.as<T>() + int64_t{min(row, rows - 1)} * problem.hidden + column;
  return column < end ? *reinterpret_cast<const Eight<T>*>(source) : Eight<T>{};
}

// Starts on the router's weights before the PDL wait.
template <class Weight, class Shape>
__device__ __forceinline__ void prefetch_chain(const RouteProblem& problem, int chain,
                                               int first_expert) {
  const int lane = threadIdx.x % kLanes, expert = first_expert + lane,
            length = problem.chain_length();
  const int columns = min(length, problem.hidden - chain * length);
  if (blockIdx.x > 0 || lane >= Shape::kExperts || expert >= problem.experts || columns <= 0)
    return;
  ptx::tma_prefetch(problem.weight.as<Weight>() + int64_t{expert} * problem.hidden + chain * length,
                    columns * sizeof(Weight));
}

__device__ __forceinline__ void prefetch_ahead(const RouteProblem& problem) {
  constexpr unsigned kBytesEach = 32 << 10;
  if (blockIdx.x > 0 || threadIdx.x > 0) return;
#pragma unroll 1
  for (unsigned at = blockIdx.y * kBytesEach; at < problem.ahead_bytes;
       at += gridDim.y * kBytesEach)
    ptx::tma_prefetch(problem.ahead + at, min(kBytesEach, problem.ahead_bytes - at));
}

template <class T, class Weight, class Shape>
__device__ __forceinline__ void accumulate_chain(
    const RouteProblem& problem, int chain, int first_token, int first_expert,
    AccFragment (&acc)[Shape::kFragsM][Shape::kFragsN]) {
  constexpr int kAtOnce = Shape::kKTilesAtOnce;
  const int lane = threadIdx.x % kLanes;
  const int length = problem.chain_length(), end = min((chain + 1) * length, problem.hidden);
#pragma unroll 1
  for (int start = chain * length; start < end; start += kAtOnce * kKTile) {
    Eight<T> inputs[kAtOnce][Shape::kFragsN];
    Eight<Weight> weights[kAtOnce][Shape::kFragsM][2];
#pragma unroll
    for (int k_tile = 0; k_tile < kAtOnce; ++k_tile) {
      const int column = start + k_tile * kKTile + lane % 4 * 8;
#pragma unroll
      for (int i = 0; i < 2 * Shape::kFragsM; ++i) {
        weights[k_tile][i / 2][i % 2] = load_eight<Weight>(
            problem, problem.weight, first_expert + 8 * i + lane / 4, problem.experts, column, end);
      }
#pragma unroll
      for (int i = 0; i < Shape::kFragsN; ++i) {
        inputs[k_tile][i] = load_eight<T>(problem, problem.x, first_token + i * kMmaN + lane / 4,
                                          problem.tokens, column, end);
      }
    }
#pragma unroll
    for (int k_tile = 0; k_tile < kAtOnce; ++k_tile)
      multiply_k_tile<T, Weight>(acc, weights[k_tile], inputs[k_tile]);
  }
}

template <class T, class Weight, class Shape>
__global__ void __launch_bounds__(kChains* kLanes, 1) logits_kernel(const RouteProblem given) {
  constexpr int kValues = Shape::kFragsM * Shape::kFragsN * 4;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int part = blockIdx.y % kParts, first_token = blockIdx.x * Shape::kTokens;
  int first_expert = blockIdx.y / kParts * Shape::kExperts;
  const RouteProblem problem = given.of_tile(first_expert);
  auto* const chains = reinterpret_cast<float (*)[kValues][kLanes]>(ptx::shared_memory());
  prefetch_chain<Weight, Shape>(problem, part * kChains + warp, first_expert);
  prefetch_ahead(problem);
  ptx::pdl_wait();
  // Later kernels poll this counter as soon as they start, so it is cleared before the trigger.
  if (problem.routed_tokens && blockIdx.x + blockIdx.y == 0) {
    if (threadIdx.x == 0) *problem.routed_tokens = 0, __threadfence();
    __syncthreads();
  }
  ptx::pdl_trigger();

  AccFragment acc[Shape::kFragsM][Shape::kFragsN] = {};
  accumulate_chain<T, Weight, Shape>(problem, part * kChains + warp, first_token, first_expert,
                                     acc);
#pragma unroll
  for (int j = 0; j < kValues; ++j)
    chains[warp][j][lane] = acc[j / 4 / Shape::kFragsN][j / 4 % Shape::kFragsN].values[j % 4];
  __syncthreads();

  for (int j = warp; j < kValues; j += kChains) {
    const int token = first_token + j / 4 % Shape::kFragsN * kMmaN + lane % 4 * 2 + j % 2;
    const int expert = first_expert + j / 4 / Shape::kFragsN * kMmaM + j / 2 % 2 * 8 + lane / 4;
    float logit = 0;
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain) logit += chains[chain][j][lane];
    if (token < problem.tokens && expert < problem.experts)
      problem.logits_of(token, part)[expert] = logit;
  }
}

}  // namespace

void launch(const Launcher& launcher, const LogitsLaunch& logits) {
  with_half_type(logits.problem.x.dtype, [&]<class T>(T) {
    with_float_type(logits.problem.weight.dtype, [&]<class Weight>(Weight) {
      const auto with = [&]<LogitsTile Tile>() {
        if (logits.tile != Tile) return;
        launcher.launch<logits_kernel<T, Weight, TileShape<Tile, Weight>>>(logits.config,
                                                                           logits.problem);
      };
      with.template operator()<LogitsLaunch::k16x8>();
      with.template operator()<LogitsLaunch::k32x32>();
    });
  });
}

}  // namespace twinmoe::gpu
