// The prefill main loop. A warp dequantizes its weights into registers, which wgmma takes as its A
// operand. The tokens are the B operand, which it reads straight from the stage.
//
// A k-block's A fragments go in batches, with two sets of registers. One batch is dequantized while
// the tensor cores work on the one before:
//
//   this warp      dequantize 0 | dequantize 1 | wait 0, dequantize 2 | wait 1, dequantize 3 | wait
//   tensor cores                | wgmma 0      | wgmma 1              | wgmma 2      | wgmma 3
//
// The gaps at the ends are filled by the other warpgroups.
#pragma once

#include "gemm/forward/fold_close_scales.cuh"
#include "gemm/forward/rescale.cuh"
#include "gemm/forward/stage_weights.cuh"

namespace twinmoe::gemm::forward {

// `CloseScaleFolder` has a branch in each batch, which pays only with registers for long batches.
template <class Ctx>
constexpr bool takes_close_scales(int tokens) {
  return Ctx::kFolded && !Ctx::kTwoWarpgroups && (Ctx::kKBlocks > 1 || tokens <= 64);
}

// For a tile's first `FragsN` n8 fragments of tokens.
template <class Ctx, int FragsN, Scaling How, class ScaleType>
class WgmmaMainloop {
  using Weights = StageWeights<Ctx>;
  using T = typename Ctx::Operand;

  static constexpr auto kOperands = kIsBfloat16<T> ? ptx::Operands::kBf16 : ptx::Operands::kF16;
  static constexpr int kFragsK = Weights::kFragsK, kFragsPerVec = Weights::kFragsPerVec;
  // A k-block's A fragments are numbered along K, and then along M.
  static constexpr int kFragments = Ctx::kFragsM * kFragsK;
  static constexpr bool kPromotes = How == Scaling::kShortPromote;
  // Batches then alternate between a warp's two m16 fragments, so that the accumulators of one are
  // rescaled while the other's wgmma runs.
  static constexpr bool kAlternates = How == Scaling::kShortRescale;
  static constexpr bool kCloseScales = takes_close_scales<Ctx>(FragsN * kMmaN);

  // A wgmma of few tokens is short, so it takes longer batches to hide a wait's latency, and it
  // leaves the registers for them. The limits here come from the register budget: the full 256x112
  // tile has too few even for two fragments with FP4, or with folded scales in the fused kernel.
  static constexpr bool kSpareRegisters =
      Ctx::kKBlocks > 1
          ? FragsN <= 10
          : kCloseScales || Ctx::kOutputs == 128 || (FragsN * kMmaN <= Ctx::kTokens * 2 / 5);
  static constexpr bool kShortOfRegisters =
      (Ctx::Codec::kScales >= Scales::kE4M3 || (Ctx::kFolded && Ctx::kScatters)) &&
      !Ctx::kTwoWarpgroups && FragsN == Ctx::kFragsN;
  static constexpr int kLongestBatch = kSpareRegisters ? 4 : kShortOfRegisters ? 1 : 2;
  static constexpr int kBatch =
      kPromotes || kAlternates ? frags_per_scale(How) : std::min(kFragments / 2, kLongestBatch);
  static constexpr int kBatches = kFragments / kBatch;
  // Of unscaled accumulators. With two, a group is promoted while the next one's wgmma runs.
  static constexpr int kSets = kPromotes && Ctx::kKBlocks > 1 && FragsN <= 6 ? 2 : 1;

 public:
  __device__ WgmmaMainloop(const Ctx& context, typename Ctx::Acc& acc)
      : context_(context), acc_(acc) {}

  __device__ __forceinline__ typename Ctx::AccScales run(PipelineState& state, int k_blocks) {
#pragma unroll 1
    do {
      ptx::wait(context_.full(state.stage), state.phase);
      // cp.async wrote the inputs, and wgmma reads them as the async proxy.
      ptx::fence_proxy_async();
      Weights weights(context_, state.stage);
      if constexpr (Ctx::kFolded) fold_scales(weights, k_blocks);
      if constexpr (Ctx::kTakesGroupSums) add_offsets(weights, state.stage);
      run_k_block(weights, state.stage, 0);
      if (Ctx::kKBlocks > 1 && k_blocks > 1) {
        weights.next_k_block();
        run_k_block(weights, state.stage, 1);
      } else if (Ctx::kFolded) {
        ptx::wgmma_wait<0>();  // placed after the branch, this makes ptxas serialize every wgmma
      }
      context_.release_stage(state.stage);
      state.advance(context_.layout().stages);
    } while ((k_blocks -= Ctx::kKBlocks) > 0);
#pragma unroll
    for (int i = 0; i < FragsN * Ctx::kFragsM; ++i)
      ptx::pin(acc_[i / Ctx::kFragsM][i % Ctx::kFragsM].values);
    if constexpr (Ctx::kFolded) return folder_.acc_scales();
    if constexpr (How == Scaling::kLongRescale || kAlternates) return rescaler_.acc_scales();
    return Ctx::ones();
  }

