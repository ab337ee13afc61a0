// The two ways in which warps multiply a tile. A lane's rows of the A fragments stand for
// consecutive experts, so that it stores them at once. Each class supplies:
//
//   expert(), token()                 the lane's first, in the tile
//   start()
//   multiply(acc, k_tile, in_chain)   of the next stage's k-tiles in turn. Unless `in_chain`, the
//                                     accumulators start anew.
//   end()                             of its shared memory
#pragma once

#include "ptx/wgmma_tf32.cuh"
#include "router/pipeline.cuh"

namespace twinmoe::gpu::router {

// A fragment takes its registers from two loads. Given plain copies, ptxas makes them anew for each
// MMA, and serializes wgmma. So they add a zero that it cannot see.
__device__ inline uint32_t opaque_zero(const RouteProblem& problem) {
  return problem.hidden % kMmaK;
}

// Each warp takes 32 experts, and some of the tokens.
template <class T, class Weight, int Experts, int Tokens, int Warps>
class MmaLoop {
  static constexpr int kWarpExperts = StagedLogitsLaunch::kWarpExperts;
  static constexpr int kWarpsM = Experts / kWarpExperts;

 public:
  static constexpr int kThreads = Warps * kLanes;
  static constexpr int kFragsM = kWarpExperts / kMmaM, kFragsN = Tokens / (Warps / kWarpsM) / kMmaN;

  __device__ MmaLoop(const RouteProblem& problem, TilePlace place)
      : zero_(opaque_zero(problem)), pipeline_(problem, place) {}

  __device__ int expert() const {
    return threadIdx.x / kLanes % kWarpsM * kWarpExperts + 4 * quad();
  }
  __device__ int token() const { return warp_token() + threadIdx.x % 4 * 2; }
  __device__ char* end() const { return pipeline_.end(); }
  __device__ __forceinline__ void start() { pipeline_.start(); }

  __device__ __forceinline__ void multiply(AccFragment (&acc)[kFragsM][kFragsN], int k_tile,
                                           bool in_chain) {
    if (k_tile == 0) pipeline_.advance();
    Eight<Weight> weights[kFragsM][2];
    Eight<T> inputs[kFragsN];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i / 2][i % 2] = Weights::read(pipeline_.weights(), expert(), i, k_tile);
      if constexpr (std::is_same_v<Weight, T>) {
#pragma unroll
        for (uint32_t& word : weights[i / 2][i % 2].at) word += zero_;
      }
    }
#pragma unroll
    for (int i = 0; i < kFragsN; ++i)
      inputs[i] = Inputs::read(pipeline_.inputs(), warp_token() + quad(), i * kMmaN, k_tile);
    if (!in_chain) {
#pragma unroll
      for (int i = 0; i < kFragsM * kFragsN; ++i) acc[i / kFragsN][i % kFragsN] = {};
    }
    multiply_k_tile<T, Weight>(acc, weights, inputs);
    if (k_tile == 0) pipeline_.refill();  // behind the first MMAs
  }

 private:
  using Weights = Operand<Weight, Experts, 4, kThreads>;
  using Inputs = Operand<T, Tokens, 1, kThreads>;

  static __device__ int quad() { return threadIdx.x % kLanes / 4; }
  static __device__ int warp_token() { return threadIdx.x / kLanes / kWarpsM * kFragsN * kMmaN; }

  const uint32_t zero_;
  Pipeline<Weights, Inputs, StagedLogitsLaunch::stages({Experts, Tokens, Warps}, sizeof(Weight))>
      pipeline_;
};

// Each warp takes 16 experts, and all the tokens. wgmma gives the bits of mma.sync, if it is given
// the same inputs at a time. So while it runs on one stage, the warps rearrange the next one's
// tokens into a B operand, and read its weights into registers.
template <class T, class Weight, int Experts, int Tokens, int Warps>
class WgmmaLoop {
 public:
  static constexpr int kThreads = Warps * kLanes, kFragsM = 1, kFragsN = Tokens / kMmaN;
  static_assert(Experts == Warps * kMmaM);

  __device__ WgmmaLoop(const RouteProblem& problem, TilePlace place)
      : zero_(opaque_zero(problem)), pipeline_(problem, place) {}

  __device__ int expert() const { return threadIdx.x / 4 * 2; }
  __device__ int token() const { return threadIdx.x % 4 * 2; }
  __device__ char* end() const { return pipeline_.end() + 2 * kOperandBytes; }

