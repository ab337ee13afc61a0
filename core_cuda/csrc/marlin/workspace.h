// How the layer lays out the caller's scratch.
#pragma once

#include <algorithm>

#include "marlin/tiles.h"
#include "routing/grouping.h"

namespace twinmoe::marlin {

// One projection of the grouped rows.
struct Projection {
  PackedMatrix matrix;
  const void* input;
  const int* input_rows;  // which row of `input` each row reads; null for its own
  void* output;
  const float* row_weights;  // multiply the outputs; null to apply SwiGLU to their pairs
};

struct Workspace {
  // Frameworks size the scratch before they know the device, so these bound every GPU.
  static constexpr int kMaxWorkers = 768;
  static constexpr int64_t kMaxPartialBytes = 40 << 20;

  int tile_index;
  Tile tile;
  int max_blocks, max_workers;
  Grouping grouping;
  Projection gate_up, down;
  int* arrivals;    // [2 projections][max_workers][warps]; the grouping kernel clears them
  float* partials;  // [max_workers][2][tile]
  int64_t bytes = 0;

  explicit Workspace(const MoeProblem& problem) {
    with_codec(problem.down.format, problem.down.codes.dtype, [&]<class Codec>(Codec) {
      tile_index = choose_tile<Codec::kBits>(problem);
      tile = Tiles<Codec::kBits>::kAll[tile_index];
    });
    const int64_t rows = problem.slots();
    max_blocks = std::min(rows, rows / tile.tokens + problem.routing.experts);
    const int64_t worker_floats = 2 * tile.rows() * tile.tokens;
    const int64_t max_steps = max_blocks * std::max(steps(problem.gate_up), steps(problem.down));
    max_workers = std::min({int64_t{kMaxWorkers}, kMaxPartialBytes / 4 / worker_floats, max_steps});

    const auto take = [&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(problem.scratch) + bytes);
      bytes += round_up(count * sizeof(T), 256);
    };
    uint16_t *activated, *routed;
    take(grouping.block_count, 1);
    take(grouping.blocks, max_blocks);
    take(grouping.row_tokens, rows);
    take(grouping.row_weights, rows + tile.tokens);  // read a whole tile at a time
    take(grouping.slot_rows, rows);
    take(arrivals, 2 * arrivals_per_projection());
    take(partials, max_workers * worker_floats);
    take(activated, rows * problem.intermediate());
    take(routed, rows * problem.hidden());
    gate_up = {problem.gate_up, problem.x, grouping.row_tokens, activated, nullptr};
    down = {problem.down, activated, nullptr, routed, grouping.row_weights};
  }

  int arrivals_per_projection() const { return max_workers * tile.warps; }

  // Pipeline steps that one block of rows takes through `matrix`.
  int64_t steps(const PackedMatrix& matrix) const {
    return int64_t{ceil_div(matrix.rows, tile.rows())} * matrix.squares();
  }
};

}  // namespace twinmoe::marlin