 private:
  __device__ __forceinline__ void fold_scales(Weights& weights, int k_blocks) {
    const auto on_lower_gain = [&](int frag_m, OutputScales by)
                                   TWINMOE_INLINED { scale_acc(frag_m, by); };
    weights.fold_scales(k_blocks, [&](auto& scales) TWINMOE_INLINED {
      if constexpr (kCloseScales) {
        folder_.convert(scales, on_lower_gain);
      } else {
        scales[0] = folder_.convert(scales[0], on_lower_gain);
      }
    });
  }

  // See zero_points.cuh. The tensor cores do this while the first batch is dequantized.
  __device__ __forceinline__ void add_offsets(const Weights& weights, int stage) {
    constexpr int kStride = Ctx::kKBlocks * kCoreMatrixBytes;
    WeightFragment<T> offsets[Ctx::kFragsM];
#pragma unroll
    for (int frag_m = 0; frag_m < Ctx::kFragsM; ++frag_m) {
      offsets[frag_m] = weights.offsets(frag_m, folder_.units());
      ptx::pin(offsets[frag_m].words);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int frag_m = 0; frag_m < Ctx::kFragsM; ++frag_m) {
      ptx::wgmma<FragsN * kMmaN, kOperands, kStride, kStride - kCoreMatrixBytes>(
          [&](int i) -> float& { return acc_[i / 4][frag_m].values[i % 4]; }, offsets[frag_m].words,
          ptx::wgmma_descriptor(staged_sums(context_, stage)), true);
    }
    ptx::wgmma_commit();
  }

  // Ends with no wgmma running, since the next k-block may scale the accumulators. Folded scales do
  // that only between k-tiles, so their first k-block runs on into the second.
  __device__ __forceinline__ void run_k_block(Weights& weights, int stage, int k_block) {
    if constexpr (How == Scaling::kLongRescale) {
      advance_rescaler(weights, 0);
#pragma unroll
      for (int frag_m = 0; frag_m < Ctx::kFragsM; ++frag_m)
        scale_acc(frag_m, rescaler_.ratios(frag_m));
    }
    const uint32_t inputs = ptx::wgmma_descriptor(context_.inputs(stage)) +
                            k_block * Ctx::kKBlockAtoms * Ctx::kSwizzleAtomBytes / 16;
    typename Ctx::Vec codes[kFragments / kFragsPerVec];
    uint32_t row_params[kFragments];
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int first = kAlternates ? batch % 2 * kFragsK + batch / 2 * kBatch : batch * kBatch;
      const int frag_m = first / kFragsK;
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        if (i % kFragsPerVec == 0)
          codes[i / kFragsPerVec] = weights.codes(frag_m, i % kFragsK / kFragsPerVec);
        row_params[i] = weights.template row_params<frags_per_scale(How)>(frag_m, i % kFragsK);
      }

      // The batch before the last must be done with this set of registers. `promote` waits too.
      // `add_offsets` counts as a batch before the first.
      if constexpr (kAlternates) {
        rescale_short_group(weights, frag_m, first % kFragsK);
      } else if ((batch + Ctx::kTakesGroupSums > 1 || (Ctx::kFolded && k_block > 0)) &&
                 !kPromotes) {
        ptx::wgmma_wait<1>();
      }
      auto& fragments = fragments_[batch % 2];
      with_dequantizer([&](auto dequantize_one) TWINMOE_INLINED {
#pragma unroll
        for (int i = first; i < first + kBatch; ++i) {
          fragments[i - first] = dequantize_one(
              &codes[i / kFragsPerVec][i % kFragsPerVec * Ctx::kVecs], row_params[i]);
          ptx::pin(fragments[i - first].words);
        }
      });
      if (kPromotes && kSets == 1 && batch > 0) promote(weights, batch - 1);

