// The router: logits, scores, and each token's top-k experts.
#pragma once

#include "common/device.h"

namespace twinmoe {

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// The codes of the experts' first matrix. A few tokens' top-k kernel brings the start of each
// chosen panel into L2, so that memory is busy while their GEMM is still waiting for the routing.
struct PanelHeads {
  const char* codes;
  unsigned panels;  // of an expert
  unsigned panel_bytes;
  unsigned head_bytes;  // 0 for no prefetch
};

struct RouteProblem {
  int tokens, hidden, experts;
  Values x, weight;
  // `bias` is added to the logits. `selection_bias` is added to the scores, but only for choosing.
  Values bias, selection_bias;  // may have no data
  int top_k;
  int groups, top_groups;  // experts are chosen only from the best `top_groups` of `groups`
  Scoring scoring;
  bool rate_by_max;  // see `BestTwo`
  bool renormalize;
  float scaling_factor;
  Values expert_scales;  // multiply the weights last, and may have no data
  // Hash routing, if `vocabulary` is not 0: a token's id looks up its experts in the table,
  // [vocabulary][top_k], and the scores only weight them.
  Values table, token_ids;
  int vocabulary;
  int32_t* ids;
  float* weights;
  float* logits;            // scratch: [tokens][parts][experts]
  unsigned* routed_tokens;  // see LayerProblem; may be null
  // A shared expert's gate is one more row of weights, which may have no data.
  Values gate;
  float *gate_logits, *gate_weights;
  // Weights that a later kernel reads. They can come into L2 while the router leaves memory idle.
  const char* ahead;
  unsigned ahead_bytes;
  PanelHeads heads;

  // How a GPU cuts K; see router/chains.cuh.
  static constexpr int kMaxParts = 8, kChains = 4, kKTile = 32;
  TWINMOE_SHARED int chain_length() const {
    return round_up(ceil_div(hidden, kMaxParts * kChains), kKTile);
  }

  // Split-K, so that a small batch fills the GPU: each logit is stored as `parts()` partial sums.
  // The longer K is, the more logits are worth that traffic.
  TWINMOE_SHARED int parts() const {
    const int width = hidden < 1024 ? 1024 : hidden > 8192 ? 8192 : hidden;
    return tokens * experts <= 128 * width ? kMaxParts : 1;
  }

  int64_t scratch_bytes() const { return sizeof(float) * parts() * tokens * experts; }
  TWINMOE_SHARED float* logits_of(int token, int part = 0) const {
    return logits + (token * parts() + part) * experts;
  }

  // For the gate's logits, which are those of a router with one expert.
  TWINMOE_SHARED RouteProblem of_gate() const {
    RouteProblem one = *this;
    one.experts = 1, one.weight = gate, one.logits = gate_logits, one.gate = {};
    return one;
  }

  // A tile past the last expert is the gate's, and starts at its row 0.
  TWINMOE_SHARED RouteProblem of_tile(int& first_expert) const {
    if (first_expert < experts) return *this;
    first_expert = 0;
    return of_gate();
  }
};

namespace cpu {
void run(const RouteProblem& problem);
}

}  // namespace twinmoe
