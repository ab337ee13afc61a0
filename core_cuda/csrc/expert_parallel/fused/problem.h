// A rank's part of the fused layer, once its own tokens are staged.
#pragma once

#include "expert_parallel/lock.h"
#include "layer/problem.h"
#include "tokens/combine.h"

namespace twinmoe {

// The GPU's counters, which are all zero when its workers start.
struct TaskQueue {
  int next;
  alignas(128) int answered;  // warps' shares of down's tiles
};

// The scratch beside the layer's own.
struct FusedScratch : Scratch {
  int* counts;        // of the own slots, for each expert of any rank
  int* answer_rows;   // of each own slot
  int* span_counts;   // see ScatterShape
  uint16_t* inputs;   // a row for each slot that arrives
  int* first_rows;    // of each expert
  char** outputs[2];  // where each GEMM stores each row
  Election* election;
  TaskQueue* queue;
  unsigned* progress;  // of each block of rows

  FusedScratch() = default;

  FusedScratch(void* scratch, const BufferShape& shape, int64_t span_bytes) : Scratch{scratch} {
    const int64_t own = int64_t{shape.max_tokens} * shape.top_k, rows = shape.world * own;
    take(counts, shape.world * shape.experts_each);
    take(answer_rows, own);
    take(span_counts, span_bytes / sizeof(int));
    take(inputs, rows * shape.hidden);
    take(first_rows, shape.experts_each);
    for (char**& table : outputs) take(table, rows);
    take(election, 1);
    take(queue, 1);
    take(progress, rows / 8 + shape.experts_each);  // a block has room for 8 rows at least
  }
};

struct FusedProblem {
  LayerProblem layer;  // on the rows that arrive, in ragged batches whose counts it lacks
  Buffer buffer;
  FusedScratch scratch;
  TokenSum sum;
  const int* claimed_rank;  // this and the next: see Handshake
  bool final;
  int sms;  // that it may take, or 0 for all

  // The own slots, as a batch for each expert of any rank.
  TWINMOE_SHARED Batches own_batches() const {
    const BufferShape& shape = buffer.shape;
    return {{scratch.counts, Dtype::kInt32},
            shape.world * shape.experts_each,
            shape.max_tokens * shape.top_k,
            /*ragged=*/true};
  }

  // A GPU sums each token in slices, which are the pieces that warps take.
  TWINMOE_SHARED unsigned slices() const { return ceil_div(sum.hidden, kLanes * kSumWidth); }
  TWINMOE_SHARED unsigned pieces() const { return sum.tokens * slices(); }

  TWINMOE_SHARED void offer(RowBlock batch) const {
    const int each = buffer.shape.experts_each;
    buffer.offer(batch.expert / each, buffer.rank, batch.expert % each) = {batch.first,
                                                                           batch.count};
  }

  TWINMOE_SHARED Offer offer_of(int sender, int expert) const {
    return buffer.offer(buffer.rank, sender, expert);
  }
};

namespace cpu {
void run(const FusedProblem& problem);
}

}  // namespace twinmoe
