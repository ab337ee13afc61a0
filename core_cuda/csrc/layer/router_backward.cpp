// The router's backward pass. It computes the logits again, so only x and the ids are saved.
#include "layer/training.h"

namespace twinmoe::layer {
namespace {

// The tokens are summed in parts, or a few thread blocks would have all the work.
constexpr int kMaxParts = 16, kMinPartRows = 512;

gemm::Factor as_factor(Values matrix, int rows, int columns) {
  return {{matrix.data}, {rows}, matrix.dtype, /*is_b=*/false, {columns}, columns};
}

// target = left^T x right, for the first `rows` columns of `left`.
void sum_over_tokens(int tokens, const RowView& left, const RowView& right, int rows,
                     const RowView& target, Scratch& scratch, Steps& steps) {
  const BlockShape shape{std::max(ceil_div(tokens, kMaxParts), kMinPartRows), 1};
  const int parts = shape.count(tokens);
  float* sums;
  scratch.take(sums, int64_t{parts} * rows * target.width);
  const Values all{sums, Dtype::kFloat32};
  steps.add(gemm::FactorGradient{
      {nullptr, nullptr, tokens, shape}, parts, left, right, as_factor(all, rows, target.width)});
  steps.for_each_row(rows, SumParts{{all, target.width}, target, parts, rows});
}

}  // namespace

Steps backward(const RouteGradient& gradient, Scratch& scratch) {
  const RouteProblem& router = gradient.router;
  const int tokens = router.tokens, hidden = router.hidden,
            padded = round_up(router.experts, kOctet);
  const BlockShape shape{gemm::kToRank.m, 1};
  const RowBlocks blocks{nullptr, nullptr, tokens, shape};
  const RowView x{router.x, hidden};
  Steps steps;
  const auto load_weight = [&](bool remainder) {
    const gemm::Factor given = as_factor(router.weight, router.experts, hidden);
    const gemm::Factor loadable = given.as_loadable(scratch, 1);
    if (!given.loadable())
      steps.add(gemm::FactorCopy{{nullptr, nullptr, 1, shape}, 1, given, loadable, remainder});
    return loadable;
  };
  const gemm::Factor weight = load_weight(/*remainder=*/false);

  // Scores are too sensitive for operands rounded to bfloat16, so what that drops has terms too.
  const gemm::FactorProduct product{blocks, shape.count(tokens), x,
                                    weight, /*transposed=*/true, {}};
  std::vector terms{product};
  if (router.x.dtype != Dtype::kBfloat16) terms.emplace_back(product).remainder = true;
  if (router.weight.dtype != Dtype::kBfloat16)
    terms.emplace_back(product).factor = load_weight(/*remainder=*/true);
  RowView logits{{nullptr, Dtype::kFloat32}, int(terms.size()) * padded};
  RowView rows{{nullptr, Dtype::kBfloat16}, 2 * padded + kOctet};
  for (RowView* array : {&logits, &rows}) {
    char* data;
    scratch.take(data, int64_t{tokens} * array->width * array->values.element_bytes());
    array->values.data = data;
  }

  for (int term = 0; term < int(terms.size()); ++term) {
    terms[term].output = logits.columns(term * padded, padded);
    steps.add(terms[term]);
  }
  steps.for_each_row(
      tokens, LogitsGradient{router, gradient.weights_gradient, logits, int(terms.size()), rows});
  const RowView by_logit = rows.columns(0, padded), ones = rows.columns(2 * padded, kOctet);
  steps.add(gemm::FactorProduct{blocks,
                                shape.count(tokens),
                                by_logit,
                                weight,
                                /*transposed=*/false,
                                {{gradient.dx, router.x.dtype}, hidden},
                                gradient.addend});
  if (!gradient.of_parameters) return steps;

  sum_over_tokens(tokens, by_logit, x, router.experts, {gradient.weight, hidden}, scratch, steps);
  if (gradient.has_bias)
    sum_over_tokens(tokens, ones, by_logit, 1, {gradient.bias, router.experts}, scratch, steps);
  if (gradient.has_scales) {
    const RowView target{gradient.expert_scales, router.experts};
    sum_over_tokens(tokens, ones, rows.columns(padded, padded), 1, target, scratch, steps);
  }
  return steps;
}

}  // namespace twinmoe::layer
