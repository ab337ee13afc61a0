// What each back end is asked to compute.
#pragma once

#include <variant>

#include "formats/repack.h"
#include "quant/int4.h"

namespace twinmoe {

// A slot is one of a token's top_k choices.
struct Routing {
  Values ids, weights;  // [tokens, top_k]; without data, one slot each: expert 0 at weight 1
  int experts, top_k;

  // -1 for an id that is out of range.
  TWINMOE_SHARED int expert(int slot) const {
    const int64_t id = ids.data ? ids.integer(slot) : 0;
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }

  TWINMOE_SHARED float weight(int slot) const { return weights.data ? weights.real(slot) : 1; }
};

struct MoeProblem {
  int tokens;
  Dtype dtype;  // of x, addend and y
  const void* x;
  const void* addend;  // may be null
  void* y;
  Routing routing;
  PackedMatrix gate_up, down;
  bool batch_invariant;
  void* scratch;

  int slots() const { return tokens * routing.top_k; }
  int hidden() const { return down.rows; }
  int intermediate() const { return down.columns; }
};

struct RouteProblem {
  int tokens, hidden, experts;
  Values x, weight;
  Values selection_bias;  // may have no data
  int top_k, groups, top_groups;
  bool softmax, renormalize;
  float scaling_factor;
  int32_t* ids;
  float* weights;
  float* logits;  // scratch, [tokens, experts]
};

// Calls `element` with every index below `count`.
struct ElementwiseProblem {
  int64_t count;
  std::variant<PackCodes<Int4>, PackCodes<Unquantized<Bfloat16>>, PackCodes<Unquantized<Float16>>,
               PackCodes<Unquantized<float>>, PackScales<uint16_t>, PackScales<uint32_t>,
               Dequantize<Int4>, Dequantize<Unquantized<Bfloat16>>,
               Dequantize<Unquantized<Float16>>, Dequantize<Unquantized<float>>,
               QuantizeInt4<Bfloat16>, QuantizeInt4<Float16>>
      element;
};

namespace cpu {
void run(const MoeProblem& problem);
void run(const RouteProblem& problem);
void run(const ElementwiseProblem& problem);
}  // namespace cpu

namespace gpu {
struct Stream {
  int device;
  void* handle;
};

void run(const MoeProblem& problem, Stream stream);
void run(const RouteProblem& problem, Stream stream);
void run(const ElementwiseProblem& problem, Stream stream);
}  // namespace gpu

}  // namespace twinmoe
