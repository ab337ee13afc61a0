// Turns each bfloat16 row into a float16 row and a factor, a power of two that brings it into
// float16's range. A GEMM with folded scales needs that; see gemm/forward/fold_scales.cuh. It is
// exact down to 2^-31 of a row's largest value.
#pragma once

#include "tokens/grouping.h"

namespace twinmoe {

// A row's readers are the GEMM rows that take it as input. Each gets the row's factor times its own
// routing weight in `factors`, which the epilogue then applies in place of that weight.
struct Float16Rows {
  const void* source;
  void* target;  // may be `source`
  int count, width;
  RowBlocks blocks;    // if it has a table, only the rows listed there are converted
  const int* readers;  // [count, readers_each], -1 for none; null if row i is read by row i
  int readers_each;
  const float* weights;  // may be null
  float* factors;

  TWINMOE_SHARED void note_factor(int reader, float factor) const {
    factors[reader] = weights ? factor * weights[reader] : factor;
  }
};

// For weights with zero points, the sum of each 32 converted values; see
// gemm/forward/zero_points.cuh. It is divided by 32 to stay in range, and kept as two float16
// terms.
struct GroupSums {
  static constexpr int kShift = 5;
  static constexpr int kKBlock = 128, kKBlockBytes = (kKBlock >> kShift) * 4;

  char* data;         // [rows][k_blocks][4][2], with zeros past a row's end; null for none
  unsigned k_blocks;  // of a row

  TWINMOE_SHARED char* of(unsigned row, unsigned k_block) const {
    return data + (uint64_t{row} * k_blocks + k_block) * kKBlockBytes;
  }
};

}  // namespace twinmoe
