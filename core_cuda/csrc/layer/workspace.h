// How the layer lays out the caller's scratch. Arrays follow in this order, each at a multiple of
// 256 bytes, and those that a problem does not need take no room:
//
//   array            shape                           written by            read by
//   block_count      [passes]                        grouping              GEMMs
//   global_scales    2 x [experts][lines]            calibration           GEMMs
//   blocks           [max_blocks]                    grouping              GEMMs
//   row_tokens       [rows]                          grouping              up GEMM
//   row_weights      [rows + a tile's tokens]        grouping              up or down GEMM
//   row_factors      [rows]                          to_float16            the next GEMM
//   slot_rows        [slots]                         grouping              combine
//   row_slots        [rows]                          grouping              up GEMM, if it saves
//   arrivals         [GEMMs][max_workers][warps]     stream-K              stream-K
//   partials         [max_workers][2][tile]          stream-K              stream-K
//   copied_x         [rows][hidden]                  a dense layer's pass  its GEMM
//   activated        [rows][intermediate]            up GEMM               down GEMM
//   slot_hidden      [1 or 2][rows][hidden]          a sorted copy of x    up GEMM
//                                                    then down GEMM        combine
//   span_sums        see layer/adapted_rows.h        LoRA's activation     its second launch
//   lora             factors that are not loadable   their copies          LoRA's products
//
// There is room for a row for every slot; see tokens/grouping.h.
#pragma once

#include <algorithm>

#include "common/scratch.h"
#include "gemm/projection.h"
#include "gemm/stream_k.h"
#include "layer/adapted_rows.h"
#include "layer/tiling.h"
#include "tokens/to_float16.h"

namespace twinmoe::layer {

struct Workspace : Scratch {
  // Frameworks size the scratch before they know the device, so this bounds every GPU.
  static constexpr int kMaxWorkers = 768;
  static constexpr int kMaxGemms = 3;

  Tiling tiling;
  int warps;  // the most of any GEMM's tile
  int max_blocks;
  int likely_blocks;    // the most that the expected slots make
  int max_workers = 0;  // thread blocks that may share tiles by stream-K
  Grouping grouping{};
  float* row_factors;       // routing weights times the factors of tokens/to_float16.h
  float* global_scales[2];  // of up and down, divided by the calibrated input scales
  int* arrivals;
  float* partials;
  uint16_t* copied_x;
  uint16_t* activated;
  uint16_t* slot_hidden;
  Octet* span_sums = nullptr;
  Lora lora;

  Workspace(const LayerProblem& problem, bool has_wgmma)
      : Scratch{problem.scratch}, tiling(choose_tiling(problem, has_wgmma)) {
    const gemm::Tile up = tiling.tile, down = tile_of_down(problem);
    const int tile_tokens = std::max(up.tokens, down.tokens);
    draws_tickets_ = tiling.fp8_cores() && problem.grouped();
    warps = std::max(up.warps, down.warps);
    const int64_t rows = problem.slots(), routed_rows = problem.routed ? rows : 0;
    const auto count_blocks = [&](int slots) {
      if (!problem.grouped()) return tiling.blocks.count(slots);
      return std::min(slots, slots / tiling.blocks.capacity + problem.routing.experts);
    };
    max_blocks = count_blocks(problem.slots());
    likely_blocks = count_blocks(problem.likely_slots());
    const auto atoms = [&](const PackedMatrix& matrix, gemm::Tile tile) {
      return int64_t{max_blocks} * ceil_div(matrix.rows, tile.outputs()) * matrix.atoms();
    };
    const int64_t worker_floats = 2 * std::max(up.outputs(), down.outputs()) * tile_tokens;
    if (tiling.stream_k) {
      max_workers = std::min({int64_t{kMaxWorkers}, gemm::kMaxPartialBytes / 4 / worker_floats,
                              std::max(atoms(problem.up, up), atoms(problem.down, down))});
    }

    // Passes share the scratch, and even idle ones touch these arrays. They come first so that they
    // have the same addresses in all; see `plan_passes`.
    take(grouping.block_count, Batches::kMaxPasses);
    grouping.block_count += problem.pass;
    const int calibrated = problem.calibrated ? problem.routing.experts : 0;
    take(global_scales[0], calibrated * problem.up.global_scales_each());
    take(global_scales[1], calibrated * problem.down.global_scales_each());

    take(grouping.blocks, problem.grouped() ? max_blocks : 0);
    take(grouping.row_tokens, routed_rows);
    take(grouping.row_weights, problem.weighted ? rows : 0);
    // Rows that need no sorting have their weights read in place.
    const Values weights = problem.routing.weights;
    if (weights.data && weights.dtype == Dtype::kFloat32 && !problem.routed)
      grouping.row_weights = const_cast<float*>(weights.as<float>());
    take(row_factors, tiling.folds() ? rows : 0);
    take(grouping.slot_rows, routed_rows);
    take(grouping.row_slots, problem.saves ? routed_rows : 0);
    take(arrivals, kMaxGemms * arrivals_per_gemm());
    take(partials, max_workers * worker_floats);
    const bool copies_x =
        problem.dense() && (problem.quantizing != Quantizing::kNone || tiling.folds());
    take(copied_x, copies_x ? rows * problem.hidden() : 0);
    take(activated, rows * problem.intermediate());
    const int copies = tiling.gate_beside_up ? 2 : problem.routed || problem.up.reordered;
    take(slot_hidden, copies * rows * problem.hidden());
    if (!problem.lora.rank()) return;
    take(span_sums, RowSpans::scratch_octets(rows, problem.intermediate()));
    lora = problem.lora.as_loadable(*this, problem.routing.experts);
  }

  // Where a GEMM's group sums lie, if it takes any. They borrow an array that is idle meanwhile:
  // `slot_hidden` during up's GEMM, and y during down's.
  GroupSums group_sums(const LayerProblem& problem, const gemm::Projection& projection) const {
    if (!tiling.folds() || projection.matrix.format != Format::kInt4Asym) return {};
    void* const idle = projection.input == activated ? problem.y : slot_hidden;
    return {static_cast<char*>(idle),
            unsigned(ceil_div(projection.matrix.columns, GroupSums::kKBlock))};
  }

  // The FP8 kernel counts its tickets there.
  int arrivals_per_gemm() const { return draws_tickets_ ? 1 : max_workers * warps; }

 private:
  bool draws_tickets_;

  gemm::Tile tile_of_down(const LayerProblem& problem) const {
    const PackedMatrix &up = problem.up, &last = problem.last();
    if (last.format == up.format && last.short_groups() == up.short_groups() &&
        last.codes.dtype == up.codes.dtype) {
      return tiling.tile;
    }
    return gemm::kVariants[choose_variant(tiling, problem.down, problem.dtype)].tile;
  }
};

}  // namespace twinmoe::layer
