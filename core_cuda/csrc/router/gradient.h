// From the gradient of a token's routing weights to that of its logits. It is a task of
// layer/row_tasks.h. The choice of experts has no gradient.
#pragma once

#include "router/scoring.h"
#include "tokens/row_view.h"

namespace twinmoe {

struct LogitsGradient {
  static constexpr int kMaxTerms = 3;

  RouteProblem router;  // of which it reads `ids`, and what turns logits into their weights
  const float* weights_gradient;
  RowView logits;  // float32, without the bias, as a sum of `terms` that lie side by side
  int terms;
  // bfloat16, and each padded with zeros: the logits' gradient, the token's part of that of the
  // expert scales, and a one, with which a GEMM sums either over the tokens.
  RowView gradients;

  TWINMOE_SHARED int padded() const { return round_up(router.experts, kOctet); }

  template <class Team>
  TWINMOE_SHARED void operator()(Team team, int, int token) const {
    const float* const own = logits[token].as<float>();
    const auto logit = [&](int expert) {
      float sum = own[expert];
      for (int term = 1; term < terms; ++term) sum += own[term * padded() + expert];
      return sum + router.bias.real_or_zero(expert);
    };
    const bool softmax = router.scoring == Scoring::kSoftmax;
    float largest = -INFINITY, powers = 0;
    if (softmax) {
      for (int i = team.lane; i < router.experts; i += team.kSize)
        largest = fmaxf(largest, logit(i));
      largest = team.max(largest);
      for (int i = team.lane; i < router.experts; i += team.kSize)
        powers += relative_exp(logit(i), largest);
      powers = team.sum(powers);
    }
    const auto score = [&](int expert) {
      return softmax ? relative_exp(logit(expert), largest) / powers
                     : score_alone(router, logit(expert));
    };
    const auto factor = [&](int expert) {
      return router.expert_scales.data ? router.expert_scales.real(expert) : 1;
    };

    const int32_t* const ids = router.ids + int64_t{token} * router.top_k;
    const float* const given = weights_gradient + int64_t{token} * router.top_k;
    float total = 0, weighted = 0;
    for (int slot = team.lane; slot < router.top_k; slot += team.kSize) {
      if (unsigned(ids[slot]) >= unsigned(router.experts)) continue;
      const float chosen = score(ids[slot]);
      total += chosen, weighted += chosen * given[slot] * factor(ids[slot]);
    }
    total = router.renormalize ? team.sum(total) + 1e-20f : 1;
    const float mean = team.sum(weighted) / total;

    const Row row = gradients[token];
    for (int expert = team.lane; expert < padded(); expert += team.kSize) {
      float sum = 0, by_logit = 0, by_scale = 0;
      int times = 0;  // a table may list an expert twice
      for (int slot = 0; slot < router.top_k; ++slot) {
        if (ids[slot] == expert) sum += given[slot], ++times;
      }
      // Unless they are renormalized, softmax's scores depend on the experts not chosen too.
      const bool all_count = softmax && !router.renormalize;
      if (expert < router.experts && (times || all_count)) {
        const float share = score(expert) / total * router.scaling_factor;
        const float taken = router.renormalize ? times * mean : all_count ? mean : 0;
        by_logit = share * (sum * factor(expert) - taken) * log_slope(logit(expert));
        by_scale = share * sum;
      }
      row.store(expert, by_logit), row.store(padded() + expert, by_scale);
    }
    if (team.lane == 0) row.store(2 * padded(), Octet{1});
  }

 private:
  // The derivative of the score's logarithm, apart from softmax's divisor.
  TWINMOE_SHARED float log_slope(float logit) const {
    if (router.scoring == Scoring::kSoftmax) return 1;
    if (router.scoring == Scoring::kSigmoid) return sigmoid(-logit);
    const float root = score_alone(router, logit);
    return logit < -20 ? 0.5f : sigmoid(logit) / (2 * root * root);
  }
};

}  // namespace twinmoe
