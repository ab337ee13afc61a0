// The parts of a block, as the ops of layer_ops.cpp run them alone.
#pragma once

#include "api/ops.h"

namespace twinmoe::ops {

// A layer's arrays that have a row for each token.
struct Tokens {
  Array x, y, addend, ids, weights;

  static Tokens read(const Call& call) {
    return {call.array("x"), call.array("y"), call.optional_array("addend"),
            call.optional_array("ids"), call.optional_array("weights")};
  }
};

// `read_experts`, with `x_scales`, `dtype` and `_ops.layer.Hints`.
LayerProblem read_layer(const Call& call);
void read_expert_map(const Call& call, LayerProblem& problem);

RouteProblem read_router(const Call& call);
RouteProblem read_scoring(const Call& call);  // only what turns logits into routing weights

// `moe_batched`, for a `problem` from `read_layer`.
void run_batches(const Call& call, Runner& run, LayerProblem problem);

// These fill in the tokens, which `problem` lacks, and run them in passes, on the scratch from byte
// `scratch` on.
void run_layer(const Call& call, Runner& run, LayerProblem problem, const Tokens& tokens,
               int64_t scratch = 0);
void run_router(Runner& run, RouteProblem problem, const Array& weight, const Tokens& tokens,
                int64_t scratch = 0);

}  // namespace twinmoe::ops
