// Sources and sinks that do more than read or write; see row_storage.h.
#pragma once

#include "formats/activation.h"
#include "tokens/fp8_operands.h"
#include "tokens/routing.h"

namespace twinmoe {

// silu(gate) * up, of rows that hold `chunks` of gate and then as many of up.
struct SiluMul {
  HalfRows both;
  int chunks;

  using Words = Vector<HalfRows::Words, 2>;

  TWINMOE_SHARED Words load(Spot spot) const {
    return {both.load(spot), both.load({0, spot.row, spot.chunk + chunks})};
  }

  TWINMOE_SHARED Chunk widen(const Words& words) const {
    Chunk values = both.widen(words[0]);
    const Chunk up = both.widen(words[1]);
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; ++i) values[i] = Activation::silu_gated(values[i], up[i]);
    return values;
  }

  TWINMOE_SHARED bool read(Spot spot, Chunk& values) const {
    values = widen(load(spot));
    return true;
  }
};

// Dequantizes rows to 16 bits for a `CopiedRows` sink, whose stores fill whole sectors. As there, a
// chunk is 8 values from each half of the row, and `Chunk` only carries their bits.
template <class Source>
struct Decoded {
  Source source;
  Dtype dtype;
  int chunks;

  TWINMOE_SHARED bool read(Spot spot, Chunk& values) const {
    const Chunk first = source.load_half(spot).values(),
                second = source.load_half({spot.expert, spot.row, chunks + spot.chunk}).values();
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk / 2; ++i) values[i] = first[i], values[kChunk / 2 + i] = second[i];
    source.unscale(spot, values);
    const HalfRows::Words words = HalfRows{{}, dtype}.encode(spot, values, 0);
    values = bit_cast<Chunk>(Vector<HalfRows::Words, 2>{words});
    return true;
  }
};

// Takes the spot's row number as a slot, and moves the spot to that slot's expert and sorted row.
struct BySlot {
  HalfRows source;
  Routing routing;
  const int* slot_rows;  // null to stay in place

  TWINMOE_SHARED bool locate(Spot& spot) const {
    if (slot_rows) spot = {routing.expert(spot.row), slot_rows[spot.row], spot.chunk};
    return spot.expert >= 0;
  }

  TWINMOE_SHARED bool read(Spot& spot, Chunk& values) const {
    return locate(spot) && source.read(spot, values);
  }
};

// The inputs in the order in which the expert's columns were packed.
struct Reordered {
  HalfRows source;
  PackedMatrix matrix;

  TWINMOE_SHARED bool read(Spot spot, Chunk& values) const {
    const Values row{&source.rows.at<char>(spot.row, 0), source.dtype};
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; ++i)
      values[i] = row.real(matrix.input_of(spot.expert, spot.chunk * kChunk + i));
    return true;
  }
};

// Fake quantization, for the 16-bit tensor cores: this and `RoundedNvfp4` quantize, and store the
// dequantized values in 16 bits.
struct RoundedFp8 : HalfRows {
  static constexpr bool kSharesScales = true;

  TWINMOE_SHARED Words encode(Spot spot, const Chunk& values, float largest) const {
    return HalfRows::encode(spot, QuantizedChunk<Fp8Recipe>::of({}, values, largest, 1).values(),
                            0);
  }
};

// The stored values are exact, and stay multiplied by a calibrated scale. With `Spans`, 128 values
// share a range as in `RangedNvfp4Rows`, so that a token has the same bits on its own rank and on
// another. Down's inputs never travel, so there each chunk has its own range, which needs no
// shuffles.
template <bool Spans>
struct RoundedNvfp4 : HalfRows {
  static constexpr bool kSharesScales = Spans;

  GlobalScale calibrated;

  TWINMOE_SHARED Words encode(Spot spot, const Chunk& values, float largest) const {
    const auto quantized = RangedNvfp4Chunk::of(values, largest, calibrated, spot.expert);
    return HalfRows::encode(spot, quantized.values(), 0);
  }
};

// Stores a GEMM's outputs as [gate | up] in checkpoint order. They come in the order of `down`'s
// columns, and alternate between the two if `paired`.
struct Unshuffled : HalfRows {
  PackedMatrix down;
  bool paired;
  int part;  // if not `paired`: 0 for the gate, 1 for up

  TWINMOE_SHARED void store(Spot spot, const Words& words) const {
    const auto value = [&](int i) -> uint16_t { return words[i / 2] >> i % 2 * 16; };
    TWINMOE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      const int output = spot.chunk * kChunk + i;
      const int channel = down.input_of(spot.expert, paired ? output / 2 : output);
      rows.at<uint16_t>(spot.row, (paired ? i % 2 : part) * down.columns + channel) = value(i);
    }
  }
};

}  // namespace twinmoe
