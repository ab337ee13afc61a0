// Finishes a tile. A lane owns consecutive outputs, so it stores them without a transpose.
#pragma once

#include "marlin/context.cuh"

namespace twinmoe::marlin {

__device__ __forceinline__ float swiglu(float gate, float up) {
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}

template <class Ctx>
__device__ __forceinline__ void store_tile(const Ctx& context, RowBlock block, int panel,
                                           const typename Ctx::Sums& sums) {
  using T = typename Ctx::T;
  const Projection& projection = context.projection();
  const int outputs = context.matrix().rows, first = panel * kSquare + context.row_in_panel();
  if (first >= outputs) return;
  T* const output = static_cast<T*>(projection.output);

  const auto for_each_token = [&](auto body) {
#pragma unroll
    for (int i = 0; i < 2 * Ctx::kOctets; ++i) {
      const int token = context.token(i / 2) + i % 2;
      if (token < block.count) body(i, block.first + token);
    }
  };

  if (projection.row_weights) {
    float weights[2 * Ctx::kOctets];  // loaded first, since the stores would hold each load back
    for_each_token([&](int i, int row) { weights[i] = projection.row_weights[row]; });
    for_each_token([&](int i, int64_t row) {
      float weighted[Ctx::kLaneRows];
#pragma unroll
      for (int r = 0; r < Ctx::kLaneRows; ++r) {
        weighted[r] = sums[i / 2][r / 2].at(r % 2, i % 2) * weights[i];
      }
      store_narrowed(output + row * outputs + first, weighted);
    });
  } else {
    for_each_token([&](int i, int64_t row) {
      float activated[Ctx::kStrips];
#pragma unroll
      for (int strip = 0; strip < Ctx::kStrips; ++strip) {
        activated[strip] = swiglu(sums[i / 2][strip].at(0, i % 2), sums[i / 2][strip].at(1, i % 2));
      }
      store_narrowed(output + row * (outputs / 2) + first / 2, activated);
    });
  }
}

}  // namespace twinmoe::marlin