      ptx::wgmma_fence();
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) issue(i, fragments[i - first], inputs);
      ptx::wgmma_commit();
      if (kSets == 2 && batch > 0) promote(weights, batch - 1);
    }
    if (Ctx::kFolded && k_block == 0) return;
    kPromotes ? promote(weights, kBatches - 1) : ptx::wgmma_wait<0>();
  }

  template <class Body>
  __device__ __forceinline__ void with_dequantizer(Body body) const {
    if constexpr (kCloseScales) {
      if (folder_.close()) [[likely]]
        return body(CloseScaleFolder::dequantize_close);
    }
    body([](const uint32_t* words, uint32_t row_params) {
      return dequantize<T>(typename Ctx::Codec{}, words, row_params);
    });
  }

  __device__ __forceinline__ void issue(int index, const WeightFragment<T>& fragment,
                                        uint32_t inputs) {
    // If ptxas knew that a group's first wgmma overwrites its accumulators, it would give each
    // group fresh registers, and spill.
    const bool opaque_false = context_.arguments.k_tiles == 0;
    const auto accumulator = [&](int i) -> float& {
      return (kPromotes ? unscaled_[index / kBatch % kSets][i / 4] : acc_[i / 4][index / kFragsK])
          .values[i % 4];
    };
    const int offset = index % kFragsK / 4 * Ctx::kSwizzleAtomBytes + index % 4 * kMmaK * 2;
    ptx::wgmma<FragsN * kMmaN, kOperands, Ctx::kFragNBytes>(
        accumulator, fragment.words, inputs + offset / 16,
        !kPromotes || index % kBatch || opaque_false);
  }

  __device__ __forceinline__ void advance_rescaler(const Weights& weights, int frag_k) {
    rescaler_.advance(weights.scale(rescaler_.own_output(context_), frag_k));
  }

  // Readies one m16 fragment's accumulators for the 32 inputs from `frag_k` on.
  __device__ __forceinline__ void rescale_short_group(const Weights& weights, int frag_m,
                                                      int frag_k) {
    static_assert(Ctx::kFragsM == 2);
    if (frag_m == 0) advance_rescaler(weights, frag_k);
    const OutputScales ratios = rescaler_.ratios(frag_m);
    // The second batch has nothing to wait for, but without a wait ptxas lets the first one finish.
    if (frag_m > 0 || frag_k > 0) ptx::wgmma_wait<1>();
    const bool starts_group = frag_k % 4 == 0 || context_.matrix().group_shift == 5;
    if (starts_group) scale_acc(frag_m, ratios);
  }

  __device__ __forceinline__ void scale_acc(int frag_m, OutputScales by) {
#pragma unroll
    for (int frag_n = 0; frag_n < FragsN; ++frag_n) {
      AccFragment& fragment = acc_[frag_n][frag_m % Ctx::kFragsM];
      ptx::pin(fragment.values);
      scale(fragment, by);
      ptx::pin(fragment.values);
    }
  }

  // Waits for a batch, which is one group, and adds its products times their scales to `acc_`.
  __device__ __forceinline__ void promote(const Weights& weights, int batch) {
    const OutputScales scales =
        weights.template scales<ScaleType>(batch * kBatch / kFragsK, batch * kBatch % kFragsK);
    batch + 1 < kBatches ? ptx::wgmma_wait<kSets - 1>() : ptx::wgmma_wait<0>();
#pragma unroll
    for (int frag_n = 0; frag_n < FragsN; ++frag_n) {
      AccFragment& total = acc_[frag_n][batch * kBatch / kFragsK];
      AccFragment& group = unscaled_[batch % kSets][frag_n];
      ptx::pin(group.values);
      add_scaled(total, group, scales);
      ptx::pin(total.values);
    }
  }

  const Ctx& context_;
  typename Ctx::Acc& acc_;
  WeightFragment<T> fragments_[2][kBatch];
  AccFragment unscaled_[kSets][FragsN] = {};
  Rescaler<Ctx> rescaler_;
  std::conditional_t<kCloseScales, CloseScaleFolder, ScaleFolder<Ctx::kFragsM>> folder_;
};

}  // namespace twinmoe::gemm::forward
