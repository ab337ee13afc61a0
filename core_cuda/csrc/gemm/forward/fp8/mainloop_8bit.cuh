// The main loops for FP8 weights on the FP8 tensor cores.
//
// These weights need no decoding, so here the roles are swapped: tokens are the A operand and
// weights the B operand, and wgmma reads both from the stage. A warpgroup has 64 tokens by all 256
// outputs, and a lane two tokens. Scales for each token and 128 inputs, and for blocks of weights,
// then make only four products for a lane, and promoting takes one instruction a value.
#pragma once

#include "gemm/forward/fp8/context.cuh"

namespace twinmoe::gemm::forward {

// A lane's accumulators. It has four consecutive outputs of each 16, here called a quad, in an
// order that follows from the packed layout.
template <class Ctx>
struct TokenAccumulators {
  static constexpr int kQuads = Ctx::kOutputs / 16;
  static constexpr int kHalfOutputs = 128, kHalfValues = 64;  // of one wgmma

  typename Ctx::Acc& acc;

  static __device__ int token(const Ctx& context, int which) {
    return context.warp * kMmaM + unsigned(context.lane) / 4 + 8 * which;
  }

  static __device__ int first_output(const Ctx& context, int quad) {
    return quad * 16 + unsigned(context.lane) % 4 * 4;
  }

  // Among the values of the quad's half.
  static constexpr int index(int which_token, int quad, int output) {
    return (quad % 8 * 2 + output % 2) * 4 + which_token * 2 + (output / 2 ^ quad % 2);
  }

  __device__ float& at(int half, int index) const { return acc[index / 4][half].values[index % 4]; }
};

template <class Ctx>
class Fp8From8Bits {
  using Accumulators = TokenAccumulators<Ctx>;
  static constexpr int kHalfOutputs = Accumulators::kHalfOutputs,
                       kHalfValues = Accumulators::kHalfValues;
  static constexpr int kWarpgroupTokens = 4 * kMmaM;

 public:
  __device__ Fp8From8Bits(const Ctx& context, StageCursor& cursor, typename Ctx::Acc& acc)
      : context_(context), cursor_(cursor), acc_{acc} {}

  // Returns the scales that the lane's two tokens still lack.
  __device__ __forceinline__ Vector<float, 2> run(RowBlock block) {
    context_.await(cursor_);
    const Vector<float, 2> first = token_scales();
    if (warpgroup() * kWarpgroupTokens >= block.count) {
      for_each_stage([] {});
    } else if (context_.projection.span_scales || context_.matrix().groups > 1) {
      run_promoting();
      return {1, 1};
    } else {
      run_plain();
    }
    return first;
  }

 private:
  __device__ int warpgroup() const { return unsigned(context_.warp) / 4; }

  __device__ const StageScales* stage_scales() const {
    return reinterpret_cast<const StageScales*>(context_.at(cursor_, context_.scales()));
  }

  __device__ Vector<float, 2> token_scales() const {
    return stage_scales()[warpgroup()]
        .by_token[unsigned(context_.warp) % 4 * 8 + unsigned(context_.lane) / 4];
  }

  template <class Body>
  __device__ __forceinline__ void for_each_stage(Body body) {
    int left = context_.arguments.k_tiles;
#pragma unroll 1
    do {
      context_.await(cursor_);
      body();
      context_.release(cursor_);
      context_.advance(cursor_);
    } while (--left > 0);
  }

  __device__ __forceinline__ void run_plain() {
    for_each_stage([&]() TWINMOE_INLINED {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        issue(half, [&](int i) -> float& { return acc_.at(half, i); }, true);
      ptx::wgmma_wait<0>();
    });
#pragma unroll
    for (int i = 0; i < 2 * kHalfValues / 4; ++i) ptx::pin(acc_.acc[i / 2][i % 2].values);
  }

  // The tensor cores keep only about 14 bits, so each k-tile is summed from zero, and then scaled
  // and added in float32. The other warpgroup's wgmmas run meanwhile.
  __device__ __forceinline__ void run_promoting() {
    // If ptxas knew that a wgmma overwrites its accumulators, it would give each fresh registers.
    const bool opaque_false = uniform(context_.arguments.k_tiles) == 0;
    AccFragment sums[kHalfValues / 4] = {};
    const auto sum = [&](int i) -> float& { return sums[i / 4].values[i % 4]; };
    int left = context_.arguments.k_tiles;
#pragma unroll 1
    do {
      const Vector<float, 2> by_token = token_scales();
      StageCursor after = cursor_;
      context_.advance(after), --left;
      const StageScales* const weights = stage_scales();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const StageScales::Shared shared = weights[half].shared;
        issue(half, sum, opaque_false);
        AccFragment factors;  // by token and parity
#pragma unroll
        for (int i = 0; i < 4; ++i) factors.values[i] = by_token[i / 2] * shared.by_parity[i % 2];
        ptx::pin(factors.values);
        if (half == 1 && left > 0) context_.await(after);
        ptx::wgmma_wait<0>();
#pragma unroll
        for (AccFragment& fragment : sums) ptx::pin(fragment.values);
        if (shared.vary) [[unlikely]]
          scale_outputs(weights[half], sum);
        if (half == 1) context_.release(cursor_);
#pragma unroll
        for (int i = 0; i < kHalfValues; ++i)
          acc_.at(half, i) = fmaf(sum(i), factors.at(i / 2 % 2, i / 4 % 2), acc_.at(half, i));
#pragma unroll
        for (int i = 0; i < kHalfValues / 4; ++i) ptx::pin(acc_.acc[i][half].values);
      }
      cursor_ = after;
    } while (left > 0);
  }

  template <class Sum>
  __device__ __forceinline__ void issue(int half, Sum sum, bool keep) const {
    using Layout = typename Ctx::Layout;
    constexpr int kAtomBytes = sizeof(typename Ctx::AtomCodes);
    constexpr int kAlongK = 4 * Layout::place({0, 16}).word,
                  kAlongN = 4 * Layout::place({1, 0}).word;
    const uint32_t stage = context_.descriptor(cursor_),
                   tokens = stage + warpgroup() * (kWarpgroupTokens * kLongGroup / 16);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kLongGroup / 32; ++step) {
      const int codes = context_.codes() + (step / 2 * Ctx::kPanels + 2 * half) * kAtomBytes +
                        step % 2 * 2 * kAlongK;
      ptx::wgmma_from_shared<kAlongN, kAlongK>(sum, tokens + 2 * step, stage + codes / 16,
                                               keep || step > 0);
    }
    ptx::wgmma_commit();
  }

  template <class Sum>
  __device__ __forceinline__ void scale_outputs(const StageScales& weights, Sum sum) const {
#pragma unroll
    for (int quad = 0; quad < kHalfOutputs / 16; ++quad) {
      const Vector<float, 4> scales =
          weights.by_output[Accumulators::first_output(context_, quad) / 4];
#pragma unroll
      for (int i = 0; i < 8; ++i) sum(Accumulators::index(i / 4, quad, i % 4)) *= scales[i % 4];
    }
  }

  const Ctx& context_;
  StageCursor& cursor_;
  const Accumulators acc_;
};

}  // namespace twinmoe::gemm::forward
