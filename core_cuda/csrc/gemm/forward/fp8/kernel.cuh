// The GEMM kernel for Hopper's FP8 tensor cores.
//
// A running wgmma takes most of the register file's bandwidth, and at FP8's rate that leaves room
// for about one other instruction in two or three cycles, of all warps together. So this kernel
// differs from ../kernel.cuh in whatever saves instructions. The pass that quantizes the tokens
// also sorts them by expert, so that TMA loads them. The two thread blocks of a cluster take the
// same tokens or the same weights, and each multicasts half of them. Each producer warp has one
// job:
//
//   warp   4-bit weights           FP8 weights
//   0      loads weights           loads weights and tokens       loads.cuh
//   1, 2   load tokens             prepare the scales             loads.cuh
//   3      finds the tiles, and writes a work item for each       work_items.cuh
//
//   consumers
//          mainloop_4bit.cuh       mainloop_8bit.cuh
//          gemm/epilogue.cuh       epilogue.cuh
#pragma once

#include "gemm/forward/fp8/epilogue.cuh"
#include "gemm/forward/fp8/loads.cuh"
#include "gemm/forward/fp8/mainloop_4bit.cuh"
#include "gemm/forward/fp8/work_items.cuh"
#include "gemm/forward/kernel.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx>
__device__ __forceinline__ void consume_fp8(Ctx context) {
  StageCursor cursor{context.first_stage};
  context.for_each_item([&](WorkItem& item, RowBlock block, int tile_m) TWINMOE_INLINED {
    typename Ctx::Acc acc = {};
    // Reading the lane anew keeps the addresses that the main loop derives from it out of the
    // epilogue's registers, and the other way round.
    context.lane = ptx::read_lane();
    if constexpr (Ctx::kTokensOnM) {
      const auto token_scales = Fp8From8Bits(context, cursor, acc).run(block);
      context.lane = ptx::read_lane();
      TokenEpilogue(context, item, block, tile_m).run({acc}, token_scales);
    } else {
      const auto acc_scales = Fp8From4Bits(context, cursor, acc).run(block.count);
      context.lane = ptx::read_lane();
      run_epilogue(context, item.block, item.tile_m, epilogue_inputs(item), acc, acc_scales);
    }
  });
}

template <class Ctx>
__device__ __forceinline__ void init_fp8_barriers(const Ctx& context) {
  // A warp arrives once for its TMA loads. Other stores have each thread arrive, and the work
  // items' again for their cp.async.
  constexpr int kLoads = Ctx::kTokensOnM ? 1 + 2 * kLanes : 3;
  constexpr int kArrivals[2][2] = {{kLoads, Ctx::kConsumerThreads + Ctx::kWarps},
                                   {2 * kLanes, Ctx::kThreads - kLanes}};
  if (threadIdx.x < 2 * kMaxStages) {
    const bool empty = threadIdx.x >= kMaxStages, item = threadIdx.x % kMaxStages >= kMaxFp8Stages;
    ptx::mbarrier_init(reinterpret_cast<ptx::Mbarrier*>(context.shared)[threadIdx.x],
                       item    ? (empty ? kArrivals[1][1] : kArrivals[1][0])
                       : empty ? kArrivals[0][1]
                               : kArrivals[0][0]);
  }
  if (threadIdx.x == kLanes) ptx::mbarrier_init(context.cluster_barrier(), 1);
  __syncthreads();
  ptx::cluster_sync();
}

template <class Ctx>
__global__ void __launch_bounds__(Ctx::kThreads, 1)
    fp8_gemm_kernel(const __grid_constant__ Fp8Arguments arguments) {
  if constexpr (ptx::kHasWgmma) {
    if (leaves_idle(arguments)) return;
    const Ctx context(arguments);
    init_fp8_barriers(context);
    ptx::pdl_wait_and_trigger();
    if (context.warp < Ctx::kWarps) {
      ptx::setmaxnreg_inc<232>();
      consume_fp8(context);
    } else {
      ptx::setmaxnreg_dec<40>();
      const int job = context.warp - Ctx::kWarps;
      job == 3 ? write_work_items(context) : Fp8Loader(context).run(job);
    }
  }
}

}  // namespace twinmoe::gemm::forward
