// Reads a lane's codes, scales and zero points from a stage.
#pragma once

#include "gemm/forward/zero_points.cuh"

namespace twinmoe::gemm::forward {

__device__ __forceinline__ OutputScales widen_e8m0(uint32_t bytes) {
  return {decode_e8m0(read_field<8>(bytes, 0)), decode_e8m0(read_field<8>(bytes, 1))};
}

__device__ __forceinline__ void scale(AccFragment& fragment, OutputScales by) {
#pragma unroll
  for (int i = 0; i < 4; ++i) fragment.values[i] *= by[i / 2];
}

__device__ __forceinline__ void add_scaled(AccFragment& total, const AccFragment& unscaled,
                                           OutputScales scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    total.values[i] = fmaf(unscaled.values[i], scales[i / 2], total.values[i]);
}

// `frag_m` numbers the warp's m16 fragments, and `frag_k` the k16 fragments of the present k-block.
//
// The four lanes of a quad hold the same rows. So where scales need converting, each lane converts
// those of other inputs, and the quad shares them by shuffles.
template <class Ctx>
class StageWeights {
  using Codec = typename Ctx::Codec;
  using Pairs = Vector<uint32_t, Ctx::kFragsM>;  // a 16-bit value for each of the lane's rows

 public:
  static constexpr int kFragsK = Ctx::kKBlockAtoms * kAtom / kMmaK;  // in a k-block
  static constexpr int kFragsPerVec = ceil_div(4, Ctx::kVecs);

  __device__ StageWeights(const Ctx& context, int stage)
      : context_(context), panel_(context.weights(stage, context.panel_in_tile())) {}

  __device__ void next_k_block() { frags_before_ += kFragsK; }

  // The lane's vector number `index` of the k-block.
  __device__ __forceinline__ typename Ctx::Vec codes(int frag_m, int index) const {
    const int atom = (frags_before_ / kFragsPerVec + index) / Ctx::kVecs;
    if constexpr (Codec::kBits == 8) {
      return context_.load_8bit_codes(panel_ + atom * sizeof(typename Ctx::AtomCodes), frag_m,
                                      index % 2);
    } else {
      const int vecs = (atom * kPanelFragsM + frag_m) * Ctx::kVecs + index % Ctx::kVecs;
      return reinterpret_cast<const typename Ctx::Vec*>(
          panel_)[vecs * kLanes + context_.first_vec()];
    }
  }

  // With folded scales this comes first in a k-tile. It reads the lane's share of the scales, one
  // 32 inputs of each k-block, and has `convert` turn them into float16 in place.
  template <class Convert>
  __device__ __forceinline__ void fold_scales(int k_blocks_left, Convert convert) {
#pragma unroll
    for (int k_block = 0; k_block < Ctx::kKBlocks; ++k_block) {
      // A k-block of padding repeats the first one's scales, as its zeros would not count as close.
      const unsigned first = k_block > 0 && k_block < k_blocks_left ? k_block * kFragsK : 0;
      const unsigned line =
          k32(first + unsigned(context_.lane) % 4 * 2) * 32 >> context_.matrix().group_shift;
      folded_[k_block] = *reinterpret_cast<const Pairs*>(
          panel_ + Ctx::kCodeBytes + (line * kAtom + context_.output_in_panel()) * 2);
    }
    convert(folded_);
  }

  // After `fold_scales`: the A operand that zero_points.cuh draws.
  __device__ __forceinline__ WeightFragment<Float16> offsets(int frag_m, uint32_t units) const {
    WeightFragment<Float16> fragment{};
#pragma unroll
    for (int k_block = 0; k_block < Ctx::kKBlocks; ++k_block) {
      const unsigned line =
          (k_block * 4 + unsigned(context_.lane) % 4) * 32 >> context_.matrix().group_shift;
      const RowBytes zeros{bytes(frag_m, context_.arguments.zero_lines[0] + line * kAtom), 0};
      const uint32_t pair = find_offsets(zeros.spread(), folded_[k_block][frag_m], units);
      fragment.words[2 * k_block] = ptx::repeat_half(pair, 0);
      fragment.words[2 * k_block + 1] = ptx::repeat_half(pair, 1);
    }
    return fragment;
  }

