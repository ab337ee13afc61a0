// Finishes a tile. A lane owns consecutive outputs, so it stores them without a transpose.
#pragma once

#include "marlin/context.cuh"
#include "ptx/math.cuh"

namespace twinmoe::marlin {

__device__ __forceinline__ float swiglu(float gate, float up) {
  return gate * ptx::reciprocal(1 + ptx::exp2(gate * -1.442695f)) * up;
}

// Stores `Width` values for each of a lane's tokens. `finish(values, octet, second)` makes them.
template <int Width, class Ctx, class Finish>
__device__ __forceinline__ void store_tokens(const Ctx& context, RowBlock block, int first_output,
                                             Finish finish) {
  constexpr int kOutputsPerValue = Ctx::kLaneRows / Width;
  const int stride = context.matrix().rows / kOutputsPerValue;
  auto* const output = static_cast<typename Ctx::T*>(context.projection().output) +
                       int64_t{block.first + context.token(0)} * stride +
                       first_output / kOutputsPerValue;
  const int tokens_left = block.count - context.token(0);
#pragma unroll
  for (int i = 0; i < 2 * Ctx::kOctets; ++i) {
    const int offset = i / 2 * kOctet + i % 2;
    if (i % 4 == 0 && offset >= block.count) break;
    float values[Width];
    finish(values, i / 2, i % 2);
    if (offset < tokens_left) store_narrowed(output + offset * stride, values);
  }
}

template <class Ctx>
__device__ __forceinline__ void store_tile(const Ctx& context, RowBlock block, int panel,
                                           const typename Ctx::Sums& sums) {
  const int first = panel * kSquare + context.row_in_panel();
  if (first >= context.matrix().rows) return;

  if (const float* row_weights = context.projection().row_weights) {
    // Loaded first, since the stores would hold each load back. Past the block they are unused.
    float weights[Ctx::kOctets][2];
    row_weights += block.first + context.token(0);
#pragma unroll
    for (int i = 0; i < 2 * Ctx::kOctets; ++i) {
      weights[i / 2][i % 2] = row_weights[i / 2 * kOctet + i % 2];
    }
    store_tokens<Ctx::kLaneRows>(context, block, first, [&](auto& values, int octet, int second) {
#pragma unroll
      for (int row = 0; row < Ctx::kLaneRows; ++row) {
        values[row] = sums[octet][row / 2].at(row % 2, second) * weights[octet][second];
      }
    });
  } else {
    store_tokens<Ctx::kStrips>(context, block, first, [&](auto& values, int octet, int second) {
#pragma unroll
      for (int strip = 0; strip < Ctx::kStrips; ++strip) {
        values[strip] = swiglu(sums[octet][strip].at(0, second), sums[octet][strip].at(1, second));
      }
    });
  }
}

}  // namespace twinmoe::marlin
