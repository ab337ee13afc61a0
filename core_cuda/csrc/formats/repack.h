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

// The code `columns` on from `corner`, whose own column must be a multiple of a greater power of
// two. The places then add up, and unrolled loops read at constant offsets.
template <int Bits>
TWINMOE_SHARED uint32_t read_code(const uint32_t* atom, typename AtomLayout<Bits>::Place corner,
                                  int columns) {
  const auto offset = AtomLayout<Bits>::place({0, columns});
  return read_field<Bits>(atom[corner.word + offset.word] >> corner.field * Bits, offset.field);
}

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
    if (!inverse_order) {
      const auto corner = Layout::place({row, int(first % kAtom)});
      Vector<uint32_t, kColumns / kFields> all{};
      TWINMOE_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        all[i / kFields] |= read_code<Bits>(atoms + first / kAtom * Layout::kWords, corner, i)
                            << (i % kFields * Bits);
      }
      *reinterpret_cast<decltype(all)*>(words + first / kFields) = all;
      return;
    }
    for (unsigned start = first; start < first + kColumns; start += kFields) {
      uint32_t word = 0;
      TWINMOE_UNROLL
      for (int field = 0; field < kFields; ++field) {
        const unsigned column = inverse_order[matrix * columns + start + field];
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

// Writes some of one row where it belongs in float32 [experts, rows, columns]: the same four
// columns of up to `kAtoms` atoms. So neighbouring indices store neighbouring vectors.
template <class Codec>
struct Dequantize {
  using Layout = AtomLayout<Codec::kBits>;
  static constexpr int kAtoms = 8, kColumns = 4;

  PackedMatrix matrix;
  int parity;            // of the rows wanted, if they are paired
  const int* row_order;  // null, or [expert][rows]
  float* weight;

  TWINMOE_SHARED int atoms_apart() const { return ceil_div(unsigned(matrix.atoms()), kAtoms); }
  TWINMOE_SHARED int per_row() const { return atoms_apart() * (kAtom / kColumns); }

  TWINMOE_SHARED void operator()(int64_t index) const {
    const unsigned rows = matrix.rows >> matrix.paired, line = index / per_row();
    const int first = (index - int64_t{line} * per_row()) * kColumns;
    const unsigned expert = line / rows, own_row = line % rows;
    const int row = matrix.paired ? 2 * own_row + parity : own_row;
    const unsigned target_row = row_order ? row_order[line] : own_row;
    if (target_row >= rows || first >= matrix.columns) return;

    // All the loads come first. Those past the row's end repeat its first.
    int columns[kAtoms];
    TWINMOE_UNROLL
    for (int i = 0; i < kAtoms; ++i) {
      columns[i] = first + i * atoms_apart() * kAtom;
      if (columns[i] >= matrix.columns) columns[i] = first;
    }
    const uint32_t* const atoms = matrix.atom<Codec::kBits>(expert, row / kAtom, 0);
    const auto corner = Layout::place({row & (kAtom - 1), first & (kAtom - kColumns)});
    Vector<float, kColumns> values[kAtoms];
    float scales[kAtoms];
    const int64_t line_of_scales = matrix.scale_index(expert, row, 0);
    const auto group = [&](int i) {
      return line_of_scales + (columns[i] >> matrix.group_shift) * kAtom;
    };
    TWINMOE_UNROLL
    for (int i = 0; i < kAtoms; ++i) {
      const uint32_t* const atom = atoms + unsigned(columns[i]) / kAtom * Layout::kWords;
      const float zero = matrix.zero<Codec>(group(i));
      TWINMOE_UNROLL
      for (int j = 0; j < kColumns; ++j)
        values[i][j] = Codec::value(read_code<Codec::kBits>(atom, corner, j)) - zero;
    }
    read_scales(scales, group);

    float* const target = weight + (int64_t{expert} * rows + target_row) * matrix.columns;
    float multiplier = 1, divisor = 1;
    if constexpr (kIsNvfp4) {
      const float* const pair = matrix.global_scales_of(expert) + (row & matrix.paired);
      multiplier = pair[0], divisor = pair[kAtom];
    }
    const float zero_quotient = 0 / divisor;
    TWINMOE_UNROLL
    for (int i = 0; i < kAtoms; ++i) {
      if (i > 0 && columns[i] == first) break;
      TWINMOE_UNROLL
      for (float& value : values[i].at) {
        value = value * scales[i] * multiplier;
        // Zeros are common, and would take the slow path of a GPU's division.
        if (kIsNvfp4) value = value ? value / divisor : value * zero_quotient;
      }
      if (!matrix.reordered) {
        *reinterpret_cast<Vector<float, kColumns>*>(target + columns[i]) = values[i];
        continue;
      }
      TWINMOE_UNROLL
      for (int j = 0; j < kColumns; ++j)
        target[matrix.input_of(expert, columns[i] + j)] = values[i][j];
    }
  }

 private:
  static constexpr bool kIsNvfp4 = std::is_same_v<Codec, Nvfp4>;

  // One branch on the dtype, so that no load waits for another.
  template <class Group>
  TWINMOE_SHARED void read_scales(float (&scales)[kAtoms], Group group) const {
    const auto read = [&](Dtype dtype) {
      PackedMatrix known = matrix;
      known.scales.dtype = dtype;
      TWINMOE_UNROLL
      for (int i = 0; i < kAtoms; ++i) scales[i] = known.scale<Codec>(group(i));
    };
    const Dtype dtype = matrix.scales.dtype;
    dtype == Dtype::kBfloat16  ? read(Dtype::kBfloat16)
    : dtype == Dtype::kFloat16 ? read(Dtype::kFloat16)
                               : read(Dtype::kFloat32);
  }
};

}  // namespace twinmoe
