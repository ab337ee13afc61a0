// One rank's whole layer in one kernel. handshake.h has the protocol between the ranks.
//
//   rendezvous.cuh   one thread block meets the other ranks, and lists the blocks of rows they
//   offer task_queue.cuh   each worker's producer warps take tasks, and its consumer warps run
//   them:
//
//       prologue tasks  ->  tiles of gate and up  ->  prologue tasks, if any  ->  tiles of down
//       pull the rows                                 quantize or convert         store to the
//       owners
//
//                    Every block of rows goes through these, and one counter says how far it is.
//   below            the last warp tells the other ranks, and each token's answers are summed
//
// Only the rendezvous and the sums wait for other ranks. Neither holds up one of the GEMM's
// mbarriers, whose waits trap too soon for a late rank.
#pragma once

#include "expert_parallel/fused/prologue.cuh"
#include "expert_parallel/fused/rendezvous.cuh"
#include "expert_parallel/fused/task_queue.cuh"
#include "gemm/forward/kernel.cuh"
#include "tokens/combine.cuh"

namespace twinmoe::fused {

// Returns how many of down's tiles the worker has had.
template <class Ctx>
__device__ __forceinline__ int consume_tasks(const Ctx& worker) {
  forward::PipelineState state;
  for (int index = 0;; index = worker.next_item(index)) {
    ptx::wait(worker.full(state.stage), state.phase);
    typename Ctx::Item& item = worker.task(index);
    const int count = uniform(item.tile.block.count);
    if (count == 0) return uniform(item.answered);
    const int gemm = uniform(item.gemm), k_blocks = uniform(item.tile.k_blocks);
    Ctx context(worker, gemm);
    context.lane = ptx::read_lane();  // see forward::consume
    if (k_blocks == 0) {
      worker.release_stage(state.stage);
      state.advance(worker.layout().stages);
      const RowBlock block{uniform(item.tile.block.expert), uniform(item.tile.block.first), count};
      PrologueTask(context, gemm).run(block, uniform(item.tile.tile_m));
    } else {
      typename Ctx::Acc acc = {};
      const auto acc_scales = forward::run_mainloop(context, state, k_blocks, count, acc);
      context.lane = ptx::read_lane();
      const gemm::EpilogueInputs inputs = forward::epilogue_inputs(item.tile, item.outputs);
      if (Ctx::kDecode && context.arguments.no_options) {
        gemm::run_epilogue</*Plain=*/true>(context, item.tile.block, item.tile.tile_m, inputs, acc,
                                           acc_scales);
      } else {
        gemm::run_epilogue(context, item.tile.block, item.tile.tile_m, inputs, acc, acc_scales);
      }
    }
    // Nothing here waits for an answer, so those are released all at once, at the end.
    const bool answers = item.gemm == 1 && item.tile.k_blocks > 0;
    __syncwarp();  // one lane releases for all
    if (!answers && context.lane == 0)
      ptx::release_add(worker.problem().scratch.progress[item.block], 1);
  }
}

// The last warp to finish its tiles tells the other ranks.
template <class Ctx>
__device__ __forceinline__ void retire(const Ctx& worker, int tiles) {
  if (tiles == 0) return;
  const int all = *worker.fused.grouping.block_count * worker.fused.tasks[1].tiles * Ctx::kWarps;
  int earlier = 0;
  if (ptx::read_lane() == 0)
    earlier = ptx::atomic_add_acq_rel(&worker.problem().scratch.queue->answered, tiles);
  if (uniform(earlier) + tiles == all) Handshake<Warp>(worker.problem().buffer).answer();
}

// The first warp waits even if it has no tokens, or the next step could overtake this one. Each
// takes what it has done off the lock's count, so that the last frees the buffer.
template <class Ctx>
__device__ __forceinline__ void sum_answers(const Ctx& worker) {
  using T = typename Ctx::T;
  const TokenSum& sum = worker.problem().sum;
  const Buffer& buffer = worker.problem().buffer;
  const unsigned slices = worker.problem().slices(), pieces = worker.problem().pieces();
  const unsigned worker_in_block = uniform(threadIdx.x / Ctx::kThreads);
  const unsigned first = (worker_in_block * Ctx::kWarps + worker.warp) * gridDim.x + blockIdx.x;
  if (first > 0 && first >= pieces) return;
  const bool failed = Handshake<Warp>(buffer).await_answers();
  int done = first == 0;
#pragma unroll 1
  for (unsigned piece = first; piece < pieces;
       piece += Ctx::kWorkersPerSm * Ctx::kWarps * gridDim.x, ++done) {
    const int token = piece / slices,
              column = (piece % slices * kLanes + threadIdx.x % kLanes) * kSumWidth;
    if (failed) {
      store_nans(sum, token, column);
    } else {
      sum_token<T, 1>(sum, token, [&](int) { return column; }, [] {});
    }
  }
  __syncwarp();  // one lane releases for all
  if (ptx::read_lane() == 0) ptx::release_add(buffer.header(buffer.rank).lock, -done);
}

// It never lets the next kernel start early: that one's thread blocks could take the room that
// another rank on this GPU needs, and this one would wait for it in vain.
template <class Ctx>
__global__ void __launch_bounds__(Ctx::kThreads* Ctx::kWorkersPerSm, 1)
    fused_kernel(const __grid_constant__ Arguments arguments) {
  if constexpr (ptx::kHasWgmma) {
    ptx::pdl_wait();
    rendezvous(arguments);
    ptx::fence_proxy_async();  // TMA overwrites the rendezvous's shared memory next
    __syncthreads();
    const Ctx worker(arguments);
    forward::specialize_warps(
        worker, [&]() TWINMOE_INLINED { produce_tasks(worker); },
        [&]() TWINMOE_INLINED {
          retire(worker, consume_tasks(worker));
          sum_answers(worker);
        });
  }
}

}  // namespace twinmoe::fused
