// The router's arithmetic, shared by the CPU and the GPU.
#pragma once

#include "router/problem.h"

namespace twinmoe {

// Softmax's numerator. The largest logit gives 1 even when it is infinite.
TWINMOE_SHARED float relative_exp(float logit, float largest) {
  return logit == largest ? 1 : expf(logit - largest);
}

TWINMOE_SHARED float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

TWINMOE_SHARED float sqrt_softplus(float logit) {
  return sqrtf(fmaxf(logit, 0) + log1pf(expf(-fabsf(logit))));
}

// For the scorings in which a logit's score does not depend on the others.
TWINMOE_SHARED float score_alone(const RouteProblem& problem, float logit) {
  return problem.scoring == Scoring::kSigmoid ? sigmoid(logit) : sqrt_softplus(logit);
}

// Whether experts are ranked by their logits. Their sigmoids would tie from about 17 on.
TWINMOE_SHARED bool ranks_logits(const RouteProblem& problem) {
  return problem.scoring == Scoring::kSigmoid && !problem.selection_bias.data;
}

// The expert that the table lists for a token's slot, or -1 if either id is out of range.
TWINMOE_SHARED int look_up(const RouteProblem& problem, int token, int slot) {
  const int64_t row = problem.token_ids.integer(token);
  if (row < 0 || row >= problem.vocabulary) return -1;
  const int64_t expert = problem.table.integer(row * problem.top_k + slot);
  return expert >= 0 && expert < problem.experts ? expert : -1;
}

TWINMOE_SHARED float score_of(const float* scores, int expert) {
  return expert < 0 ? 0 : scores[expert];
}

// An integer sort key that orders as the scores do, with NaN below -Inf, so that warps can reduce
// it in one instruction. Zero is left free to mean "not a candidate".
using Merit = uint32_t;
constexpr Merit kExcluded = 0;

TWINMOE_SHARED Merit merit(float score) {
  if (score != score) return kExcluded + 1;
  const uint32_t bits = bit_cast<uint32_t>(score + 0.f);  // -0 ties with 0
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A group is rated by the sum of its two best biased scores, or by the best alone.
struct BestTwo {
  float best = -INFINITY, second = -INFINITY;

  TWINMOE_SHARED void add(float score) {
    score = fmaxf(score, -INFINITY);  // for NaN
    second = fmaxf(second, fminf(best, score));
    best = fmaxf(best, score);
  }

  TWINMOE_SHARED Merit rating(const RouteProblem& problem) const {
    return merit(problem.groups == problem.experts || problem.rate_by_max ? best : best + second);
  }
};

// `total` sums the token's chosen scores. The epsilon, DeepSeek's, rules out 0 / 0.
TWINMOE_SHARED float final_weight(const RouteProblem& problem, const float* scores, int expert,
                                  float total) {
  if (expert < 0) return 0;
  const float share = problem.renormalize ? scores[expert] / (total + 1e-20f) : scores[expert];
  const float weight = share * problem.scaling_factor;
  return problem.expert_scales.data ? weight * problem.expert_scales.real(expert) : weight;
}

}  // namespace twinmoe
