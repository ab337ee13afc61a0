// Into and out of the packed layout of formats/layout.h. "Stored" arrays are row-major, as in a
// checkpoint. Each struct computes one small part of its result, which its index picks, so that the
// CPU and the GPU run the same code.
#pragma once

#include "formats/packed.h"

namespace twinmoe {

// Says which stored row each packed row comes from.
struct RowSource {
  int stored_rows;
  const int* chosen;  // null, or [expert][rows]
  int rows;           // of one matrix, once packed
  int parts;          // the matrices packed together: 2 for gate and up
  bool stacked;       // the parts follow each other, and do not alternate

  struct Row {
    int expert, part, row;  // row is -1 in the padding
  };

  // `panel` counts through all experts.
  TWINMOE_SHARED Row find(int panel, int row_in_panel) const {
    const int interleaved = stacked ? 1 : parts, panels = ceil_div(rows * interleaved, kAtom);
    const int matrix = panel / panels, packed = panel % panels * kAtom + row_in_panel;
    Row found{stacked ? matrix / 2 : matrix, stacked ? matrix % 2 : packed & (parts - 1),
              interleaved == 2 ? packed / 2 : packed};
    if (found.row >= rows) {
      found.row = -1;
    } else if (chosen) {
      found.row = chosen[int64_t{found.expert} * rows + found.row];
    }
    if (found.row >= stored_rows) found.row = -1;
    return found;
  }
};

enum class StoredLayout { kRows, kGptq, kAwq };

// Packs 16 columns of each of two rows.
template <int Bits>
struct PackCodes {
  using Layout = AtomLayout<Bits>;
  static constexpr int kFields = Layout::kFieldsPerWord;
  static constexpr int kPerAtom = kPanelFragsM * kLanes;

  const uint32_t* stored[2];
  StoredLayout layout;
  RowSource source;
  int stored_columns;
  const int* order;  // null, or [matrix][columns]
  int columns;
  uint32_t padding;
  uint32_t* packed;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const int atoms = ceil_div(columns, kAtom);
    const int64_t atom = index / kPerAtom;
    const int panel = atom / atoms, first_column = atom % atoms * kAtom;
    const int first_word = index / kLanes % kPanelFragsM * Layout::kFragMWords + index % kLanes * 4;
    const Cell corner = Layout::cell({first_word, 0});
    const Line lines[2] = {locate(panel, corner.row), locate(panel, corner.row + 1)};

    // Unrolled so that the offsets are constants. nvcc 13.0 gets them wrong in a real loop.
    TWINMOE_UNROLL
    for (int piece = 0; piece < Bits / 4; ++piece) {
      Vector<uint32_t, 4> words{};
      TWINMOE_UNROLL
      for (int i = 0; i < 4 * kFields; ++i) {
        const Cell offset = Layout::cell({piece * 4 * kLanes + i / kFields, i % kFields});
        const int column = first_column + corner.column + offset.column;
        words[i / kFields] |= fetch(offset.row ? lines[1] : lines[0], column)
                              << (i % kFields * Bits);
      }
      *reinterpret_cast<Vector<uint32_t, 4>*>(packed + atom * Layout::kWords + first_word +
                                              piece * 4 * kLanes) = words;
    }
  }

 private:
  // Where a stored row lies. AWQ packs along the rows, so there a row has one field of each word.
  struct Line {
    const uint32_t* words;  // null in the padding
    const int* order;
    unsigned stride, field;
  };

  TWINMOE_SHARED Line locate(int panel, int row_in_panel) const {
    const RowSource::Row from = source.find(panel, row_in_panel);
    if (from.row < 0) return {};
    const unsigned row = from.row, height = source.stored_rows;
    const uint64_t width = stored_columns,
                   matrix = source.stacked ? 2 * from.expert + from.part : from.expert;
    const uint32_t* words =
        (from.part ? stored[1] : stored[0]) + from.expert * width * height / kFields;
    const int* own_order = order ? order + matrix * columns : nullptr;
    if (layout == StoredLayout::kRows) return {words + row * width / kFields, own_order, 1, 0};
    if (layout == StoredLayout::kGptq) return {words + row, own_order, height, 0};
    // A word's even rows come before its odd ones.
    return {words + row / kFields, own_order, height / kFields,
            row % kFields / 2 + row % 2 * (kFields / 2)};
  }

  TWINMOE_SHARED uint32_t fetch(Line line, unsigned column) const {
    if (!line.words || column >= static_cast<unsigned>(columns)) return padding;
    if (line.order) column = line.order[column];
    if (column >= static_cast<unsigned>(stored_columns)) return padding;
    if (layout == StoredLayout::kAwq)
      return read_field<Bits>(line.words[column * line.stride], line.field);
    return read_field<Bits>(line.words[column / kFields * line.stride], column % kFields);
  }
};

