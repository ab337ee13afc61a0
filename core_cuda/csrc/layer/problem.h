// What a back end is asked to compute for one layer.
#pragma once

#include "common/device.h"
#include "formats/activation.h"
#include "formats/packed.h"
#include "formats/quantize_activations.h"
#include "layer/lora.h"
#include "tokens/batches.h"
#include "tokens/routing.h"

namespace twinmoe {

// An expert layer, or a dense layer, whose `up` gives y and which has no `down`. Rows find their
// experts in one of three ways:
// - `routed`: by `routing.ids`, and the results are combined into tokens.
// - in `batches`: they arrive sorted by expert, and y has a row for each.
// - neither: all take expert 0. They may have float32 routing weights.
struct LayerProblem {
  int tokens;
  Dtype dtype;  // of addend and y, and of x unless that is in FP8
  const void* x;
  const float* x_scales;  // [tokens][spans of 128], if `x_in_fp8`
  const void* addend;     // may be null
  void* y;
  Routing routing;
  Batches batches;
  float fill = 1;   // the share of the slots that is expected to have an expert
  PackedMatrix up;  // with the gate, where there is one
  PackedMatrix down;
  Activation activation;
  Quantizing quantizing;
  const float* input_scales;  // see formats/input_scales.h
  // Whether there are ids, routing weights, input scales and `x_scales`. While the scratch is being
  // sized, all pointers are null.
  bool routed, weighted, calibrated, x_in_fp8;
  bool x_quantized;      // x has been rounded as `quantizing` says, by the rank that sent it
  bool weight_inputs;    // routing weights multiply an expert's inputs, not its outputs
  bool batch_invariant;  // a token's bits must not depend on the rest of the batch
  bool unpairs;          // a dense layer's y has all its even outputs, and then the odd ones
  bool fused;            // the layer and the exchange between ranks are one kernel
  void* scratch;
  int64_t scratch_bytes;
  bool unknown_fill;  // batches without a hint run in passes; see `layer::plan_passes`
  int pass;           // which of those this is
  // It is part of a whole MoE block (router, shared expert, routed experts), whose earlier kernels
  // may still run. Of what they write it needs only the routing and the addend. `routed_tokens`
  // then counts the tokens that the router has finished.
  bool in_block;
  const unsigned* routed_tokens;
  // Whether each slot's values before the activation are stored, as training and LoRA need.
  bool saves;
  void* preactivations;
  Lora lora;

  int slots() const { return tokens * routing.top_k; }
  int likely_slots() const { return std::ceil(slots() * fill); }
  int hidden() const { return up.columns; }
  int intermediate() const { return down.columns; }
  bool dense() const { return down.rows == 0; }
  const PackedMatrix& last() const { return dense() ? up : down; }
  bool batched() const { return batches.experts > 0; }
  bool grouped() const { return routed || batched(); }
  // The most rows of one expert, unless a token names it twice.
  int most_rows() const { return batched() ? batches.capacity : tokens; }
};

namespace cpu {
void run(const LayerProblem& problem);
}

}  // namespace twinmoe
