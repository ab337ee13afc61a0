// Sizes a GEMM's grid and pipeline for the device, and launches its variant.
#pragma once

#include <utility>

#include "marlin/gemm.h"
#include "marlin/hopper.cuh"
#include "marlin/portable.cuh"

namespace twinmoe::marlin {

template <class Ctx>
void launch_variant(const gpu::Launcher& launcher, const Gemm& gemm) {
  constexpr int kReservedPerBlock = 1024;  // by the driver
  const gpu::Device& device = launcher.device();
  const Workspace& workspace = gemm.workspace;
  const PackedMatrix& matrix = gemm.projection.matrix;
  const auto blocks_that_fit = [&](int input_slots) {
    return device.shared_per_sm / (Ctx::shared_bytes(input_slots) + kReservedPerBlock);
  };
  const int blocks_per_sm = std::min(Ctx::kBlocksPerSm, blocks_that_fit(Ctx::kStages));

  // Keep whole input rows on chip where that costs no occupancy.
  const int depth = matrix.squares(), whole_rows = round_up(Ctx::kStages, depth);
  const bool resident = blocks_that_fit(whole_rows) >= blocks_per_sm;

  // Long runs reuse inputs. Short ones let neighbours share weights, and even out unequal blocks.
  const int run = Ctx::kNarrow ? 256 : resident ? 4 : 1;
  const int groups_per_square = std::max(kSquare >> matrix.group_shift, 1);
  const Arguments arguments{
      .projection = gemm.projection,
      .fused_sum = gemm.fused_sum,
      .arrivals = gemm.arrivals,
      .partials = workspace.partials,
      .run = run,
      .input_slots = resident ? whole_rows : Ctx::kStages,
      .groups_per_square = groups_per_square,
      .group_bytes = kSquare * matrix.scales.element_bytes(),
      // Unsplit tiles that scale at the same points sum in one order, whatever the variant.
      .whole_tiles = gemm.batch_invariant,
      .resident = resident,
      .scale_by_halves = gemm.batch_invariant || groups_per_square > 1,
      .early = gemm.early};
  const int workers = std::min(device.sms * blocks_per_sm, workspace.max_workers);
  const int shared_bytes = Ctx::shared_bytes(arguments.input_slots);
  if constexpr (!Ctx::kHopper) {
    launcher.launch<portable_gemm_kernel<Ctx>>(workers, Ctx::kThreads, shared_bytes, arguments);
  } else if constexpr (!Ctx::kWgmma || std::is_same_v<typename LaneWeights<Ctx, 2>::Fragment,
                                                      WeightFragment<typename Ctx::T>>) {
    launcher.launch<hopper_gemm_kernel<Ctx>>(workers, Ctx::kThreads, shared_bytes, arguments);
  } else {
    throw std::logic_error("wgmma cannot mix operand types");
  }
}

template <class T, class Codec>
void launch_gemm(const gpu::Launcher& launcher, const Gemm& gemm) {
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    constexpr std::array variants = {launch_variant<Context<T, Codec, Index>>...};
    variants[gemm.workspace.choice.index](launcher, gemm);
  }(std::make_index_sequence<std::size(Tiles<Codec::kBits>::kAll)>());
}

}  // namespace twinmoe::marlin
