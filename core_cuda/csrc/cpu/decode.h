// Decodes packed weights to float32, for both directions of the GEMM.
#pragma once

#include "formats/packed.h"

namespace twinmoe::cpu {

// In an atom of 4-bit codes, rows 2p and 2p + 1 fill 16 consecutive words, and the fields of a word
// alternate between the two rows. So one shift and mask of those words yields 16 weights of a row,
// though not in column order. A dot product does not mind, if the inputs are shuffled alike:
// `column_at` gives the column that comes at each of an atom's 64 positions.
constexpr int kPairWords = 16;
constexpr int column_at(int position) {
  return AtomLayout<4>::cell({position % kPairWords, position / kPairWords * 2}).column;
}

using Ints [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = int32_t;
using Floats [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;

// The unscaled weights at `position` and the next seven, in row 0 or 1 (`second`) of a pair.
template <class Codec>
void decode_eight(const uint32_t* words, int second, int position, Floats& values) {
  if constexpr (Codec::kBits == 4) {
    const Ints all = *reinterpret_cast<const Ints*>(words + position % kPairWords);
    const Ints fields = all >> 4 * (position / kPairWords * 2 + second) & 15;
    if constexpr (Codec::kScales == Scales::kFloat) {
      values = __builtin_convertvector(fields, Floats);
    } else {
      const Floats magnitudes = __builtin_shuffle(Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6}, fields);
      values = fields >= 8 ? -magnitudes : magnitudes;
    }
  } else {
    TWINMOE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const auto place = AtomLayout<Codec::kBits>::place({second, column_at(position + i)});
      values[i] = Codec::value(read_field<Codec::kBits>(words[place.word], place.field));
    }
  }
}

// Decodes rows `row` and `row + 1` of one atom.
template <class Codec>
void decode_pair(const PackedMatrix& matrix, int expert, int row, int atom, float* even,
                 float* odd) {
  const uint32_t* words = matrix.atom<Codec::kBits>(expert, row / kAtom, atom) +
                          AtomLayout<Codec::kBits>::place({row % kAtom, 0}).word;
  TWINMOE_UNROLL
  for (int second = 0; second < 2; ++second) {
    // Position p lies in the atom's 16-column fragment p % 4, so one vector of scales serves every
    // eight positions. Only NVFP4 has a scale for each fragment; other groups span two or more.
    Floats scales{}, zeros{};
    TWINMOE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int fragment = Codec::kScales == Scales::kE4M3 ? i % 4 : i & 2;
      const int64_t index =
          matrix.scale_index(expert, row + second, atom * kAtom + fragment * kMmaK);
      scales[i] = matrix.scale<Codec>(index);
      zeros[i] = matrix.zero<Codec>(index);
    }
    TWINMOE_UNROLL
    for (int position = 0; position < kAtom; position += 8) {
      Floats values{};
      decode_eight<Codec>(words, second, position, values);
      *reinterpret_cast<Floats*>((second ? odd : even) + position) = (values - zeros) * scales;
    }
  }
}

}  // namespace twinmoe::cpu
