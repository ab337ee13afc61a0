// Quantizing float weights straight into the packed layout. formats/quantize_tile.h does the work.
#pragma once

#include <algorithm>
#include <bit>

#include "common/device.h"
#include "formats/packed.h"
#include "formats/quantize_weights.h"

namespace twinmoe {

// A scale comes from the weights in its group. Some formats also share one more widely.
enum class SharedBy { kNothing, kBlockOfRows, kMatrix };

// What is known of the weights that share a scale. The fields only grow, and compare as integers.
struct Span {
  int below, above;  // the bits of a `Range`
  int off_grid;      // whether the given scale would change some weight

  TWINMOE_SHARED Range range() const { return {bit_cast<float>(below), bit_cast<float>(above)}; }
};

struct QuantizeProblem {
  static constexpr int kBlockRows = 128;

  int experts;
  Values weights[2];    // [experts][rows][columns], of the even and the odd rows if they are paired
  PackedMatrix result;  // whose arrays are written
  WeightRecipe recipe;
  SharedBy shared_by;
  // Scales, zero points and global scales that stand in for the recipe's, if `given.scales` has
  // data. With `only_exact` they do so only where they leave every weight as it is.
  PackedMatrix given;
  bool only_exact;
  // Scales that a matrix shares take two runs. The first only `measures`, into `matrices`, which is
  // [experts][2] and starts as zeros.
  bool measures;
  Span* matrices;

  // The packed rows x columns that one team of threads takes: about 32 KB, in whole spans.
  struct Tile {
    int row_shift, columns;
    int groups;          // in each of its rows
    int across, in_all;  // such tiles in an expert

    TWINMOE_SHARED int rows() const { return 1 << row_shift; }
    TWINMOE_SHARED int table_bytes() const {
      return round_up(rows() * groups * int(sizeof(Encoder<Int4>) + sizeof(Span)), 16);
    }
  };

  Tile tile() const {
    const int width = result.atoms() * kAtom, bytes = weights[0].element_bytes();
    const int group = std::min<int64_t>(int64_t{1} << result.group_shift, width);
    int columns = shared_by == SharedBy::kMatrix ? 256 : std::max(group, 256), rows = kAtom;
    if (shared_by == SharedBy::kBlockOfRows) {
      columns = std::max(group, kAtom), rows = kBlockRows << result.paired;
    } else {
      while (rows > 2 && rows * columns * bytes > 32 << 10) rows /= 2;
    }
    const int across = ceil_div(width, columns);
    return {std::countr_zero(unsigned(rows)), columns, std::max(columns >> result.group_shift, 1),
            across, across * ceil_div(result.panels() * kAtom, rows)};
  }
};

namespace gpu {

struct QuantizeLaunch {
  static constexpr char kName[] = "quantize";
  static constexpr int kMaxThreads = 256;

  // Of a tile's copy in shared memory. The padding spreads its rows over the banks.
  static TWINMOE_SHARED int row_stride(const QuantizeProblem& problem, QuantizeProblem::Tile tile) {
    return tile.columns * problem.weights[0].element_bytes() + 16;
  }

  LaunchConfig config;
  QuantizeProblem problem;
  bool staged;  // whether that copy is made. A tile that does not fit is read twice instead.
};

void launch(const Launcher& launcher, const QuantizeLaunch& quantize);

}  // namespace gpu

namespace cpu {
void run(const QuantizeProblem& problem);
}

}  // namespace twinmoe
