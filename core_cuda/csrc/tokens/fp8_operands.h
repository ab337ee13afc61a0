// Inputs for the FP8 tensor cores, as a sink of rows; see row_storage.h.
#pragma once

#include "tokens/row_storage.h"

namespace twinmoe {

// A row takes the start of the bytes that its 16-bit values would, so it can be quantized in place:
//
//   | a code for each column | a float32 scale for the row, or for each span | unused |
//
// A chunk's values lie in the order 0, 1, 8, 9, 2, 3, 10, 11, ..., as the packed weights' do.
struct Fp8Operands {
  using Encoded = QuantizedChunk<Fp8Recipe>;
  static constexpr bool kSharesScales = true;

  Strided rows;
  int columns;
  int group_shift = kSpanShift;
  // If not null, a token goes to the rows of all its slots; see grouping.h.
  const int* slot_rows = nullptr;
  int top_k = 1;

  static TWINMOE_SHARED Fp8Operands of(const void* data, int columns) {
    return {{data, 2 * columns}, columns};
  }

  static TWINMOE_SHARED int source_of(int place) {
    return place / 4 * 2 + place % 2 + place / 2 % 2 * 8;
  }

  TWINMOE_SHARED Fp8Recipe::Codes& codes(int row, int chunk) const {
    return rows.at<Fp8Recipe::Codes>(row, chunk);
  }

  TWINMOE_SHARED float& scale(int row, int group) const {
    return rows.at<float>(row, unsigned(columns) / sizeof(float) + group);
  }

  TWINMOE_SHARED Encoded encode(Spot, const Chunk& values, float largest) const {
    Chunk shuffled;
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; ++i) shuffled[i] = values[source_of(i)];
    return Encoded::of({}, shuffled, largest, 1);
  }

  // A group's last chunk stores its scale, by when the values that it overwrites have been read.
  TWINMOE_SHARED void store(Spot spot, const Encoded& encoded) const {
    const int next = spot.chunk + 1;
    const bool ends_group = next * kChunk == columns || next >> group_shift << group_shift == next;
    for (int choice = 0; choice < top_k; ++choice) {
      const int row = slot_rows ? slot_rows[spot.row * top_k + choice] : spot.row;
      if (row < 0) continue;
      codes(row, spot.chunk) = encoded.codes;
      if (ends_group) scale(row, spot.chunk >> group_shift) = encoded.scale;
    }
  }
};

// Rows that another program quantized, whose NaN codes may have a finite scale.
struct GivenFp8 {
  Fp8Rows rows;

  TWINMOE_SHARED bool read(Spot spot, Chunk& values) const {
    const auto [codes, scale] = rows.load(spot);
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const bool is_nan = (codes[i / 4] >> i % 4 * 8 & kE4M3Nan) == kE4M3Nan;
      values[i] = is_nan ? NAN : Fp8Recipe::decode(codes, i) * scale;
    }
    return true;
  }
};

// Keeps the given codes and scales. Quantizing their values again could choose other scales.
struct GivenFp8Operands : Fp8Operands {
  static constexpr bool kSharesScales = false;

  GivenFp8 given;

  TWINMOE_SHARED Encoded encode(Spot spot, const Chunk&, float) const {
    using Bytes = Vector<uint8_t, kChunk>;
    const auto [codes, scale] = given.rows.load(spot);
    Bytes shuffled;
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; ++i) shuffled[i] = bit_cast<Bytes>(codes)[source_of(i)];
    return {bit_cast<Fp8Recipe::Codes>(shuffled), scale};
  }
};

}  // namespace twinmoe
