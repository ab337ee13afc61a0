// The steps of LoRA's forward pass, and of every backward pass. Those take their arrays from
// `scratch`, which then tells how much they need.
#pragma once

#include "common/scratch.h"
#include "layer/problem.h"
#include "layer/steps.h"
#include "layer/workspace.h"

namespace twinmoe::layer {

// These follow the two GEMMs of `StageOrder`. The first makes down's inputs from the saved values,
// and the second adds to down's outputs.
Steps adapt_up(const LayerProblem& problem, const Workspace& workspace, RowBlocks blocks);
Steps adapt_down(const LayerProblem& problem, const Workspace& workspace, RowBlocks blocks);

struct LayerGradient {
  // As it ran, but that `y` is the gradient that arrives, and `addend` is added to that of x. It
  // needs `x` only with LoRA or `weight_inputs`.
  LayerProblem layer;
  void* dx;
  Values weights_gradient;
  Adapter up_gradient, down_gradient;
  // For a dense layer whose outputs were put in checkpoint order.
  bool shuffled;
  Channels outputs;
};

Steps backward(const LayerGradient& gradient, Scratch& scratch);

struct RouteGradient {
  RouteProblem router;  // with the `ids` that it chose
  const float* weights_gradient;
  const void* addend;  // added to the gradient of x; may be null
  void* dx;
  bool has_bias, has_scales, of_parameters;
  Values weight, bias, expert_scales;  // their gradients, if `of_parameters`
};

Steps backward(const RouteGradient& gradient, Scratch& scratch);

}  // namespace twinmoe::layer
