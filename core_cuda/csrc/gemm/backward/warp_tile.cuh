// A warp's share of a tile: 32 of the matrix's columns, as two m16 fragments, by all tokens.
//
// The A operand is now W^T: its M runs along the columns and its K along the rows, and a register
// holds one column in two neighbouring rows. The packed layout keeps just such rows together. What
// a lane stores of an m16k16 operand, 2 rows x 4 columns, is therefore four of the new registers,
// and no value has to change lanes. The lanes only read each other's words:
//
//   lane % 4        the pair of rows in each 8
//   lane / 4 % 4    the columns c, c + 1, c + 8 and c + 9 of each 16, as for the stored lane % 4
//   lane / 16       which of the warp's two 16 columns
//
// The first new fragment has c and c + 1 as the lane's two outputs, and the second the others.
#pragma once

#include "gemm/backward/loads.cuh"
#include "gemm/dequantize.cuh"

namespace twinmoe::gemm::backward {

constexpr int kFragsM = 2, kFragsK = kAtom / kMmaK;

using Fragments = WeightFragment<Bfloat16>[kFragsM];

// With `Bfloat16Scales`, float scales are known to need no converting, which spares a branch.
template <class Codec, Geometry G, bool Bfloat16Scales = false>
class WarpTile {
  using Layout = AtomLayout<G.bits>;
  static constexpr int kWords = Layout::kFragmentWords;

 public:
  using Acc = AccFragment[G.tokens / kMmaN][kFragsM];

  // What the lane needs of 16 rows, by their two halves.
  struct Stored {
    uint32_t words[2][kWords];
    uint32_t scales[2], zeros[2];  // of the two rows: as bytes, or as a pair of bfloat16
  };

  __device__ WarpTile(const BackwardGemm& gemm, unsigned warp, unsigned lane, int expert)
      : gemm_(gemm),
        lane_(lane),
        column_(warp * 32 + lane / 16 * 16 + lane / 4 % 4 * 2),
        line_((column_ >> gemm.matrix.group_shift) * kAtom + lane % 4 * 2) {
    const unsigned word = Layout::place({int(lane % 4 * 2), int(column_ % kAtom)}).word;
    codes_ = G.codes() + warp / 2 * G.atom_bytes() + swizzle<G.bits>(word / 4) * 16 + word % 4 * 4;
    if constexpr (std::is_same_v<Codec, Nvfp4>) divide_global_scales(expert);
  }

  __device__ __forceinline__ Stored read(const char* stage, int frag_k) const {
    Stored stored;
    // With 8 bits the two rows have a word each. Otherwise the words are consecutive.
    constexpr int kAtOnce = G.bits == 8 ? 1 : kWords < 4 ? kWords : 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A step of rows flips bits within 128 bytes, as the swizzle does, and adds to the others.
      const int step = 4 * Layout::place({frag_k * kMmaK + half * 8, 0}).word;
      const char* const codes = stage + (codes_ ^ step % 128) + step / 128 * 128;
#pragma unroll
      for (int i = 0; i < kWords; i += kAtOnce) {
        const auto words =
            *reinterpret_cast<const Vector<uint32_t, kAtOnce>*>(codes + i / kAtOnce * kLanes * 16);
        memcpy(&stored.words[half][i], &words, sizeof words);
      }
      const unsigned row = line_ + frag_k * kMmaK + half * 8;
      const auto bytes = [&](int lines) {
        return *reinterpret_cast<const uint16_t*>(stage + lines + row);
      };
      if constexpr (Codec::kZeroPoints) stored.zeros[half] = bytes(G.zeros());
      if constexpr (Codec::kScales >= Scales::kE4M3) stored.scales[half] = bytes(G.scales());
    }
    if constexpr (Codec::kScales == Scales::kFloat) read_float_scales(stage, frag_k, stored.scales);
    return stored;
  }

