// A planned launch of the fused kernel.
#pragma once

#include <string>
#include <vector>

#include "expert_parallel/fused/problem.h"
#include "gemm/launches.h"
#include "tokens/to_float16.h"

namespace twinmoe::fused {

namespace forward = gemm::forward;

// What the prologue tasks do to a GEMM's inputs. The first GEMM's also pull them from their owners.
struct Prologue {
  DivideByInputScales calibration;  // if it has a target; this one is done once, at the rendezvous
  bool quantizes;                   // in place
  Float16Rows conversion;           // if it has a target
};

// One GEMM's tasks for each block of rows.
struct TaskCounts {
  unsigned prologues, tiles;
  unsigned lead;  // the blocks by which prologue tasks run ahead of tiles
};

// The rows of a prologue task: one in decode, and otherwise two for each consumer warp.
constexpr int prologue_rows(gemm::Tile tile) { return tile.decode() ? 1 : 2 * tile.warps; }

// The GEMM's work item, and what else a task needs. A prologue task has no k-blocks, and its own
// number in place of `tile_m`.
template <int Tokens>
struct TaskItem {
  forward::WorkItem tile;
  float row_weights[Tokens];
  char* outputs[Tokens];  // where each row goes
  int gemm, block;
  int answered;  // in the last item: how many of down's tiles the worker has had
};

constexpr int task_item_bytes(int tokens) {
  return sizeof(TaskItem<kMmaN>) + (tokens - kMmaN) * (sizeof(float) + sizeof(char*));
}

struct Arguments {
  forward::Arguments gemms[2];
  forward::SharedLayout layout;  // in place of theirs: both run through one pipeline
  TaskCounts tasks[2];
  Prologue prologues[2];
  FusedProblem problem;
  Grouping grouping;
};

struct Launch : gemm::Launch<Arguments> {};

std::vector<Launch> plan(const FusedProblem& problem, const gpu::Device& device);
std::string explain(const Launch& fused);
void launch(const gpu::Launcher& launcher, const Launch& fused);

}  // namespace twinmoe::fused
