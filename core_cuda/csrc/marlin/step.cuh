// One step of the main loop: a warp's strips of one square times the block's tokens.
#pragma once

#include "marlin/context.cuh"
#include "marlin/dequantize.cuh"

namespace twinmoe::marlin {

// A lane's scales for one half of a square.
template <class Ctx>
__device__ __forceinline__ void load_scales(float (&scales)[Ctx::kLaneRows], const Ctx& context,
                                            const typename Ctx::Weights& weights, int half) {
  const PackedMatrix& matrix = context.matrix();
  const int first = half * (matrix.groups_per_square() - 1) * kSquare + context.row_in_panel();
  const Values stored{weights.scales, matrix.scales.dtype};
  if (stored.dtype == Dtype::kBfloat16) {
    load_widened(scales, stored.as<Bfloat16>() + first);
  } else if (stored.dtype == Dtype::kFloat16) {
    load_widened(scales, stored.as<Float16>() + first);
  } else {
    load_widened(scales, stored.as<float>() + first);
  }
}

// The tensor cores sum exact codes over 32 inputs, and the scale multiplies that sum in float32.
// So weights are never rounded, and any scale type goes with either activation type.
template <int Octets, class Ctx>
__device__ __forceinline__ void multiply_half(const Ctx& context, RingPosition position, int half,
                                              int count, const float (&scales)[Ctx::kLaneRows],
                                              typename Ctx::Sums& sums) {
  using T = typename Ctx::T;
  using Codec = typename Ctx::Codec;
  constexpr int kFragmentWords = Ctx::Layout::kFragmentWords;
  const typename Ctx::Weights& weights = context.weights(position.stage);

  decltype(dequantize<T>(Codec{}, nullptr)) fragments[Ctx::kStrips][2];
#pragma unroll
  for (int strip = 0; strip < Ctx::kStrips; ++strip) {
    uint32_t codes[2 * kFragmentWords];
    if constexpr (Ctx::kPieces == 1) {
      const auto* piece = &weights.codes[strip][0][context.lane];
      const auto words = reinterpret_cast<const Vector<uint32_t, 2>*>(piece)[half];
      memcpy(codes, &words, sizeof words);
    } else {
#pragma unroll
      for (int i = 0; i < Ctx::kPieces / 2; ++i) {
        const auto words = weights.codes[strip][half * Ctx::kPieces / 2 + i][context.lane];
        memcpy(codes + 4 * i, &words, sizeof words);
      }
    }
    fragments[strip][0] = dequantize<T>(Codec{}, codes);
    fragments[strip][1] = dequantize<T>(Codec{}, codes + kFragmentWords);
  }

  const auto* inputs =
      context.inputs(position.slot).at(context.lane % 8, 4 * half + context.lane / 8);
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
#ifdef EARLY
    if (octet > 0 && octet % (EARLY / Ctx::kStrips) == 0 && octet * kOctet >= count) break;
#endif
    uint32_t tokens[4];
    ptx::load_matrices(tokens, inputs + octet * kOctet * 8);
#pragma unroll
    for (int strip = 0; strip < Ctx::kStrips; ++strip) {
      SumFragment& total = sums[octet][strip];
      SumFragment unscaled{};
      multiply<T>(Codec::kScaled ? unscaled : total, fragments[strip][0], tokens);
      multiply<T>(Codec::kScaled ? unscaled : total, fragments[strip][1], tokens + 2);
      if constexpr (Codec::kScaled) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          total.values[i] = fmaf(unscaled.values[i], scales[2 * strip + i / 2], total.values[i]);
        }
      }
    }
  }
}

// Skips the octets past a block's `count` tokens, a quarter of the tile at a time.
template <class Ctx, int Octets = Ctx::kOctets>
__device__ __forceinline__ void multiply_step(const Ctx& context, RingPosition position, int count,
                                              typename Ctx::Sums& sums) {
#ifndef EARLY
  constexpr int kFewer = Octets - ceil_div(Ctx::kOctets, 4);
  if constexpr (kFewer > 0) {
    if (count <= kFewer * kOctet) return multiply_step<Ctx, kFewer>(context, position, count, sums);
  }
#endif
  if constexpr (Ctx::kOctets <= 2) {
    float scales[2][Ctx::kLaneRows];
    if constexpr (Ctx::Codec::kScaled) {
      load_scales(scales[0], context, context.weights(position.stage), 0);
      load_scales(scales[1], context, context.weights(position.stage), 1);
    }
    multiply_half<Octets>(context, position, 0, count, scales[0], sums);
    multiply_half<Octets>(context, position, 1, count, scales[1], sums);
  } else {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      float scales[Ctx::kLaneRows];
      if constexpr (Ctx::Codec::kScaled)
        load_scales(scales, context, context.weights(position.stage), half);
      multiply_half<Octets>(context, position, half, count, scales, sums);
    }
  }
}

}  // namespace twinmoe::marlin
