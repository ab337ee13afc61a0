// The prefill main loop for GPUs without wgmma, and for weights that it cannot take. A warp holds
// the dequantized weights of 32 inputs, and streams the block's tokens past them in steps.
//
// One loop serves all of a tile's widths, by a branch after each step. Those also keep ptxas from
// loading so far ahead that it spills.
#pragma once

#include "gemm/forward/rescale.cuh"
#include "gemm/forward/stage_weights.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx, Scaling How>
class MmaMainloop {
  using Weights = StageWeights<Ctx>;
  static constexpr int kFragsM = Ctx::kFragsM;
  static constexpr int kStepFrags = kWidthStep / kMmaN, kSteps = Ctx::kFragsN / kStepFrags;

 public:
  __device__ MmaMainloop(const Ctx& context, typename Ctx::Acc& acc, int count)
      : context_(context), acc_(acc), count_(count) {}

  __device__ __forceinline__ typename Ctx::AccScales run(PipelineState& state, int k_tiles) {
#pragma unroll 1
    do {
      ptx::wait(context_.full(state.stage), state.phase);
      Weights weights(context_, state.stage);
#pragma unroll
      for (int frag_k = 0; frag_k < Weights::kFragsK; frag_k += 2)
        multiply_32_inputs(weights, context_.inputs(state.stage), frag_k);
      context_.release_stage(state.stage);
      state.advance(context_.layout().stages);
    } while (--k_tiles > 0);
    return How == Scaling::kLongRescale ? rescaler_.acc_scales() : Ctx::ones();
  }

 private:
  // A k-tile has 64 inputs, so at most every other starts a group.
  __device__ __forceinline__ void rescale(const Weights& weights) {
    const float own = weights.scale(rescaler_.own_output(context_), 0);
    if (!__ballot_sync(kWholeWarp, own != last_scale_)) return;
    rescaler_.advance(last_scale_ = own);
#pragma unroll
    for (int frag_m = 0; frag_m < kFragsM; ++frag_m) {
      const OutputScales ratios = rescaler_.ratios(frag_m);
#pragma unroll
      for (auto& frag_n : acc_) scale(frag_n[frag_m], ratios);
    }
  }

  __device__ __forceinline__ void multiply_32_inputs(Weights& weights, const char* inputs,
                                                     int frag_k) {
    constexpr bool kPromotes = How == Scaling::kShortPromote;
    // Read anew, as there is no register to keep the address in.
    const unsigned lane = ptx::read_lane(), token = lane % 8, vec = 2 * frag_k + lane / 8;
    const char* const row = inputs + token * 2 * kAtom + (vec ^ token) * 16;
    uint32_t tokens[Ctx::kFragsN][4];
    const auto load_step = [&](int step) {
#pragma unroll
      for (int frag_n = step * kStepFrags; frag_n < (step + 1) * kStepFrags; ++frag_n)
        ptx::ldmatrix(tokens[frag_n], row + frag_n * Ctx::kFragNBytes);
    };
    FragmentOf<typename Ctx::T, typename Ctx::Codec> fragments[kFragsM][2];
    OutputScales scales[kFragsM];
#pragma unroll
    for (int frag_m = 0; frag_m < kFragsM; ++frag_m) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        fragments[frag_m][i] = weights.template fragment<frags_per_scale(How)>(frag_m, frag_k + i);
      if constexpr (kPromotes) scales[frag_m] = weights.scales(frag_m, frag_k);
    }
    if (How == Scaling::kLongRescale && frag_k == 0) rescale(weights);
    load_step(0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step > 0 && step * kWidthStep >= count_) break;
      // Past the stage's tokens this reads its weights, to no effect.
      if (step + 1 < kSteps) load_step(step + 1);
#pragma unroll
      for (int i = 0; i < kStepFrags * kFragsM; ++i) {
        const int frag_n = step * kStepFrags + i / kFragsM, frag_m = i % kFragsM;
        AccFragment unscaled{};
        AccFragment& sums = kPromotes ? unscaled : acc_[frag_n][frag_m];
        multiply<typename Ctx::T>(sums, fragments[frag_m][0], tokens[frag_n]);
        multiply<typename Ctx::T>(sums, fragments[frag_m][1], tokens[frag_n] + 2);
        if constexpr (kPromotes) add_scaled(acc_[frag_n][frag_m], unscaled, scales[frag_m]);
      }
    }
  }

  const Ctx& context_;
  typename Ctx::Acc& acc_;
  const int count_;
  Rescaler<Ctx> rescaler_;
  float last_scale_ = NAN;
};

}  // namespace twinmoe::gemm::forward
