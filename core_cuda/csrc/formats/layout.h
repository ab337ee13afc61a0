// The packed layout: weights in the order of the tensor cores' A operand, which is the same for
// mma.sync and wgmma. Rows are outputs, columns are inputs, and a code is one stored weight.
//
// A matrix is padded with zero weights to atoms of 64 x 64. A panel, 64 rows by all inputs, is
// contiguous, so any k-tile of it is one TMA load:
//
//                inputs 0..63   64..127   128..191
//                    +--------+---------+---------+
//     rows  0..63    | atom 0 | atom 1  | atom 2  |  panel 0
//                    +--------+---------+---------+
//     rows 64..127   | atom 3 | atom 4  | atom 5  |  panel 1
//                    +--------+---------+---------+
//
//   codes  [expert][panel][atom][m16 fragment: 4][vector: bits / 4][lane: 32][16 bytes]
//
// An m16 fragment is 16 of the atom's rows by its 64 inputs, which makes four m16k16 operands. A
// lane holds 2 rows x 16 inputs of it, in vectors that a warp reads without bank conflicts:
//
//   its rows in fragment     0        1        2        3
//   lanes  0..3            0, 1     2, 3     4, 5     6, 7
//   lanes  4..7            8, 9    10, 11   12, 13   14, 15
//   ...
//   lanes 28..31          56, 57   58, 59   60, 61   62, 63
//
//   lane % 4                    0              1               2               3
//   its inputs of each 16   0, 1, 8, 9    2, 3, 10, 11    4, 5, 12, 13    6, 7, 14, 15
//
// The inputs are those that the MMA prescribes. Its rows lane / 4 and lane / 4 + 8 can stand for
// any two outputs, though, and consecutive ones let a lane load their scales and store their
// results as one vector. For the same reason a GEMM may give a vector to another lane with the same
// lane % 4; see gemm/warp_tile.cuh.
//
// A lane's words go along the inputs, and a field is a code's place in a word. With 4 bits, a word
// is one m16k16 operand and a vector the whole fragment. If r is the lane's first row and k its
// first input of the operand:
//
//   bits       31..28  27..24  23..20  19..16 | 15..12  11..8   7..4    3..0
//   row        r + 1   r       r + 1   r      | r + 1   r       r + 1   r
//   input      k + 9   k + 9   k + 1   k + 1  | k + 8   k + 8   k       k
//   register   3       2       1       0      | 3       2       1       0
//
// An operand's register holds two neighbouring inputs. Their fields lie 16 bits apart, so that one
// mask extracts both. With 16 bits a word is one register.
//
// 8-bit codes are arranged so that wgmma can also read them from shared memory, as its B operand.
// Its core matrix is 8 rows of 16 bytes, here the even or the odd ones of 16 consecutive rows:
//
//   codes  [expert][panel][atom][16 rows: 4][parity: 2][16 inputs: 4][row: 8][16 bytes]
//
//   rows    0, 2, 4, 6, ..., 14 | 1, 3, 5, 7, ..., 15 | 18, 16, 22, 20, ... | 19, 17, 23, 21, ...
//   inputs  0, 1, 8, 9,  2, 3, 10, 11,  4, 5, 12, 13,  6, 7, 14, 15
//
// So ldmatrix gives each lane the same rows and inputs as above, with a word for each row. Every
// second 16 rows swap their neighbours, which spreads rows that are 4 apart over all banks.
//
// A group is the consecutive inputs that share a scale. A line is one group's 64 scales of a panel,
// in the order of the rows, so a k-tile's lines are contiguous too:
//
//   scales, zero points  [expert][panel][group][row: 64]
//   biases               [expert][panel][row: 64]
#pragma once

#include "common/scalars.h"

namespace twinmoe {

constexpr int kAtom = 64;
constexpr int kPanelFragsM = 4;  // m16 fragments across a panel

// A weight's position in its atom.
struct Cell {
  int row, column;
};

template <int Bits>
struct AtomLayout {
  static constexpr int kWords = kAtom * kAtom * Bits / 32;
  static constexpr int kFragMWords = kWords / kPanelFragsM;
  static constexpr int kFieldsPerWord = 32 / Bits;
  static constexpr int kFragmentWords = Bits / 4;  // of one lane, in an m16k16 operand

  struct Place {
    int word, field;
  };

  // `reg` counts the lane's operand registers through the whole m16 fragment.
  static TWINMOE_SHARED constexpr Place place(Cell cell) {
    if constexpr (Bits == 8) {
      const int core = (cell.row / 16 * 2 + cell.row % 2) * 4 + cell.column / 16;
      const int line = core * 8 + (cell.row / 2 % 8 ^ cell.row / 16 % 2);
      return {line * 4 + cell.column % 8 / 2, cell.column / 8 % 2 * 2 + cell.column % 2};
    }
    const int frag_m = cell.row % 8 / 2, lane = cell.row / 8 * 4 + cell.column % 8 / 2;
    const int reg = cell.column / 8 * 2 + cell.row % 2, second = cell.column % 2;
    const int word = Bits == 32 ? 2 * reg + second : reg / kPairs;
    const int field = Bits == 32 ? 0 : reg % kPairs + second * kPairs;
    return {frag_m * kFragMWords + (word / 4 * kLanes + lane) * 4 + word % 4, field};
  }

  // The inverse of `place`.
  static TWINMOE_SHARED constexpr Cell cell(Place place) {
    if constexpr (Bits == 8) {
      const int core = place.word / 32, line = place.word / 4 % 8 ^ core / 8 % 2;
      return {core / 8 * 16 + line * 2 + core / 4 % 2,
              core % 4 * 16 + place.field / 2 * 8 + place.word % 4 * 2 + place.field % 2};
    }
    const int frag_m = place.word / kFragMWords, lane = place.word / 4 % kLanes;
    const int word = place.word % kFragMWords / (4 * kLanes) * 4 + place.word % 4;
    const int reg = Bits == 32 ? word / 2 : word * kPairs + place.field % kPairs;
    const int second = Bits == 32 ? word % 2 : place.field / kPairs;
    return {lane / 4 * 8 + frag_m * 2 + reg % 2, reg / 2 * 8 + lane % 4 * 2 + second};
  }

 private:
  static constexpr int kPairs = Bits == 32 ? 1 : 16 / Bits;  // registers in a word
};

}  // namespace twinmoe
