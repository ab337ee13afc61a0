// A lane's share of a k-tile's weights, read from shared memory.
#pragma once

#include "gemm/sm80/context.cuh"

namespace twinmoe::gemm::sm80 {

// Holds `Halves` halves of the k-tile, of 32 inputs each, from `first_half` on.
//
// The tensor cores sum exact codes, and a group's scale multiplies that sum in float32. So weights
// are never rounded, and any scale type goes with either activation type.
template <class Ctx, int Halves>
class StageWeights {
  using Codec = typename Ctx::Codec;
  static constexpr int kFragments = 2 * Halves, kFragmentWords = Ctx::Layout::kFragmentWords;

 public:
  using Fragment = FragmentOf<typename Ctx::T, Codec>;

  __device__ __forceinline__ StageWeights(const Ctx& context, int stage, int first_half) {
    const typename Ctx::PanelStage& weights = context.weights(stage, context.panel_in_tile());
    const auto line = [&](int half) {
      const int group = (first_half + half) * (context.arguments.groups_per_atom - 1);
      return group * kAtom + context.output_in_panel();
    };
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (Codec::kZeroPoints) bytes_[i] = read_bytes(weights.zeros, line(i / 2));
      if constexpr (Codec::kScales == Scales::kE8M0)
        bytes_[i] = read_bytes(weights.scales, line(i / 2));
      if constexpr (Codec::kScales == Scales::kE4M3) {
        bytes_[i] =
            read_bytes(weights.scales, (2 * first_half + i) * kAtom + context.output_in_panel());
      }
    }

    const auto* vecs =
        reinterpret_cast<const typename Ctx::Vec*>(weights.codes) + context.first_vec();
    constexpr int kWords = kFragments * kFragmentWords, kAtOnce = kWords < 4 ? kWords : 4;
#pragma unroll
    for (int i = 0; i < Ctx::kFragsM * kWords; i += kAtOnce) {
      const unsigned word = first_half * 2 * kFragmentWords + i % kWords;
      Vector<uint32_t, kAtOnce> words;
      if constexpr (Codec::kBits == 8) {
        words = context.load_8bit_codes(weights.codes, i / kWords, word / 4);
      } else {
        const auto& vec = vecs[(i / kWords * Ctx::kVecs + word / 4) * kLanes];
        words = *reinterpret_cast<const Vector<uint32_t, kAtOnce>*>(&vec[word % 4]);
      }
      memcpy(&codes_[i / kWords][i % kWords], &words, sizeof words);
    }

    // Last, so that its branch does not hold back the other loads.
    const auto read_scales = [&]<class Scale>(Scale) {
#pragma unroll
      for (int half = 0; half < Halves; ++half) {
        load_widened(scales_[half], reinterpret_cast<const Scale*>(weights.scales) + line(half));
      }
    };
    if constexpr (Codec::kScales == Scales::kFloat) {
      const Dtype dtype = context.matrix().scales.dtype;
      if (dtype == Dtype::kBfloat16) {
        read_scales(Bfloat16{});
      } else if (dtype == Dtype::kFloat16) {
        read_scales(Float16{});
      } else {
        read_scales(float{});
      }
    }
  }

  __device__ __forceinline__ Fragment fragment(int frag_m, int index) const {
    const RowBytes bytes{bytes_[index][frag_m / 2], frag_m % 2 * 2};
    return dequantize<typename Ctx::T>(Codec{}, &codes_[frag_m][index * kFragmentWords],
                                       prepare_rows<typename Ctx::T>(Codec{}, bytes));
  }

  __device__ __forceinline__ void add_scaled(AccFragment& total, const AccFragment& unscaled,
                                             int frag_m, int half) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      total.values[i] = fmaf(unscaled.values[i], scale(half, 2 * frag_m + i / 2), total.values[i]);
    }
  }

 private:
  using Bytes = Vector<uint32_t, ceil_div(Ctx::kLaneOutputs, 4)>;

  static __device__ Bytes read_bytes(const void* lines, int offset) {
    static_assert(Ctx::kLaneOutputs % 4 == 0);
    return *reinterpret_cast<const Bytes*>(static_cast<const char*>(lines) + offset);
  }

  __device__ __forceinline__ float scale(int half, int row) const {
    if constexpr (Codec::kScales == Scales::kFloat) return scales_[half][row];
    return decode_e8m0(read_field<8>(bytes_[2 * half][row / 4], row % 4));
  }

  uint32_t codes_[Ctx::kFragsM][kFragments * kFragmentWords];
  Bytes bytes_[kFragments] = {};  // zero points, or scales of one byte
  float scales_[Halves][Ctx::kLaneOutputs];
};

}  // namespace twinmoe::gemm::sm80