// Packs one value. `Bits` is an unsigned type of its size.
template <class Bits>
struct PackScales {
  const Bits* stored[2];
  RowSource source;
  int stored_groups, groups;
  Bits* packed;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const int group = index / kAtom % groups;
    const RowSource::Row from = source.find(index / kAtom / groups, index % kAtom);
    const int64_t line = int64_t{from.expert} * source.stored_rows + from.row;
    const Bits* values = from.part ? stored[1] : stored[0];
    packed[index] =
        from.row < 0 || group >= stored_groups ? 0 : values[line * stored_groups + group];
  }
};

// For one element of act-order's [matrices, columns] permutations, writes the inverse's.
struct InvertOrder {
  const int* order;
  unsigned columns;
  int* inverse;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const unsigned column = index % columns, stored = order[index];
    if (stored < columns) inverse[index - column + stored] = column;
  }
};

// The reverse of PackCodes, into StoredLayout::kRows: 16 stored columns of one packed row.
template <int Bits>
struct UnpackCodes {
  using Layout = AtomLayout<Bits>;
  static constexpr int kFields = Layout::kFieldsPerWord, kColumns = 16;

  const uint32_t* packed;
  RowSource source;
  int part;                  // rows of the other one are skipped
  const int* inverse_order;  // null, or [matrix][columns]: where each stored column is packed
  unsigned columns;
  uint32_t* stored;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const int64_t line = index / (columns / kColumns), panel = line / kAtom;
    const int row = line % kAtom;
    const RowSource::Row to = source.find(panel, row);
    if (to.row < 0 || to.part != part) return;

    const unsigned first = index % (columns / kColumns) * kColumns;
    const uint32_t* atoms = packed + panel * ceil_div(columns, kAtom) * Layout::kWords;
    const int64_t matrix = source.stacked ? 2 * to.expert + part : to.expert;
    uint32_t* words =
        stored + (int64_t{to.expert} * source.stored_rows + to.row) * columns / kFields;
    for (unsigned start = first; start < first + kColumns; start += kFields) {
      uint32_t word = 0;
      TWINMOE_UNROLL
      for (int field = 0; field < kFields; ++field) {
        unsigned column = start + field;
        if (inverse_order) column = inverse_order[matrix * columns + column];
        if (column >= columns) continue;  // only if the order was no permutation
        const auto place = Layout::place({row, int(column % kAtom)});
        const uint32_t from = atoms[column / kAtom * Layout::kWords + place.word];
        word |= read_field<Bits>(from, place.field) << (field * Bits);
      }
      words[start / kFields] = word;
    }
  }
};

// The reverse of PackScales: one packed value.
template <class Bits>
struct UnpackScales {
  const Bits* packed;
  RowSource source;
  int part;  // rows of the other one are skipped
  int stored_groups, groups;
  Bits* stored;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const int group = index / kAtom % groups;
    const RowSource::Row to = source.find(index / kAtom / groups, index % kAtom);
    if (to.row < 0 || to.part != part || group >= stored_groups) return;
    const int64_t line = int64_t{to.expert} * source.stored_rows + to.row;
    stored[line * stored_groups + group] = packed[index];
  }
};

// Writes 16 packed columns of one row where they belong in float32 [experts, rows, columns].
template <class Codec>
struct Dequantize {
  PackedMatrix matrix;
  int parity;            // of the rows wanted, if they are paired
  const int* row_order;  // null, or [expert][rows]
  float* weight;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const unsigned rows = matrix.rows >> matrix.paired, columns = matrix.columns;
    const int64_t line = index / (columns / kMmaK);
    const int expert = line / rows, own_row = line % rows;
    const int row = matrix.paired ? 2 * own_row + parity : own_row;
    const unsigned target_row = row_order ? row_order[line] : own_row;
    if (target_row >= rows) return;

    const int first = index % (columns / kMmaK) * kMmaK;
    const uint32_t* atom = matrix.atom<Codec::kBits>(expert, row / kAtom, first / kAtom);
    const int64_t group = matrix.scale_index(expert, row, first);
    const float scale = matrix.scale<Codec>(group), zero = matrix.zero<Codec>(group);
    for (int column = first; column < first + kMmaK; ++column) {
      const auto place = AtomLayout<Codec::kBits>::place({row % kAtom, column % kAtom});
      const float value = Codec::value(read_field<Codec::kBits>(atom[place.word], place.field));
      weight[(int64_t{expert} * rows + target_row) * columns + matrix.input_of(expert, column)] =
          matrix.apply_global_scale((value - zero) * scale, expert, row);
    }
  }
};

}  // namespace twinmoe
