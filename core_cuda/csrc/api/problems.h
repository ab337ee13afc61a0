// What each back end is asked to compute.
#pragma once

#include <algorithm>
#include <variant>

#include "formats/activation.h"
#include "formats/repack.h"
#include "quant/input_scales.h"
#include "quant/weights.h"
#include "routing/batches.h"
#include "routing/routing.h"

namespace twinmoe {

constexpr char kScratchTooSmall[] = "the scratch is too small; was this traced by another release?";
constexpr char kFormatNotBuilt[] =
    "twinmoe was built without this weight format; see TWINMOE_FORMATS";

// How activations are quantized: by one of the recipes in quant/activations.h, or not at all.
enum class Quantizing { kNone, kFp8, kNvfp4 };

// The expert layer, or a dense layer, whose `up` gives y and which has no `down`. Its rows are
// `routed`, or come in `batches`, or else all take expert 0. Rows of the last kind may have
// float32 weights, with room after them to read a tile's worth.
struct LayerProblem {
  int tokens;
  Dtype dtype;  // of x, addend and y
  const void* x;
  const void* addend;  // may be null
  void* y;
  Routing routing;
  Batches batches;
  float fill = 1;   // the share of the slots that is expected to have an expert
  PackedMatrix up;  // with the gate, where there is one
  PackedMatrix down;
  Activation activation;
  Quantizing quantizing;
  const float* input_scales;          // see quant/input_scales.h
  bool routed, weighted, calibrated;  // which the null pointers of a dry run do not show
  bool x_quantized;                   // already, by another rank
  bool weight_inputs;
  bool batch_invariant;
  bool fused;  // into one kernel with the exchange between ranks
  void* scratch;
  int64_t scratch_bytes;
  bool unknown_fill;  // of batches, which then run in passes; see marlin/passes.h
  int pass;
  // It follows earlier parts of a block, which may still run. Of what they write it needs only the
  // routing and the addend. `routed_tokens` then counts the tokens that the router has finished.
  bool in_block;
  const unsigned* routed_tokens;

  int slots() const { return tokens * routing.top_k; }
  int likely_slots() const { return std::ceil(slots() * fill); }
  int hidden() const { return up.columns; }
  int intermediate() const { return down.columns; }
  bool dense() const { return down.rows == 0; }
  bool batched() const { return batches.experts > 0; }
  bool grouped() const { return routed || batched(); }
  // Of one expert, unless ids repeat.
  int most_rows() const { return batched() ? batches.capacity : tokens; }
};

// y = each token's rows, summed in the order of its slots, and then the addend.
struct TokenSum {
  const int* slot_rows;
  const void* rows;
  const void* addend;  // may be null
  void* y;
  int tokens, top_k, hidden;
  int row_count;   // a slot whose row is out of range adds nothing
  Values weights;  // may have no data
  Dtype dtype;
  const uint8_t* padding = nullptr;  // the tokens that take no addend
  bool skips_empty = false;          // whether a token without rows is left unspecified

  TWINMOE_SHARED bool is_padding(int token) const { return padding && padding[token]; }
};

struct RouteProblem {
  int tokens, hidden, experts;
  Values x, weight;
  Values bias, selection_bias;  // may have no data
  int top_k, groups, top_groups;
  bool softmax, rate_by_max, renormalize;
  float scaling_factor;
  int32_t* ids;
  float* weights;
  float* logits;            // scratch
  unsigned* routed_tokens;  // see LayerProblem; may be null
  // A shared expert's gate is one more row of weights, which may have no data.
  Values gate;
  float *gate_logits, *gate_weights;
  // Weights that a later kernel reads. They can come into L2 while the router leaves memory idle.
  const char* ahead;
  unsigned ahead_bytes;

  // For a small batch to occupy a GPU, thread blocks sum parts of a logit.
  static constexpr int kMaxParts = 8;
  TWINMOE_SHARED int parts() const { return tokens * experts <= 1 << 17 ? kMaxParts : 1; }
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
};

// Calls `element` with every index below `count`.
struct ElementwiseProblem {
  int64_t count;
  std::variant<PackCodes<4>, PackCodes<8>, PackCodes<16>, PackCodes<32>, PackScales<uint8_t>,
               PackScales<uint16_t>, PackScales<uint32_t>, Dequantize<Int4>, Dequantize<Int4Asym>,
               Dequantize<Int8>, Dequantize<Int8Asym>, Dequantize<Fp8>, Dequantize<Nvfp4>,
               Dequantize<Mxfp4>, Dequantize<Unquantized<Bfloat16>>,
               Dequantize<Unquantized<Float16>>, Dequantize<Unquantized<float>>, GroupMagnitudes,
               BlockMagnitudes, Quantize<Int4>, Quantize<Int4Asym>, Quantize<Int8>,
               Quantize<Int8Asym>, Quantize<Fp8>, Quantize<Nvfp4>, Quantize<Mxfp4>,
               DivideByInputScales>
      element;
};

namespace cpu {
void run(const LayerProblem& problem);
void run(const TokenSum& problem);
void run(const RouteProblem& problem);
void run(const ElementwiseProblem& problem);
}  // namespace cpu

namespace gpu {
struct Stream {
  int device;
  void* handle;
};

void run(const LayerProblem& problem, Stream stream);
void run(const TokenSum& problem, Stream stream);
void run(const RouteProblem& problem, Stream stream);
void run(const ElementwiseProblem& problem, Stream stream);
}  // namespace gpu

}  // namespace twinmoe
