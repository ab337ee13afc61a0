// The routing, sorted by expert. A slot is one of a token's top-k choices: token * top_k + choice.
// Each slot with a valid id becomes a row of both GEMMs, and each expert's rows are cut into
// blocks. With top_k = 2, three experts and blocks of at most two rows:
//
//   slot          0   1   2   3   4   5   6   7
//   token         0   0   1   1   2   2   3   3
//   id            2   0   0   1   0   9   2   1     9 is out of range
//   slot_rows     5   0   1   3   2  -1   6   4     the combine gathers by this
//
//   row           0   1   2   3   4   5   6
//   expert        0   0   0   1   1   2   2
//   row_tokens    0   1   2   1   3   0   3         the first GEMM gathers by this
//   blocks       [-----] [-] [-----] [-----]
//
// group.cu makes these arrays. A small decode batch skips that launch: the GEMMs sort it themselves
// and write only `slot_rows`; see gemm/forward/row_blocks.cuh.
#pragma once

#include "common/scalars.h"

namespace twinmoe {

// A block: consecutive rows of one expert, which a GEMM multiplies in one pass over its weights.
struct RowBlock {
  int expert, first, count;
};

struct Grouping {
  int* block_count;
  RowBlock* blocks;
  int* row_tokens;
  float* row_weights;  // the routing weights
  int* slot_rows;      // -1 where the id is out of range
  // These two are for training and LoRA, and may be null.
  int* row_slots;
  RowBlock* expert_rows;  // all of each expert's, which may be none
};

// A block has at most `capacity` rows. An expert's rows are spread evenly over the fewest blocks,
// in multiples of `step` but for the last.
struct BlockShape {
  int capacity, step;

  TWINMOE_SHARED int count(int rows) const { return ceil_div(unsigned(rows), capacity); }

  // Block `index` of those that `all` is cut into.
  TWINMOE_SHARED RowBlock cut(RowBlock all, unsigned index) const {
    const unsigned steps = ceil_div(unsigned(all.count), step), blocks = count(all.count);
    const unsigned each = steps / blocks, longer = steps % blocks;
    const int begin = (index * each + (index < longer ? index : longer)) * step;
    const int size = (each + (index < longer)) * step;
    return {all.expert, all.first + begin, size < all.count - begin ? size : all.count - begin};
  }
};

// The blocks as the GEMMs see them. A dense layer has no table: its `rows` are cut on the fly.
struct RowBlocks {
  const int* count_address;
  const RowBlock* table;
  int rows;
  BlockShape shape;

  TWINMOE_SHARED int count() const { return table ? *count_address : shape.count(rows); }

  TWINMOE_SHARED RowBlock operator[](int index) const {
    if (table) return table[index];
    const RowBlock all{0, 0, rows};
    return rows <= shape.capacity ? all : shape.cut(all, index);  // `cut` has slow divisions
  }
};

}  // namespace twinmoe
