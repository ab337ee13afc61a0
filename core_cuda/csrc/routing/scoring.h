// The router's arithmetic, shared by the CPU and the GPU.
#pragma once

#include "api/problems.h"

namespace twinmoe {

// Softmax's numerator. The largest logit gives 1 even when it is infinite.
TWINMOE_SHARED float relative_exp(float logit, float largest) {
  return logit == largest ? 1 : expf(logit - largest);
}

TWINMOE_SHARED float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

// Orders as the scores do, with NaN below -Inf. Zero is left free to mean "not a candidate".
using Merit = uint32_t;
constexpr Merit kExcluded = 0;

TWINMOE_SHARED Merit merit(float score) {
  if (score != score) return kExcluded + 1;
  const uint32_t bits = bit_cast<uint32_t>(score + 0.f);  // -0 ties with 0
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A group is rated by the sum of its two best biased scores, or by the best alone.
TWINMOE_SHARED Merit group_merit(const RouteProblem& problem, const float* biased, int group) {
  const int size = problem.experts / problem.groups;
  float best = -INFINITY, second = -INFINITY;
#ifdef __CUDA_ARCH__
#pragma unroll 8  // its loads
#endif
  for (int i = 0; i < size; ++i) {
    // Each group starts elsewhere, or a warp's groups would all read one bank of shared memory.
    const int turned = i + (group < size ? group : 0);
    const float score =
        fmaxf(biased[group * size + turned - (turned < size ? 0 : size)], -INFINITY);
    second = fmaxf(second, fminf(best, score));
    best = fmaxf(best, score);
  }
  return merit(size == 1 || problem.rate_by_max ? best : best + second);
}

// `total` sums the token's chosen scores. The epsilon, DeepSeek's, rules out 0 / 0.
TWINMOE_SHARED float final_weight(const RouteProblem& problem, float score, float total) {
  return (problem.renormalize ? score / (total + 1e-20f) : score) * problem.scaling_factor;
}

}  // namespace twinmoe
