// The order of a logit's sum, which both logits kernels keep, so that its bits do not depend on the
// batch.
//
// K is cut into `kMaxParts` parts, and each part into `kChains` chains. A chain is what MMAs
// accumulate, a k-tile at a time. A part's chains are added in order, and then the parts.
//
// A dot product may take its inputs in any order, so a lane holds 8 consecutive ones of a k-tile,
// for both operands. Their first and second four go into one MMA each.
#pragma once

#include "common/fragments.cuh"
#include "router/problem.h"

namespace twinmoe::gpu::router {

constexpr int kParts = RouteProblem::kMaxParts, kChains = RouteProblem::kChains;
constexpr int kKTile = RouteProblem::kKTile;

template <class T>
using Eight = Vector<uint32_t, 2 * sizeof(T)>;

// Each of a lane's two rows has four pairs of inputs, which fill two fragments.
template <class Weight>
__device__ __forceinline__ WeightFragment<Weight> as_fragment(const Eight<Weight> (&rows)[2],
                                                              int half) {
  constexpr int kPairWords = sizeof(Weight) / 2;
  WeightFragment<Weight> fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    memcpy(&fragment.words[i * kPairWords], &rows[i % 2][(2 * half + i / 2) * kPairWords],
           4 * kPairWords);
  }
  return fragment;
}

template <class T, class Weight, int FragsM, int FragsN>
__device__ __forceinline__ void multiply_k_tile(AccFragment (&acc)[FragsM][FragsN],
                                                const Eight<Weight> (&weights)[FragsM][2],
                                                const Eight<T> (&inputs)[FragsN]) {
#pragma unroll
  for (int i = 0; i < 2 * FragsM; ++i) {
    const int half = i / FragsM, frag_m = i % FragsM;
    const auto fragment = as_fragment<Weight>(weights[frag_m], half);
#pragma unroll
    for (int frag_n = 0; frag_n < FragsN; ++frag_n)
      multiply<T>(acc[frag_m][frag_n], fragment, &inputs[frag_n][2 * half]);
  }
}

}  // namespace twinmoe::gpu::router
