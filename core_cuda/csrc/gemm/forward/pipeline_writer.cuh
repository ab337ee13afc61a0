// The producer's side of the pipeline: it writes work items and fills stages, for whichever tiles
// it is given. The fused expert-parallel kernel shares it.
#pragma once

#include "gemm/forward/loads.cuh"
#include "gemm/forward/scheduler.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx, class Blocks>
__device__ __forceinline__ void write_work_item(const Ctx& context, const Blocks& blocks,
                                                WorkItem& item, RowBlock block,
                                                const TileRun& run) {
  const unsigned thread = Ctx::producer_thread();
  if (thread == 0) {
    item.block = block;
    item.tile_m = run.tile_m;
    item.k_blocks = (run.k_end - run.k_begin) * Ctx::kKBlocks;
    // A k-block of padding alone would rescale the accumulators, and so change bits between tiles.
    if (Ctx::kKBlocks > 1 &&
        run.k_end * Ctx::kAtoms - Ctx::kKBlockAtoms >= context.matrix().atoms()) {
      --item.k_blocks;
    }
    item.sharers = run.sharers;
  }
#pragma unroll
  for (int first = 0; first < Ctx::kTokens; first += Ctx::kProducerThreads) {
    const int token = first + thread;
    if (token >= block.count) break;
    if (context.projection.row_weights) {
      blocks.copy_row_weight(block, token, item.row_weights() + token);
    } else {
      item.row_weights()[token] = 1;
    }
  }
  copy_global_scales(context, item, block.expert, thread);
  __syncwarp();  // so that one lane's arrival on `full` releases the whole warp's stores
}

template <class Ctx>
struct PipelineWriter {
  PipelineState state;
  int item = 0;        // the next in the ring of work items
  int prefetched = 0;  // stages whose weights are on their way already

  // The opposite phase passes at once while a stage has never been used.
  __device__ __forceinline__ void acquire_stage(const Ctx& context) const {
    ptx::wait(context.empty(state.stage), state.phase ^ 1);
    // The consumers read the stage with ordinary loads, and TMA overwrites it as the async proxy.
    // PTX orders the two only if a proxy fence lies on the path between them, and the barrier is
    // none. Here one fence serves all the consumers.
    ptx::fence_proxy_async();
  }

  // Call `acquire_stage` and write the work item first. `count` is the block's rows.
  __device__ __forceinline__ void load_tile(const Ctx& context, const WeightLoader<Ctx>& weights,
                                            const InputLoader<Ctx>& inputs, const TileRun& run,
                                            int count) {
    item = context.next_item(item);
#pragma unroll 1
    for (int k_tile = run.k_begin + context.split;;) {
      if (prefetched > 0) [[unlikely]] {
        --prefetched;
      } else if (k_tile == context.arguments.partial_k_tile) [[unlikely]] {
        weights.load_partial(k_tile, state.stage);
      } else {
        weights.load(k_tile, state.stage);
      }
      inputs.load(k_tile, state.stage, count);
      ptx::cp_async_arrive(context.full(state.stage));
      state.advance(context.layout().stages);
      if ((k_tile += context.splits()) >= run.k_end) return;
      acquire_stage(context);
    }
  }

  // Likewise for a work item without k-tiles, which travels with an empty stage.
  __device__ __forceinline__ void send_bare_item(const Ctx& context) {
    if (context.lane == 0) ptx::arrive(context.full(state.stage));
    ptx::cp_async_arrive(context.full(state.stage));
    item = context.next_item(item);
    state.advance(context.layout().stages);
  }

  // Tells the consumers that no tile follows.
  __device__ __forceinline__ void finish(const Ctx& context) {
    acquire_stage(context);
    if (Ctx::producer_thread() == 0) context.work_item(item).block.count = 0;
    send_bare_item(context);
  }
};

}  // namespace twinmoe::gemm::forward
