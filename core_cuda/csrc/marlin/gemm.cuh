// The grouped GEMM kernel and its launch.
#pragma once

#include <utility>

#include "marlin/epilogue.cuh"
#include "marlin/gemm.h"
#include "marlin/loader.cuh"
#include "marlin/merge.cuh"
#include "marlin/step.cuh"

namespace twinmoe::marlin {

template <class Ctx>
__global__ void __launch_bounds__(Ctx::kThreads, Ctx::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
  const Ctx context{arguments};
  ptx::follow_previous_kernel();

  // It is needed only between tiles, so it stays out of the registers.
  static_assert(sizeof(Schedule) <= Ctx::kScheduleBytes);
  Schedule& schedule = *reinterpret_cast<Schedule*>(context.shared);
  if (threadIdx.x == 0) schedule = Schedule(arguments, Ctx::kRows);
  __syncthreads();

  Loader<Ctx> loader;
#pragma unroll 1
  for (int stage = 0; stage < Ctx::kStages - 1; ++stage) loader.fetch(context, schedule);

  RingPosition position;
  for (int index = 0; index < schedule.segments(); ++index) {
    const Segment segment = schedule.segment(index);
    const RowBlock block = arguments.blocks[schedule.block(segment)];
    const int panel = context.panel(schedule.row_tile(segment));
    const bool has_work = panel < context.matrix().panels();

    typename Ctx::Sums sums = {};
    for (int step = segment.begin; step < segment.end; ++step) {
      // Past the barrier this step's operands have landed, and the last step's may be overwritten.
      ptx::wait_for_copies<Ctx::kStages - 2>();
      __syncthreads();
      loader.fetch(context, schedule);
      if (has_work) multiply_step(context, position, block.count, sums);
      position.advance(context);
    }

    if (has_work && (schedule.is_whole(segment) ||
                     merge_partial_sums(context, schedule, segment, block.count, sums))) {
      store_tile(context, block, panel, sums);
    }
  }
}

template <class Ctx>
void launch_variant(const gpu::Launcher& launcher, const Gemm& gemm) {
  constexpr int kReservedPerBlock = 1024;  // by the driver
  const gpu::Device& device = launcher.device();
  const Workspace& workspace = gemm.workspace;
  const auto blocks_that_fit = [&](int input_slots) {
    return device.shared_per_sm / (Ctx::shared_bytes(input_slots) + kReservedPerBlock);
  };
  const int blocks_per_sm = std::min(Ctx::kBlocksPerSm, blocks_that_fit(Ctx::kStages));

  // Keep whole input rows on chip where that costs no occupancy.
  const int depth = gemm.projection.matrix.squares(), whole_rows = round_up(Ctx::kStages, depth);
  const bool resident = blocks_that_fit(whole_rows) >= blocks_per_sm;

  // Only the widest tile expects an expert to fill several blocks, which then share its weights.
  const bool widest = workspace.tile_index + 1 == std::ssize(Tiles<Ctx::Codec::kBits>::kAll);

  const Arguments arguments{.projection = gemm.projection,
                            .block_count = workspace.grouping.block_count,
                            .blocks = workspace.grouping.blocks,
                            .arrivals = gemm.arrivals,
                            .partials = workspace.partials,
                            .run = !widest    ? 256
                                   : resident ? 4
                                              : 1,
                            // An unsplit tile sums in one order, whatever else the batch holds.
                            .share_step = gemm.batch_invariant ? depth : 1,
                            .input_slots = resident ? whole_rows : Ctx::kStages};
  const int workers = std::min(device.sms * blocks_per_sm, workspace.max_workers);
  launcher.launch<gemm_kernel<Ctx>>(workers, Ctx::kThreads,
                                    Ctx::shared_bytes(arguments.input_slots), arguments);
}

template <class T, class Codec>
void launch_gemm(const gpu::Launcher& launcher, const Gemm& gemm) {
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    constexpr std::array variants = {launch_variant<Context<T, Codec, Index>>...};
    variants[gemm.workspace.tile_index](launcher, gemm);
  }(std::make_index_sequence<std::size(Tiles<Codec::kBits>::kAll)>());
}

}  // namespace twinmoe::marlin
