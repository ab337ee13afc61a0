// Slots sorted by expert. Each sorted slot is a row of both GEMMs.
#pragma once

#include "formats/scalars.h"

namespace twinmoe {

// Consecutive rows of one expert that share a pass over its weights.
struct alignas(16) RowBlock {
  int expert, first, count;
};

struct Grouping {
  int* block_count;
  RowBlock* blocks;
  int* row_tokens;
  float* row_weights;
  int* slot_rows;  // -1 where the id is out of range
};

// An expert's rows are spread evenly over the fewest blocks, in the tensor core's steps of 8.
TWINMOE_SHARED int rows_per_block(int rows, int capacity) {
  return round_up(ceil_div(rows, ceil_div(rows, capacity)), 8);
}

}  // namespace twinmoe
