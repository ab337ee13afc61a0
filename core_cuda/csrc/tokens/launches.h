// Planned launches of the kernels around the GEMMs. layer/plan_tokens.cpp sizes them.
#pragma once

#include "common/pdl.h"
#include "formats/packed.h"
#include "tokens/combine.h"
#include "tokens/rows.h"
#include "tokens/to_float16.h"

namespace twinmoe::gpu {

// Stream-K's arrival counters. A layer's first kernel clears them, since scratch arrives dirty.
struct Counters {
  int* values;
  int count;
};

// Clears the counters where no grouping kernel runs to do it.
struct ClearLaunch {
  static constexpr char kName[] = "clear";
  static constexpr int kThreads = 128;  // few enough to share an SM with the GEMM

  LaunchConfig config;
  Counters counters;
};

struct GroupArguments {
  Routing routing;
  int slots;
  BlockShape shape;
  Grouping grouping;
  Counters counters;
};

// Sorts the slots by expert, and lists their blocks.
struct GroupLaunch {
  static constexpr char kName[] = "group";
  static constexpr int kThreads = 1024;

  LaunchConfig config;
  GroupArguments arguments;
  int span;  // slots that a thread block places
};

// A layer whose load is unknown is planned once for each tile size, and only one of these passes
// gets blocks. See `layer::plan_passes`.
struct Passes {
  int count;
  GroupArguments each[Batches::kMaxPasses];
  int most_rows[Batches::kMaxPasses];  // the first pass that admits the total of rows runs
};

// Lists the blocks of rows that arrive sorted, and copies their routing weights unless the GEMMs
// read those in place.
struct ListBatchesLaunch {
  static constexpr char kName[] = "list_batches";
  static constexpr int kThreads = 512;

  LaunchConfig config;
  Passes passes;
  Batches batches;
};

struct Reordering {
  PackedMatrix matrix;
  int code_bits;
  Routing routing;
  const void* input;
  void* output;  // [parts][slots][columns]
  int slots;
  int parts;  // 2 to permute for both matrices of a stack at once, else 1
  // Whether to overlap the previous kernel. That one must have waited for all earlier work, and
  // touch neither `input` nor `output`.
  bool beside_previous;
};

// Permutes each slot's inputs for act-order.
struct ReorderLaunch {
  static constexpr char kName[] = "reorder";
  static constexpr int kSlotThreads = 128, kTokenThreads = 256;

  LaunchConfig config;
  Reordering job;
  bool by_slot;  // whether a thread block takes a slot, or else a token

  Pdl::Wait wait() const { return job.beside_previous ? Pdl::kAtEnd : Pdl::kForAll; }
};

struct ToFloat16Launch {
  static constexpr char kName[] = "to_float16";
  static constexpr int kThreads = 128;  // for a row

  LaunchConfig config;
  Float16Rows rows;
  GroupSums sums;
  bool short_rows;  // at most two 16-byte vectors for each thread
};

// A pass over rows, for `count` batches from `first` on.
struct RowsLaunch {
  static constexpr char kName[] = "rows";
  static constexpr int kWarps = 8, kMaxBatches = 4096;
  static constexpr int kHeldChunks = 4;  // that a thread keeps of a row with a single scale

  // A batch, in shared memory.
  struct Entry {
    int first, count;
    int end;  // the turns of this batch and all before it; see rows.cu
  };

  // A scale for a whole row needs more registers than four thread blocks would leave.
  static constexpr int blocks_per_sm(bool whole_rows) { return whole_rows ? 3 : 4; }
  static int shared_bytes(int batches) {
    return 2 * kWarps * sizeof(int) + batches * sizeof(Entry);
  }

  LaunchConfig config;
  RowProblem problem;
  int first, count;
  // For a row: one for each chunk, rounded up to whole groups. A row with a single scale has a warp
  // or a thread block.
  int lanes;

  Pdl::Wait wait() const { return problem.shape.beside ? Pdl::kAtEnd : Pdl::kForAll; }
};

struct CombineLaunch {
  static constexpr char kName[] = "combine";
  static constexpr int kThreads = 128;
  static constexpr int kLineBytes = 128;  // of L2

  LaunchConfig config;
  TokenSum sum;
  int vectors;            // of 16 bytes, for each thread: 1, 2 or 8
  bool early;             // the previous kernel does not write `slot_rows`
  bool discards = false;  // the rows are scratch, in whole cache lines, and dead after this

  Pdl::Wait wait() const { return early ? Pdl::kForInputs : Pdl::kForAll; }
};

void launch(const Launcher& launcher, const ClearLaunch& clear);
void launch(const Launcher& launcher, const GroupLaunch& group);
void launch(const Launcher& launcher, const ListBatchesLaunch& list);
void launch(const Launcher& launcher, const ReorderLaunch& reorder);
void launch(const Launcher& launcher, const ToFloat16Launch& convert);
void launch(const Launcher& launcher, const RowsLaunch& rows);
void launch(const Launcher& launcher, const CombineLaunch& combine);

}  // namespace twinmoe::gpu
