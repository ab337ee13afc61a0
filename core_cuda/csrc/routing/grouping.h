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

// The blocks as the GEMMs see them. Without routing they need no table.
struct RowBlocks {
  const int* count_address;
  const RowBlock* table;
  int rows, block_rows;  // where `table` is null

  TWINMOE_SHARED int count() const { return table ? *count_address : ceil_div(rows, block_rows); }

  TWINMOE_SHARED RowBlock operator[](int index) const {
    if (table) return table[index];
    const int first = index * block_rows;
    return {0, first, rows - first < block_rows ? rows - first : block_rows};
  }
};

}  // namespace twinmoe
