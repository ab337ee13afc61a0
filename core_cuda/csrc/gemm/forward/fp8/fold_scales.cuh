// Turns 4-bit codes times their group scales into E4M3, which rounds them to 4 significant bits.
//
// E4M3 spans only 15 binades, so each row's scales are multiplied by a gain, a power of two that
// the epilogue takes out again. The gain follows the row: it stays while the largest scale of each
// 128 inputs lies within a window of a few binades. One that leaves the window moves it, and the
// row's accumulators are multiplied to match. So only the spread within 128 inputs costs precision.
#pragma once

#include "gemm/forward/fp8/context.cuh"
#include "gemm/forward/stage_weights.cuh"
#include "ptx/fp8.cuh"

namespace twinmoe::gemm::forward {

// For a warp with one m16 fragment. Each lane of a quad reads the scales of 32 inputs of a k-tile.
// Exponents are kept for both of a lane's rows at once, as those of a pair of bfloat16.
template <class Ctx>
class Fp8Folder {
  using Codec = typename Ctx::Codec;

  static constexpr int kGroups = Codec::kScales == Scales::kE4M3 ? 2 : 1;  // in 32 inputs, at most
  // Codes become float16 that are too small by 2^kShort. Scales stay under 2^kCeiling, so that
  // they fit float16, and the products E4M3.
  static constexpr int kShort =
      kIsInteger<Codec> ? kShortfall<Float16, Int4> : kE2m1Exponent<Float16>;
  static constexpr int kCeiling = kIsInteger<Codec> ? 13 : 16;
  static constexpr int kWindow = kIsInteger<Codec> ? 8 : 4;  // binades
  // The window sinks no further below the row's largest scale, or the accumulators could overflow.
  static constexpr int kDeepest = 30;

  static constexpr uint32_t binades(int count) { return both(count << 7); }

 public:
  __device__ explicit Fp8Folder(const Ctx& context) {
    const Arguments& arguments = context.arguments;
    const unsigned line = unsigned(context.lane) % 4 * 32 >> context.matrix().group_shift;
    const unsigned place = line * kAtom + context.output_in_panel(),
                   panel = context.panel_in_tile();
    own_scales_ = ptx::fresh(context.scales() + panel * arguments.scales.bytes +
                             place * arguments.scale_bytes);
    if (Codec::kZeroPoints)
      own_zeros_ = ptx::fresh(context.zeros() + panel * arguments.zeros.bytes + place);
    const bool wide = arguments.scale_bytes == 4;
    second_word_ = uniform(wide ? 4 : 0);
    selectors_ = {uniform(wide ? 0x3210 : 0x1044), uniform(wide ? 0x3210 : 0x3244)};
    float16_ = uniform(context.matrix().scales.dtype == Dtype::kFloat16);
  }

  // Reads a k-tile's scales. Returns whether the gains suit all of the warp's rows.
  __device__ __forceinline__ bool read(const Ctx& context, StageCursor stage) {
    if constexpr (Codec::kZeroPoints)
      zeros_ = prepare_rows<Float16>(Codec{}, {two_bytes(context.at(stage, own_zeros_)), 0});
    uint32_t top = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const OutputScales scales = load_scales(context.at(stage, own_scales_) + group * kAtom);
      const uint32_t pair =
          __byte_perm(bit_cast<uint32_t>(scales[0]), bit_cast<uint32_t>(scales[1]), 0x7632);
      top = group ? __vmaxu2(top, pair & binades(255)) : pair & binades(255);
      scales_[group] = narrow_pair<Float16>(scales[0] * gains_[0], scales[1] * gains_[1]);
    }
    top = __vmaxu2(top, __shfl_xor_sync(kWholeWarp, top, 1));
    top = __vmaxu2(top, __shfl_xor_sync(kWholeWarp, top, 2));
    largest_ = __vmaxu2(largest_, top);
    wanted_ = __vmaxu2(top, largest_ - binades(kDeepest));
    return !__ballot_sync(kWholeWarp, (window_top_ - wanted_) & ~binades(kWindow - 1));
  }

  // Centres the windows on the scales just read, which must then be read again. Returns what to
  // multiply the accumulators by.
  __device__ __forceinline__ OutputScales move_windows() {
    window_top_ = wanted_ + binades(kWindow / 2 - 1);
    const uint32_t gains = binades(2 * 127 - 1 + kCeiling) - window_top_;
    OutputScales ratios;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float gain = widen_from<Bfloat16>(&gains, row);
      ratios[row] = gain * invert_power_of_two(gains_[row]);
      gains_[row] = gain;
    }
    return ratios;
  }

  // The A operand for the k-tile's inputs from 32 x `step` on, given its two words of codes.
  __device__ __forceinline__ void convert(uint32_t (&operand)[4], int step,
                                          const uint32_t* words) const {
    const uint32_t zeros = Codec::kZeroPoints ? __shfl_sync(kWholeWarp, zeros_, step, 4) : 0;
    uint32_t scales = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half < kGroups) scales = __shfl_sync(kWholeWarp, scales_[half % kGroups], step, 4);
      const auto product = [&](int i) {
        return multiply_pair<Float16>(code_pair(words + half, i, zeros),
                                      ptx::repeat_half(scales, i % 2));
      };
#pragma unroll
      for (int row = 0; row < 2; ++row)
        operand[2 * half + row] = ptx::f16_pairs_to_e4m3(product(row), product(2 + row));
    }
  }

  // The conversion saturates, which would hide an infinite scale.
  __device__ __forceinline__ OutputScales acc_scales() const {
    const auto unit = [&](int row) {
      const bool finite = widen_from<Bfloat16>(&largest_, row) < INFINITY;
      return finite ? invert_power_of_two(gains_[row]) * (1 << kShort) : NAN;
    };
    return {unit(0), unit(1)};
  }

 private:
  static __device__ uint32_t two_bytes(const char* bytes) {
    return *reinterpret_cast<const uint16_t*>(bytes);
  }

  __device__ __forceinline__ OutputScales load_scales(const char* own) const {
    if constexpr (Codec::kScales == Scales::kE8M0) {
      return widen_e8m0(two_bytes(own));
    } else if constexpr (Codec::kScales == Scales::kE4M3) {
      const uint32_t pair = decode_e4m3_pair<Bfloat16>(two_bytes(own), 0, 1);
      return {widen_from<Bfloat16>(&pair, 0), widen_from<Bfloat16>(&pair, 1)};
    } else {
      // As `StageWeights::scale`, with what depends on the dtype worked out once.
      OutputScales scales;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint32_t word = *reinterpret_cast<const uint32_t*>(own + row * second_word_);
        const uint32_t top = ptx::pick_bytes(word, selectors_[row]);
        scales[row] = float16_ ? widen_from<Float16>(&top, 1) : bit_cast<float>(top);
      }
      return scales;
    }
  }

  static __device__ __forceinline__ uint32_t code_pair(const uint32_t* word, int i,
                                                       uint32_t zeros) {
    if constexpr (kIsInteger<Codec>) {
      return dequantize<Float16>(Codec{}, word, zeros).words[i];
    } else {
      return move_e2m1_pair<Float16>(*word, i);
    }
  }

  unsigned own_scales_, own_zeros_;  // in a stage
  int second_word_;
  Vector<int, 2> selectors_;
  bool float16_;
  uint32_t zeros_;
  uint32_t largest_ = binades(kDeepest + kCeiling);  // which keeps the gains finite
  uint32_t wanted_, window_top_ = 0;
  OutputScales gains_ = {1, 1};
  uint32_t scales_[kGroups];  // times the gains, as float16
};

}  // namespace twinmoe::gemm::forward