  __device__ __forceinline__ void dequantize(const Stored& stored, Fragments& fragments) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto by_row =
          gemm::dequantize<Bfloat16>(Codec{}, stored.words[half], row_params(stored, half));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t pair = pair_rows(by_row, i / 2 * 2, i % 2);
        if constexpr (Codec::kScales == Scales::kFloat)
          pair = multiply_pair<Bfloat16>(pair, stored.scales[half]);
        fragments[i / 2].words[2 * half + i % 2] = pair;
      }
    }
  }

  // With mma.sync, for the stage's first `count` tokens.
  __device__ __forceinline__ void multiply(const Fragments& weights, const char* stage, int frag_k,
                                           int count, Acc& acc) const {
    const unsigned token = lane_ / 16 * kMmaN + lane_ % 8, vector = 2 * frag_k + lane_ / 8 % 2;
    const char* const own = stage + token * G.kRowBytes + (vector ^ lane_ % 8) * 16;
#pragma unroll
    for (int first = 0; first < G.tokens; first += 2 * kMmaN) {
      if (first >= count) break;
      uint32_t inputs[4];
      ptx::ldmatrix(inputs, own + first * G.kRowBytes);
#pragma unroll
      for (int i = 0; i < 2 * kFragsM; ++i)
        twinmoe::multiply<Bfloat16>(acc[first / kMmaN + i / 2][i % 2], weights[i % 2],
                                    inputs + i / 2 * 2);
    }
  }

  // Applies what dequantizing has left out, after the last panel.
  __device__ __forceinline__ void scale(Acc& acc, int count) const {
    if constexpr (kShortfall<Bfloat16, Codec> != 0 || std::is_same_v<Codec, Nvfp4>) {
#pragma unroll
      for (int i = 0; i < G.tokens / kMmaN * kFragsM; ++i) {
        if (i % (4 * kFragsM) == 0 && i / kFragsM * kMmaN >= count) break;
#pragma unroll
        for (float& sum : acc[i / kFragsM][i % kFragsM].values) sum *= unit_;
      }
    }
  }

  // For one of LoRA's stages.
  __device__ __forceinline__ void add_ranks(const char* stage, int count, Acc& acc) const {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < 2 * kFragsM; ++i) {
      const int frag_m = i / 2, half = i % 2;
      const auto read = [&](unsigned rank) {
        const unsigned octet = (column_ / kOctet + frag_m) ^ rank % 8;
        return *reinterpret_cast<const uint32_t*>(
            stage + G.codes() + 2 * (rank * G.columns() + octet * kOctet + column_ % kOctet));
      };
      const uint32_t even = read(half * 8 + lane_ % 4 * 2),
                     odd = read(half * 8 + lane_ % 4 * 2 + 1);
      fragments[frag_m].words[2 * half] = __byte_perm(even, odd, 0x5410);
      fragments[frag_m].words[2 * half + 1] = __byte_perm(even, odd, 0x7632);
    }
    multiply(fragments, stage, 0, count, acc);
  }

  // Lanes with neighbouring columns trade a pair, so that each stores four consecutive outputs and
  // the warp whole sectors.
  __device__ __forceinline__ void store(const Acc& acc, RowBlock block, int tile) const {
    const bool odd = lane_ & 4;
    const int column = tile * G.columns() + column_ + (odd ? 6 : 0), own = lane_ % 4 * 2;
    const unsigned stride = gemm_.matrix.columns;
    Bfloat16* const output = gemm_.output + uint64_t{unsigned(block.first + own)} * stride + column;
    const int count = column < gemm_.matrix.columns ? block.count - own : 0;
#pragma unroll
    for (int i = 0; i < 2 * G.tokens / kMmaN; ++i) {
      const int token = i / 2 * kMmaN + i % 2;
      if (token % 16 == 0 && token >= block.count) break;
      uint32_t pairs[kFragsM];
#pragma unroll
      for (int frag_m = 0; frag_m < kFragsM; ++frag_m) {
        const AccFragment& sums = acc[i / 2][frag_m];
        pairs[frag_m] = narrow_pair<Bfloat16>(sums.at(0, i % 2), sums.at(1, i % 2));
      }
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? pairs[0] : pairs[1], 4);
      const uint32_t words[] = {odd ? traded : pairs[0], odd ? pairs[1] : traded};
      ptx::store_if<8>(token < count, output + uint64_t{stride} * token, words);
    }
  }

 private:
  // One column of the two rows, which are in registers `first` and the next.
  template <class Weight>
  static __device__ __forceinline__ uint32_t pair_rows(const WeightFragment<Weight>& by_row,
                                                       int first, int second) {
    if constexpr (kIsBfloat16<Weight>) {
      return __byte_perm(by_row.words[first], by_row.words[first + 1], second ? 0x7632 : 0x5410);
    } else {
      return narrow_pair<Bfloat16>(widen_from<Weight>(by_row.words, 2 * first + second),
                                   widen_from<Weight>(by_row.words, 2 * first + 2 + second));
    }
  }

  __device__ __forceinline__ void read_float_scales(const char* stage, int frag_k,
                                                    uint32_t (&pairs)[2]) const {
    const auto read = [&]<class T>(T) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const T* scales =
            reinterpret_cast<const T*>(stage + G.scales()) + line_ + frag_k * kMmaK + half * 8;
        if constexpr (kIsBfloat16<T>) {
          pairs[half] = *reinterpret_cast<const uint32_t*>(scales);
        } else {
          float wide[2];
          load_widened(wide, scales);
          pairs[half] = narrow_pair<Bfloat16>(wide[0], wide[1]);
        }
      }
    };
    const Dtype dtype = gemm_.matrix.scales.dtype;
    if (Bfloat16Scales || dtype == Dtype::kBfloat16) [[likely]]
      return read(Bfloat16{});
    dtype == Dtype::kFloat16 ? read(Float16{}) : read(float{});
  }

  __device__ __forceinline__ uint32_t row_params(const Stored& stored, int half) const {
    if constexpr (Codec::kZeroPoints) {
      return prepare_rows<Bfloat16>(Codec{}, {stored.zeros[half], 0});
    } else if constexpr (Codec::kScales >= Scales::kE4M3) {
      const uint32_t scales = prepare_rows<Bfloat16>(Codec{}, {stored.scales[half], 0});
      if constexpr (Codec::kScales == Scales::kE8M0) return scales;
      return fma_pair<Bfloat16>(scales, ratios_[0], multiply_pair<Bfloat16>(scales, ratios_[1]));
    } else {
      return 0;
    }
  }

  // The gate's and up's global scales alternate along K. The larger goes to `scale`, and their
  // ratios to it into the scales: in two terms, as one would err the same way for the whole matrix.
  __device__ __forceinline__ void divide_global_scales(int expert) {
    const float even = gemm_.matrix.apply_global_scale(1, expert, 0);
    const float odd = gemm_.matrix.apply_global_scale(1, expert, 1);
    const float larger = fmaxf(fabsf(even), fabsf(odd));
    const float ratios[] = {larger ? even / larger : 0, larger ? odd / larger : 0};
    ratios_[0] = narrow_pair<Bfloat16>(ratios[0], ratios[1]);
    ratios_[1] = narrow_pair<Bfloat16>(ratios[0] - widen_from<Bfloat16>(ratios_, 0),
                                       ratios[1] - widen_from<Bfloat16>(ratios_, 1));
    unit_ *= larger;
  }

  const BackwardGemm& gemm_;
  unsigned lane_;
  unsigned column_;  // the lane's first in the tile
  unsigned line_;    // its first scale among the stage's
  unsigned codes_;   // its first word's offset in the stage
  float unit_ = 1 << kShortfall<Bfloat16, Codec>;
  uint32_t ratios_[2];
};

}  // namespace twinmoe::gemm::backward
