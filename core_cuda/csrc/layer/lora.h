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

  RowView ranked_of(const Adapter& adapter, const int* row_slots) const {
    const RowView both{{ranked, Dtype::kBfloat16}, rank(), row_slots};
    return both.columns(&adapter == &up ? 0 : up.rank(), adapter.rank());
  }
};

}  // namespace twinmoe
