// LoRA on the experts: a projection's weight counts as W + scale * B A.
#pragma once

#include "gemm/plain/problem.h"

namespace twinmoe {

struct Adapter {
  gemm::Factor a, b;

  int rank() const { return a.rank(); }  // 0 without one
};

struct Lora {
  Adapter up, down;  // the first with the gate's, where there is one
  float scale;
  // bfloat16 [slots][up's rank + down's]: each projection's inputs times A, the scale and any
  // routing weight that applies. The forward pass writes them, and the backward pass reads them.
  void* ranked;

  int rank() const { return up.rank() + down.rank(); }

  // With room in `scratch` for the factors that need a `gemm::FactorCopy`.
  Lora as_loadable(Scratch& scratch, int experts) const {
    Lora loadable = *this;
    for (gemm::Factor* factor :
         {&loadable.up.a, &loadable.up.b, &loadable.down.a, &loadable.down.b})
      *factor = factor->as_loadable(scratch, experts);
    return loadable;
  }

  RowView ranked_of(const Adapter& adapter, const int* row_slots) const {
    const RowView both{{ranked, Dtype::kBfloat16}, rank(), row_slots};
    return both.columns(&adapter == &up ? 0 : up.rank(), adapter.rank());
  }
};

}  // namespace twinmoe
