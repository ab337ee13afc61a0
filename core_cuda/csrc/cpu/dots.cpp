#include "cpu/dots.h"

#include <cstring>

namespace twinmoe::cpu {
namespace {

using Floats [[gnu::vector_size(4 * kVectorWidth), gnu::aligned(4), gnu::may_alias]] = float;

// 3 tokens x 4 rows of accumulators and their operands just fill AVX2's 16 registers.
template <int Tokens>
void dot_tile(const float* weights, const float* inputs, int length, float (*sums)[kDotRows]) {
  Floats lanes[Tokens][kDotRows] = {};
  for (int k = 0; k < length; k += kVectorWidth) {
    for (int r = 0; r < kDotRows; ++r) {
      const Floats weight = *reinterpret_cast<const Floats*>(weights + r * length + k);
      for (int t = 0; t < Tokens; ++t) {
        lanes[t][r] += weight * *reinterpret_cast<const Floats*>(inputs + t * length + k);
      }
    }
  }
  for (int t = 0; t < Tokens; ++t) {
    for (int r = 0; r < kDotRows; ++r) {
      const Floats v = lanes[t][r];
      sums[t][r] = ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
    }
  }
}

template <int Rows>
void add_tile(const float* left, int left_stride, const float* right, int depth, int columns,
              float* sums) {
  using Pair = Floats[2];
  Pair lanes[Rows];
  for (int r = 0; r < Rows; ++r) memcpy(lanes[r], sums + r * columns, sizeof(Pair));
  for (int k = 0; k < depth; ++k, right += columns) {
    for (int r = 0; r < Rows; ++r) {
      for (int i = 0; i < 2; ++i)
        lanes[r][i] += left[r * left_stride + k] * reinterpret_cast<const Floats*>(right)[i];
    }
  }
  for (int r = 0; r < Rows; ++r) memcpy(sums + r * columns, lanes[r], sizeof(Pair));
}

}  // namespace

TWINMOE_CPU_CLONES void add_products(const float* left, int left_stride, const float* right,
                                     int rows, int depth, int columns, float* sums) {
  for (int row = 0; row < rows;) {
    const bool many = row + 4 <= rows;
    for (int column = 0; column < columns; column += kProductColumns) {
      many ? add_tile<4>(left, left_stride, right + column, depth, columns, sums + column)
           : add_tile<1>(left, left_stride, right + column, depth, columns, sums + column);
    }
    const int step = many ? 4 : 1;
    row += step, left += step * left_stride, sums += step * columns;
  }
}

TWINMOE_CPU_CLONES void dot_rows(const float* weights, const float* inputs, int tokens, int length,
                                 float (*sums)[kDotRows]) {
  int t = 0;
  for (; t + 3 <= tokens; t += 3) dot_tile<3>(weights, inputs + t * length, length, sums + t);
  for (; t < tokens; ++t) dot_tile<1>(weights, inputs + t * length, length, sums + t);
}

}  // namespace twinmoe::cpu