  // What `dequantize` needs of a fragment's rows. Call it for every `frag_k`, in order.
  template <int FragsPerScale>
  __device__ __forceinline__ uint32_t row_params(int frag_m, int frag_k) {
    uint32_t& params = row_params_[frag_m];
    const auto read = [&](int offset) {
      params = prepare_rows<typename Ctx::T>(Codec{}, {bytes(frag_m, offset), 0});
    };
    if constexpr (Codec::kScales == Scales::kE4M3) {
      if (frag_k % 4 == 0)
        read(Ctx::kCodeBytes + (frags_before_ + frag_k + unsigned(context_.lane) % 4) * kAtom);
      return __shfl_sync(kWholeWarp, params, frag_k % 4, 4);
    } else if constexpr (Ctx::kFolded) {
      if (frag_k % 2 == 0)
        params = __shfl_sync(kWholeWarp, folded_[frags_before_ / kFragsK][frag_m], frag_k / 2, 4);
    } else if constexpr (Codec::kZeroPoints) {
      if (frag_k % FragsPerScale == 0) read(context_.arguments.zero_lines[k32(frag_k)]);
    } else if constexpr (Codec::kScales == Scales::kE8M0) {
      if (frag_k % 2 == 0) read(e8m0_line(frag_k));
    }
    return params;
  }

  // An A fragment for mma.sync. Call it for every `frag_k`, in order.
  template <int FragsPerScale>
  __device__ __forceinline__ auto fragment(int frag_m, int frag_k) {
    auto& words = words_[frag_m];
#pragma unroll
    for (int i = 0; i < kVecsPerFrag && frag_k % kFragsPerVec == 0; ++i) {
      const typename Ctx::Vec vec = codes(frag_m, frag_k / kFragsPerVec * kVecsPerFrag + i);
      memcpy(words + 4 * i, &vec, sizeof vec);
    }
    return dequantize<typename Ctx::T>(Codec{}, words + frag_k % kFragsPerVec * Ctx::kVecs,
                                       row_params<FragsPerScale>(frag_m, frag_k));
  }

  // The float scale of one of the lane's rows, without a branch on its dtype.
  __device__ __forceinline__ float scale(int row, int frag_k) const {
    const Arguments& arguments = context_.arguments;
    const unsigned offset = (context_.output_in_panel() + row) * arguments.scale_bytes;
    const uint32_t word = *reinterpret_cast<const uint32_t*>(panel_ + (offset & ~3u) +
                                                             arguments.scale_lines[k32(frag_k)]);
    // A 16-bit scale moves to the top half, where a bfloat16 already is a float.
    const uint32_t top = __byte_perm(word, 0,
                                     arguments.scale_bytes == 4 ? 0x3210
                                     : row % 2                  ? 0x3244
                                                                : 0x1044);
    return context_.matrix().scales.dtype == Dtype::kFloat16 ? widen_from<Float16>(&top, 1)
                                                             : bit_cast<float>(top);
  }

  // Those of the lane's two rows. It takes fewer instructions where their `Type` is known.
  template <class Type = void>
  __device__ __forceinline__ OutputScales scales(int frag_m, int frag_k) const {
    if constexpr (Codec::kScales == Scales::kE8M0) {
      return widen_e8m0(bytes(frag_m, e8m0_line(frag_k)));
    } else if constexpr (std::is_void_v<Type>) {
      return {scale(2 * frag_m, frag_k), scale(2 * frag_m + 1, frag_k)};
    } else {
      const char* line = panel_ + context_.arguments.scale_lines[k32(frag_k)];
      OutputScales wide;
      load_widened(wide.at,
                   reinterpret_cast<const Type*>(line) + context_.output_in_panel() + 2 * frag_m);
      return wide;
    }
  }

 private:
  static constexpr int kVecsPerFrag = ceil_div(Ctx::kVecs, 4);

  // Which 32 inputs of the k-tile a fragment lies in.
  __device__ unsigned k32(unsigned frag_k) const { return frags_before_ / 2 + frag_k / 2; }
  __device__ int e8m0_line(int frag_k) const { return Ctx::kCodeBytes + k32(frag_k) * kAtom; }

  // A byte for each of the lane's two rows, from the line at `offset`.
  __device__ __forceinline__ uint32_t bytes(int frag_m, int offset) const {
    return *reinterpret_cast<const uint16_t*>(panel_ + context_.output_in_panel() + offset +
                                              2 * frag_m);
  }

  const Ctx& context_;
  const char* panel_;
  int frags_before_ = 0;  // in the k-tile's earlier k-block
  uint32_t row_params_[Ctx::kFragsM] = {};
  uint32_t words_[Ctx::kFragsM][4 * kVecsPerFrag];
  Pairs folded_[Ctx::kKBlocks];
};

}  // namespace twinmoe::gemm::forward
