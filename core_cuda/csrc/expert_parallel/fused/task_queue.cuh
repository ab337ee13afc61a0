// The producer warps of the fused kernel. They take task numbers from one atomic counter, wait
// until each task's inputs are ready, and pass it down their pipeline.
//
// A task depends only on earlier numbers. Those belong to workers that are running, and finish
// theirs in order. So the kernel cannot deadlock, however few of its thread blocks the GPU has room
// for.
#pragma once

#include "common/progress.cuh"
#include "expert_parallel/fused/context.cuh"
#include "gemm/forward/pipeline_writer.cuh"
#include "gemm/forward/row_blocks.cuh"

namespace twinmoe::fused {

struct Task {
  int block, index;
  bool prologue;
};

// First the prologues of the leading blocks, then each later block's with the tiles of an earlier
// one, and then the remaining tiles. So some tokens arrive while others are being multiplied.
__device__ __forceinline__ Task locate(const TaskCounts& counts, unsigned blocks, unsigned number) {
  const unsigned lead = min(counts.lead, blocks), each = counts.prologues + counts.tiles;
  if (number < lead * counts.prologues)
    return {int(number / counts.prologues), int(number % counts.prologues), true};
  number -= lead * counts.prologues;
  if (number < (blocks - lead) * each) {
    const unsigned round = number / each, index = number % each;
    if (index < counts.prologues) return {int(round + lead), int(index), true};
    return {int(round), int(index - counts.prologues), false};
  }
  number -= (blocks - lead) * counts.prologues;
  return {int(number / counts.tiles), int(number % counts.tiles), false};
}

template <class Ctx>
__device__ __forceinline__ unsigned take_task_number(const Ctx& worker) {
  int number = 0;
  if (Ctx::producer_thread() == 0) number = atomicAdd(&worker.problem().scratch.queue->next, 1);
  if constexpr (Ctx::kProducerWarps > 1) {
    int& shown = *reinterpret_cast<int*>(worker.shared + worker.layout().tables);
    ptx::named_barrier<forward::kProducers>(Ctx::kProducerThreads);
    if (Ctx::producer_thread() == 0) shown = number;
    ptx::named_barrier<forward::kProducers>(Ctx::kProducerThreads);
    number = shown;
  }
  return uniform(number);
}

template <class Ctx>
__device__ __forceinline__ void produce_task(const Ctx& context, int gemm, Task task,
                                             forward::PipelineWriter<Ctx>& writer) {
  const Arguments& arguments = context.fused;
  const FusedScratch& scratch = arguments.problem.scratch;
  const forward::ListedBlocks blocks(context.projection);
  const RowBlock block = blocks.open(task.block, false);
  const int prologues = ceil_div(unsigned(block.count), Ctx::kPrologueRows);
  if (task.prologue && task.index >= prologues) return;

  const unsigned before = (gemm ? prologues + arguments.tasks[0].tiles : 0) +
                          (!task.prologue && arguments.tasks[gemm].prologues ? prologues : 0);
  const forward::WeightLoader<Ctx> weights(context, block, task.index);
  await_progress(scratch.progress[task.block], before * Ctx::kWarps, [&] {
    if (!task.prologue) weights.prefetch();
  });

  writer.acquire_stage(context);
  typename Ctx::Item& item = context.task(writer.item);
  if (Ctx::producer_thread() == 0) item.gemm = gemm, item.block = task.block;
  const forward::TileRun run{
      task.block, task.index, 0, task.prologue ? 0 : context.arguments.k_tiles, {}};
  forward::write_work_item(context, blocks, item.tile, block, run);
  if (task.prologue) return writer.send_bare_item(context);
#pragma unroll 1
  for (int token = Ctx::producer_thread(); token < block.count; token += Ctx::kProducerThreads)
    ptx::cp_async_value(&item.outputs[token], scratch.outputs[gemm] + block.first + token);
  const forward::InputLoader<Ctx> inputs(context, blocks, block);
  writer.load_tile(context, weights, inputs, run, block.count);
}

template <class Ctx>
__device__ __forceinline__ void produce_tasks(const Ctx& worker) {
  forward::PipelineWriter<Ctx> writer;
  int answered = 0;
  for (;;) {
    const TaskCounts* const tasks = worker.fused.tasks;
    const unsigned blocks = uniform(*worker.fused.grouping.block_count);
    const unsigned first_gemm = blocks * (tasks[0].prologues + tasks[0].tiles);
    const unsigned number = take_task_number(worker);
    if (number >= first_gemm + blocks * (tasks[1].prologues + tasks[1].tiles)) break;
    const int gemm = number >= first_gemm;
    const Task task = locate(tasks[gemm], blocks, number - gemm * first_gemm);
    produce_task(Ctx(worker, gemm), gemm, task, writer);
    answered += gemm && !task.prologue;
  }
  writer.acquire_stage(worker);
  if (Ctx::producer_thread() == 0) worker.task(writer.item).answered = answered;
  writer.finish(worker);
}

}  // namespace twinmoe::fused