  __device__ __forceinline__ void start() {
    pipeline_.start();
    pipeline_.advance();
    pipeline_.refill();
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) fetch(k_tile);
  }

  __device__ __forceinline__ void multiply(AccFragment (&acc)[1][kFragsN], int k_tile,
                                           bool in_chain) {
    if (k_tile == 0) pipeline_.advance(), filled_ ^= kOperandBytes;
    const uint32_t operand = ptx::wgmma_descriptor(pipeline_.end() + (filled_ ^ kOperandBytes));
    const auto at = [&](int i) -> float& { return acc[0][i / 4].values[i % 4]; };
    uint32_t a[kSteps][kTerms][4];
    split(a, k_tile);
#pragma unroll
    for (int i = 0; i < kSteps * kTerms; ++i) ptx::pin(a[i / kTerms][i % kTerms]);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps * kTerms; ++i) {
      const auto& fragment = a[i / kTerms][i % kTerms];
      const uint32_t b = operand + offset_of(k_tile, 2 * (i / kTerms), 0) / 16;
      if constexpr (kTf32) {
        ptx::wgmma_tf32<Tokens, kStride>(at, fragment, b, in_chain || i > 0);
      } else {
        constexpr auto kKind = kIsBfloat16<T> ? ptx::Operands::kBf16 : ptx::Operands::kF16;
        ptx::wgmma<Tokens, kKind, kStride>(at, fragment, b, in_chain || i > 0);
      }
    }
    ptx::wgmma_commit();
    if (k_tile == 0) pipeline_.refill();
    fetch(k_tile);
    ptx::wgmma_wait<0>();
#pragma unroll
    for (AccFragment& fragment : acc[0]) ptx::pin(fragment.values);
#pragma unroll
    for (int i = 0; i < kSteps * kTerms; ++i) ptx::pin(a[i / kTerms][i % kTerms]);
  }

 private:
  // As `twinmoe::multiply` has them: a k-tile's instructions, and the terms of a weight.
  static constexpr bool kTf32 = !std::is_same_v<Weight, T>;
  static constexpr int kSteps = kTf32 ? 4 : 2, kTerms = sizeof(Weight) / 2;
  static constexpr int kOperandBytes = Tokens * kStageInputs * (kTf32 ? 4 : 2);
  static constexpr int kStride = kMmaN * 128;

  using Weights = Operand<Weight, Experts, 2, kThreads>;
  using Inputs = Operand<T, Tokens, 0, kThreads>;

  // In the B operand, whose rows are 128 bytes under wgmma's swizzle.
  static __device__ __forceinline__ int offset_of(int k_tile, int chunk, int row) {
    if constexpr (kTf32) return k_tile * Tokens * 128 + Inputs::offset(row, chunk);
    return Inputs::offset(row, 4 * k_tile + chunk);
  }

  __device__ __forceinline__ void split(uint32_t (&a)[kSteps][kTerms][4], int k_tile) {
    Eight<Weight>(&rows)[2] = weights_[k_tile];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int step = i / 4, reg = i % 4;
      if constexpr (kTf32) {
        const float weight = widen_from<Weight>(rows[reg % 2].at, 2 * step + reg / 2);
        const uint32_t high = bit_cast<uint32_t>(weight) & (kTerms == 2 ? 0xffffe000u : ~0u);
        a[step][kTerms - 1][reg] = bit_cast<uint32_t>(weight - bit_cast<float>(high));
        a[step][0][reg] = high;
      } else {
        a[step][0][reg] = rows[reg % 2][2 * step + reg / 2] + zero_;
      }
    }
  }

  // An instruction takes the same pairs of each lane's 8 inputs, which ldmatrix brings together.
  __device__ __forceinline__ void fetch(int k_tile) {
    using Chunk = Vector<uint32_t, 4>;
    const int lane = threadIdx.x % kLanes, first = threadIdx.x / kLanes * kMmaN;
    // The two quads that store together must meet in no bank.
    const auto row_of = [&](int quad) { return first + (kTf32 ? quad : quad % 2 * 4 + quad / 2); };
    char* const operand = pipeline_.end() + filled_;
    Chunk pairs[Tokens / kMmaN / Warps];
#pragma unroll
    for (int i = 0; i < Tokens / kMmaN / Warps; ++i) {
      const int offset = Inputs::offset(row_of(lane % 8), 4 * k_tile + lane / 8);
      ptx::ldmatrix(pairs[i].at, pipeline_.inputs() + offset + i * Warps * kStride);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      weights_[k_tile][i] = Weights::read(pipeline_.weights(), expert(), i, k_tile);
#pragma unroll
    for (int i = 0; i < Tokens / kMmaN / Warps; ++i) {
#pragma unroll
      for (int half = 0; half < 1 + kTf32; ++half) {
        Chunk chunk = pairs[i];
#pragma unroll
        for (int j = 0; j < 4 && kTf32; ++j)
          chunk[j] = bit_cast<uint32_t>(widen_from<T>(pairs[i].at, 2 * j + half));
        const int offset = offset_of(k_tile, (lane % 4 << kTf32) + half, row_of(lane / 4));
        *reinterpret_cast<Chunk*>(operand + offset + i * Warps * kStride) = chunk;
      }
    }
    if (k_tile == kKTiles - 1) ptx::fence_proxy_async();
  }

  const uint32_t zero_;
  Pipeline<Weights, Inputs, StagedLogitsLaunch::stages({Experts, Tokens, Warps}, sizeof(Weight))>
      pipeline_;
  Eight<Weight> weights_[kKTiles][2];
  int filled_ = 0;  // the offset of the B operand that is being written
};

}  // namespace twinmoe::gpu::router
