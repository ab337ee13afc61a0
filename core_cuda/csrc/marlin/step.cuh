// One step of the main loop: a warp's strips of one square times the block's tokens.
#pragma once

#include "marlin/context.cuh"
#include "marlin/dequantize.cuh"

namespace twinmoe::marlin {

// A lane's scales for the two halves of a square.
template <class Ctx>
struct LaneScales {
  float at[2][Ctx::kLaneRows];

  __device__ __forceinline__ LaneScales(const Ctx& context, const typename Ctx::Weights& weights) {
    if constexpr (Ctx::Codec::kScaled) {
      const Dtype dtype = context.matrix().scales.dtype;
      if (dtype == Dtype::kBfloat16) {
        read<Bfloat16>(context, weights);
      } else if (dtype == Dtype::kFloat16) {
        read<Float16>(context, weights);
      } else {
        read<float>(context, weights);
      }
    }
  }

 private:
  template <class Scale>
  __device__ __forceinline__ void read(const Ctx& context, const typename Ctx::Weights& weights) {
    const Scale* scales = reinterpret_cast<const Scale*>(weights.scales) + context.row_in_panel();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int group = half * (context.matrix().groups_per_square() - 1);
      load_widened(at[half], scales + group * kSquare);
    }
  }
};

// The tensor cores sum exact codes over 32 inputs, and the scale multiplies that sum in float32.
// So weights are never rounded, and any scale type goes with either activation type.
template <int Octets, class Ctx>
__device__ __forceinline__ void multiply_square(const Ctx& context, RingPosition position,
                                                typename Ctx::Sums& sums) {
  using T = typename Ctx::T;
  using Codec = typename Ctx::Codec;
  const typename Ctx::Weights& weights = context.weights(position.stage);
  typename Ctx::Inputs& inputs = context.inputs(position.slot);
  const LaneScales<Ctx> scales(context, weights);

  uint32_t codes[Ctx::kStrips][4 * Ctx::kPieces];
#pragma unroll
  for (int i = 0; i < Ctx::kStrips * Ctx::kPieces; ++i) {
    const int strip = i / Ctx::kPieces, piece = i % Ctx::kPieces;
    const typename Ctx::Chunk chunk = weights.codes[strip][piece][context.lane];
    memcpy(&codes[strip][4 * piece], &chunk, sizeof chunk);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    decltype(dequantize<T>(Codec{}, codes[0])) fragments[Ctx::kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * Ctx::kStrips; ++i) {
      const int word = (2 * half + i % 2) * Ctx::Layout::kFragmentWords;
      fragments[i / 2][i % 2] = dequantize<T>(Codec{}, &codes[i / 2][word]);
    }
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      uint32_t tokens[4];
      ptx::load_matrices(
          tokens, inputs.at(context.lane % 8, 4 * half + context.lane / 8) + octet * kOctet * 8);
#pragma unroll
      for (int strip = 0; strip < Ctx::kStrips; ++strip) {
        SumFragment& total = sums[octet][strip];
        SumFragment unscaled{};
        multiply<T>(Codec::kScaled ? unscaled : total, fragments[strip][0], tokens);
        multiply<T>(Codec::kScaled ? unscaled : total, fragments[strip][1], tokens + 2);
        if constexpr (Codec::kScaled) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float scale = scales.at[half][2 * strip + i / 2];
            total.values[i] = fmaf(unscaled.values[i], scale, total.values[i]);
          }
        }
      }
    }
  }
}

// Skips the octets past a block's `count` tokens, a quarter of the tile at a time.
template <class Ctx, int Octets = Ctx::kOctets>
__device__ __forceinline__ void multiply_step(const Ctx& context, RingPosition position, int count,
                                              typename Ctx::Sums& sums) {
  constexpr int kFewer = Octets - ceil_div(Ctx::kOctets, 4);
  if constexpr (kFewer > 0) {
    if (count <= kFewer * kOctet) return multiply_step<Ctx, kFewer>(context, position, count, sums);
  }
  multiply_square<Octets>(context, position, sums);
}

}  // namespace twinmoe::marlin
