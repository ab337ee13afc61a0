// One grouped GEMM of the layer, as every back end takes it.
#pragma once

#include "formats/activation.h"
#include "formats/input_scales.h"
#include "formats/quantize_activations.h"
#include "tokens/grouping.h"

namespace twinmoe::gemm {

// output = activation((input x matrix^T + bias) * row weight), for each block of one expert's rows.
struct Projection {
  PackedMatrix matrix;
  RowBlocks blocks;
  const void* input;
  const int* input_rows;  // which row of `input` each row reads; null for its own
  void* output;
  const float* row_weights;  // the routing weight of each row; null for none
  bool weight_inputs;        // the weight then leaves the bias alone
  Activation activation;     // a gated one halves the width of a paired matrix
  // If set, the epilogue quantizes the output for the next GEMM.
  Quantizing quantizing = Quantizing::kNone;
  GlobalScale output_scale = {};
  bool span_scales = false;  // inputs for the FP8 tensor cores have a scale for each 128 values
  bool gathers = false;      // the input is one token, which the GEMM puts in act-order itself
  bool unpairs = false;      // a row of `preactivations` has all the gate's values, and then up's
  // If set, the epilogue also stores the values before the activation, [slots][stack][rows].
  // `output` may then be null.
  void* preactivations = nullptr;
  const int* row_slots = nullptr;  // the slot of each row; null for its own
  float saved_limit = INFINITY;

  // What a clamp cuts off has no gradient. Narrowing could move it back within the limit, so it is
  // saved as infinite.
  TWINMOE_SHARED float to_save(float value, int output) const {
    const bool is_up = matrix.paired ? output % 2 : matrix.part;
    return (is_up ? fabsf(value) : value) > saved_limit ? value * INFINITY : value;
  }

  // Gate and up with different act-orders cannot share a GEMM. The gate's then runs first, and up's
  // epilogue reads the gate from `output` and overwrites it.
  TWINMOE_SHARED bool finds_gate() const { return activation.gated() && !matrix.paired; }

  // Whether the epilogue only scales, or is SwiGLU's: no bias, no clamp, and no other activation.
  TWINMOE_SHARED bool plain() const {
    const bool swiglu = activation.kind == Activation::Kind::kSigmoid && matrix.paired;
    return (swiglu || activation.kind == Activation::Kind::kNone) && !matrix.biased &&
           activation.limit == INFINITY;
  }
};

}  // namespace twinmoe::gemm
