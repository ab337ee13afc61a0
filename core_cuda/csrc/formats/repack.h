// Into and out of the packed layout. Each struct computes one element of its result, so the CPU
// and the GPU run the same code.
#pragma once

#include "formats/codecs.h"

namespace twinmoe {

// [experts, rows, width] in checkpoint order. Given `odd`, the rows of two such arrays alternate.
template <class Element>
struct StoredRows {
  const Element* even;
  const Element* odd;
  int rows, width;

  TWINMOE_SHARED int panels() const { return ceil_div(odd ? 2 * rows : rows, kSquare); }

  // Null in the padding. `panel` counts through all experts.
  TWINMOE_SHARED const Element* find(int64_t panel, int row_in_panel, int column) const {
    const int row = panel % panels() * kSquare + row_in_panel, own_row = odd ? row / 2 : row;
    if (own_row >= rows || column >= width) return nullptr;
    return (odd && row % 2 ? odd : even) + (panel / panels() * rows + own_row) * width + column;
  }
};

template <class Codec>
struct PackCodes {
  using Layout = SquareLayout<Codec::kBits>;
  static constexpr int kFields = Layout::kFieldsPerWord;

  StoredRows<uint32_t> stored;
  uint32_t* packed;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const int squares = ceil_div(stored.width * kFields, kSquare);
    const int64_t square = index / Layout::kWords, panel = square / squares;
    const int first_column = square % squares * kSquare;
    uint32_t word = 0;
    for (int field = 0; field < kFields; ++field) {
      const Cell cell = Layout::cell({static_cast<int>(index % Layout::kWords), field});
      const int column = first_column + cell.column;
      const uint32_t* source = stored.find(panel, cell.row, column / kFields);
      const uint32_t code = source ? read_field<Codec>(*source, column % kFields) : Codec::kZero;
      word |= code << (field * Codec::kBits);
    }
    packed[index] = word;
  }
};

// `Bits` is an unsigned type as wide as a scale.
template <class Bits>
struct PackScales {
  StoredRows<Bits> stored;
  int groups;  // with the padding
  Bits* packed;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const int64_t line = index / kSquare;
    const Bits* source = stored.find(line / groups, index % kSquare, line % groups);
    packed[index] = source ? *source : 0;
  }
};

// Rows first_row, first_row + row_step, ... as float32 [experts, rows, columns].
template <class Codec>
struct Dequantize {
  PackedMatrix matrix;
  int first_row, row_step;
  float* weight;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const int rows = matrix.rows / row_step, column = index % matrix.columns;
    const int64_t line = index / matrix.columns;
    const int expert = line / rows, row = line % rows * row_step + first_row;
    const auto place = SquareLayout<Codec::kBits>::place({row % kSquare, column % kSquare});
    const uint32_t* square = matrix.square<Codec::kBits>(expert, row / kSquare, column / kSquare);
    float value = Codec::value(read_field<Codec>(square[place.word], place.field));
    if constexpr (Codec::kScaled) {
      value *= matrix.scales.real(matrix.scale_index(expert, row, column));
    }
    weight[index] = value;
  }
};

}  // namespace twinmoe
