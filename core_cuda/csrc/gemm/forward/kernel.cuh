// The GEMM kernel: persistent and warp-specialized.
//
// The routing sorts the token slots by expert and cuts each expert's rows into blocks. A tile is
// one block by 64 to 256 outputs. The number of blocks is known only on the device, so each worker
// (a thread block, or a cluster) works out its own tiles, in scheduler.cuh.
//
//   producer warps (producer.cuh)                     consumer warps (below)
//
//   for each tile:                                    for each tile:
//     wait empty[s]                                     wait full[s]
//     write a work item ------- ring of items ------->  read the work item
//     for each k-tile:                                  for each k-tile:         mainloop.cuh
//       wait empty[s]                                     wait full[s]
//       TMA: codes, scales, zeros --\                     codes -> registers, dequantize
//       cp.async: gather the tokens -+-- stage s ---->    mma.sync, or wgmma in Hopper's prefill
//       arrive on full[s] as they land                    arrive on empty[s]
//   write an item without rows                          add the other parts      split_k, stream_k
//                                                       scale, activate, store   epilogue.cuh
//
// The producer runs up to a ring of stages ahead, straight on across tiles, so an epilogue overlaps
// the next tile's loads. A work item needs no barrier of its own: it is written before its first
// k-tile's arrival. Before sm_90, cp.async takes TMA's place.
//
// A prefill thread block is one such pipeline, with 8 or 16 consumer warps and 4 producer warps. A
// decode pipeline has 4 and 1, and an SM runs up to four: in separate thread blocks, or as the
// split-K slices of one. The FP8 tensor cores have a kernel of their own, in fp8/.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/forward/cluster_combine.cuh"
#include "gemm/forward/mainloop.cuh"
#include "gemm/forward/producer.cuh"
#include "gemm/forward/requantize.cuh"
#include "gemm/forward/split_k.cuh"
#include "gemm/stream_k.cuh"

namespace twinmoe::gemm::forward {

__device__ inline EpilogueInputs epilogue_inputs(WorkItem& item, char* const* outputs = nullptr) {
  return {item.row_weights(), item.global_scales[0], /*divisor_offset=*/2, outputs};
}

template <class Ctx>
__device__ __forceinline__ void consume(Ctx context) {
  const Pdl pdl = context.arguments.pdl;
  if (!pdl.reads_inputs_early()) {
    // No stage can fill sooner. Waiting here keeps another kernel's time out of the mbarriers'
    // waits, which trap when they last too long.
    ptx::pdl_wait();
    if (pdl.trigger == Pdl::kAfterWait) ptx::pdl_trigger();
  }
  if (context.gathers()) load_lone_token(context);
  ClusterCombine combine(context);
  if (context.combines()) combine.read_ahead();
  PipelineState state;
  for (int index = 0;; index = context.next_item(index)) {
    // Only for the work item: the main loop waits for the same stage again, and consumes it.
    ptx::wait(context.full(state.stage), state.phase);
    if (pdl.trigger == Pdl::kAfterFirstStage) ptx::pdl_trigger();
    const int count = uniform(context.work_item(index).block.count);
    if (count == 0) return context.combines() ? combine.sum() : void();
    typename Ctx::Acc acc = {};
    // Reading the lane anew keeps the addresses that the main loop derives from it out of the
    // epilogue's registers, and the other way round.
    if (!Ctx::kDecode) context.lane = ptx::read_lane();
    auto acc_scales =
        run_mainloop(context, state, uniform(context.work_item(index).k_blocks), count, acc);
    if (!Ctx::kDecode) context.lane = ptx::read_lane();
    if (pdl.wait == Pdl::kForOutputs) ptx::pdl_wait();
    WorkItem& item = context.work_item(index);
    // With a `continue` in place of this flag, ptxas no longer knows that a warp stays converged.
    bool complete;
    if constexpr (Ctx::kDecode) {
      if (context.combines()) combine.send(item.block, epilogue_inputs(item), acc, acc_scales);
      complete = !context.combines() && SplitK(context, acc).reduce(acc_scales);
    } else {
      complete = stream_k_fix_up(context, item.sharers, item.block.count, acc, acc_scales);
    }
    // A decode tile is so short that testing each option, and jumping over its code, would show.
    if (Ctx::kDecode && context.arguments.no_options) {
      if (complete)
        run_epilogue</*Plain=*/true>(context, item.block, item.tile_m, epilogue_inputs(item), acc,
                                     acc_scales);
    } else {
      if (complete)
        run_epilogue(context, item.block, item.tile_m, epilogue_inputs(item), acc, acc_scales);
      // The planner never combines this with stream-K, so every warp of the first split has stored.
      if (context.projection.quantizing != Quantizing::kNone && context.split == 0) {
        context.lane = ptx::read_lane();
        requantize_tile(context, {item.block.expert, item.block.first, uniform(item.block.count)},
                        item.tile_m);
      }
    }
    if (Ctx::kDecode) __syncwarp();  // for ptxas, as above
  }
}

// Sets up the mbarriers, and then calls `produce` in producer warps and `consume` in the others.
template <class Ctx, class Produce, class Consume>
__device__ __forceinline__ void specialize_warps(const Ctx& context, Produce produce,
                                                 Consume consume) {
  const bool clustered = context.clustered();
  // Warp 0 takes the full barriers and warp 1 the empty ones, since lanes do this one at a time.
  if (context.warp < 2 && context.lane < context.layout().stages) {
    // Each producer thread arrives for its cp.async, and each producer warp for its weights.
    ptx::mbarrier_init(context.warp ? context.empty(context.lane) : context.full(context.lane),
                       context.warp ? Ctx::kConsumerThreads : Ctx::kProducerWarps * (kLanes + 1));
  }
  if (clustered && threadIdx.x == 2 * kLanes)
    ptx::mbarrier_init(context.cluster_barrier(), Ctx::kConsumerThreads);
  __syncthreads();
  if (clustered) ptx::cluster_sync();

  // With wgmma the producers give up registers for the consumers' accumulators. A thread block
  // starts with 384 x 168 = 128 x 40 + 256 x 232, or with 640 x 96 >= 128 x 56 + 512 x 104.
  //
  // nvcc puts the later branch first. So the producers' code starts the kernel, and the epilogue's
  // rare options end it, where they cost nothing until they run.
  if (context.warp < Ctx::kWarps) {
    if constexpr (Ctx::kWgmma) ptx::setmaxnreg_inc<Ctx::kTwoWarpgroups ? 232 : 104>();
    consume();
  } else {
    if constexpr (Ctx::kWgmma) ptx::setmaxnreg_dec<Ctx::kTwoWarpgroups ? 40 : 56>();
    produce();
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }
}

// The bound admits a thread block with all of an SM's pipelines as slices, and gives separate ones
// as many registers.
template <class Ctx>
__global__ void __launch_bounds__(Ctx::kThreads* std::min(Ctx::kBlocksPerSm,
                                                          most_pipelines(ptx::has_clusters())),
                                  1) gemm_kernel(const __grid_constant__ Arguments arguments) {
  if constexpr (Ctx::kCompiled) {
    if (arguments.pdl.trigger == Pdl::kAtOnce) ptx::pdl_trigger();
    if (leaves_idle(arguments)) return;
    const Ctx context(arguments);
    specialize_warps(
        context, [&]() TWINMOE_INLINED { produce(context); },
        [&]() TWINMOE_INLINED { consume(context); });
  }
}

}  // namespace twinmoe::gemm::forward
