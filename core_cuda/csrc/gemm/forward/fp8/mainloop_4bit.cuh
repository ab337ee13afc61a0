// The main loop for 4-bit weights on the FP8 tensor cores, with one scale for each token.
//
// Converting an A operand takes 35 instructions, which only a long wgmma hides. So a warp has a
// single m16 fragment and up to 352 tokens, and the accumulators are left alone.
#pragma once

#include "gemm/forward/fp8/fold_scales.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx>
class Fp8From4Bits {
 public:
  __device__ Fp8From4Bits(const Ctx& context, StageCursor& cursor, typename Ctx::Acc& acc)
      : context_(context),
        cursor_(cursor),
        acc_(acc),
        folder_(context),
        own_codes_(ptx::fresh(context.codes() + context.panel_in_tile() * Ctx::kCodeBytes +
                              context.first_vec() * sizeof(Vec))),
        left_(context.arguments.k_tiles) {}

  __device__ __forceinline__ typename Ctx::AccScales run(int count) {
    context_.await(cursor_);
    folder_.read(context_, cursor_);
    folder_.move_windows();
#pragma unroll 1
    for (;;) {
      folder_.read(context_, cursor_);
      convert(load_codes(cursor_), 0);
      run_narrowest<Ctx::kTokens>(count);
      if (left_ == 0) return folder_.acc_scales();
      const OutputScales ratios = folder_.move_windows();
#pragma unroll
      for (auto& frag_n : acc_) scale(frag_n[0], ratios);
    }
  }

 private:
  using Vec = typename Ctx::Vec;

  // A wgmma's N is part of the instruction, so each width has a loop. Blocks are rarely narrow.
  template <int Tokens>
  __device__ __forceinline__ void run_narrowest(int count) {
    constexpr int kNext = Tokens - (Tokens > 96 ? kWidthStep : 3 * kWidthStep);
    if constexpr (kNext > 0) {
      if (count <= kNext) return run_narrowest<kNext>(count);
    }
    run_while_gains_suit<Tokens>();
  }

  // The first atom has been converted. ptxas serializes the wgmmas if one runs on past the loop's
  // end, so the other warpgroup has to fill the gap there.
  template <int Tokens>
  __device__ __forceinline__ void run_while_gains_suit() {
    bool suit;
#pragma unroll 1
    do {
      const StageCursor present = cursor_;
      context_.advance(cursor_);
      // The last k-tile reads its own weights again, which costs less than a branch.
      const StageCursor next = --left_ > 0 ? cursor_ : present;
      issue<Tokens>(present, 0);
      convert(second_codes_, 1);
      issue<Tokens>(present, 1);
      context_.await(next);
      const Vec codes = load_codes(next);
      suit = folder_.read(context_, next);
      ptx::wgmma_wait<1>();
      convert(codes, 0);
      ptx::wgmma_wait<0>();
      context_.release(present);
    } while (suit && left_ > 0);
#pragma unroll
    for (int frag_n = 0; frag_n < Tokens / kMmaN; ++frag_n) ptx::pin(acc_[frag_n][0].values);
  }

  // Returns the first atom's, and keeps the second's.
  __device__ __forceinline__ Vec load_codes(StageCursor stage) {
    const Vec* const codes = reinterpret_cast<const Vec*>(context_.at(stage, own_codes_));
    second_codes_ = codes[sizeof(typename Ctx::AtomCodes) / sizeof(Vec)];
    return *codes;
  }

  __device__ __forceinline__ void convert(const Vec codes, int atom) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      folder_.convert(operands_[atom][i], 2 * atom + i, &codes[2 * i]);
      ptx::pin(operands_[atom][i]);
    }
  }

  template <int Tokens>
  __device__ __forceinline__ void issue(StageCursor stage, int atom) {
    constexpr int kFirst = std::min(Tokens, Ctx::kTokens / 2);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t tokens = context_.descriptor(stage) + 2 * (2 * atom + i);
      multiply<0, kFirst>(operands_[atom][i], tokens);
      if constexpr (kFirst < Tokens) multiply<kFirst, Tokens>(operands_[atom][i], tokens);
    }
    ptx::wgmma_commit();
  }

  template <int Begin, int End>
  __device__ __forceinline__ void multiply(const uint32_t (&operand)[4], uint32_t tokens) {
    const auto sum = [&](int i) -> float& { return acc_[Begin / kMmaN + i / 4][0].values[i % 4]; };
    ptx::wgmma<End - Begin, ptx::Operands::kE4M3, Ctx::kFragNBytes>(
        sum, operand, tokens + Begin / kMmaN * Ctx::kFragNBytes / 16, true);
  }

  const Ctx& context_;
  StageCursor& cursor_;
  typename Ctx::Acc& acc_;
  Fp8Folder<Ctx> folder_;
  const unsigned own_codes_;  // in a stage
  int left_;                  // k-tiles
  Vec second_codes_;
  uint32_t operands_[2][2][4];  // by atom and 32 inputs
};

}  // namespace twinmoe::gemm::forward
