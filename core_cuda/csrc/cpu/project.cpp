#include "cpu/project.h"

#include <vector>

#include "cpu/dots.h"
#include "cpu/parallel.h"

namespace twinmoe::cpu {
namespace {

// In a square, rows 2p and 2p + 1 of int4 fill 16 consecutive words, and each field of those words
// belongs to one of the rows. So a shift and a mask yield 16 of a row's weights, in this order.
// Inputs are shuffled to match, once for all outputs.
constexpr int kPairWords = 16;
constexpr int column_at(int position) {
  return SquareLayout<4>::cell({position % kPairWords, position / kPairWords * 2}).column;
}

// Decodes rows `row` and `row + 1` of one square.
template <class Codec>
void decode_pair(const PackedMatrix& matrix, int expert, int row, int square, float* even,
                 float* odd) {
  using Layout = SquareLayout<Codec::kBits>;
  const uint32_t* words = matrix.square<Codec::kBits>(expert, row / kSquare, square) +
                          Layout::place({row % kSquare, 0}).word;
  for (int second = 0; second < 2; ++second) {
    float* __restrict decoded = second ? odd : even;
    if constexpr (std::is_same_v<Codec, Int4>) {
      using Ints [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = int32_t;
      using Floats [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;
      const auto scale_of = [&](int column) {
        return matrix.scales.real(matrix.scale_index(expert, row + second, column));
      };
      const float a = scale_of(square * kSquare), b = scale_of(square * kSquare + kSquare / 2);
      const Floats scales = {a, a, b, b, a, a, b, b};
#pragma GCC unroll 8
      for (int position = 0; position < kSquare; position += 8) {
        const Ints fields = *reinterpret_cast<const Ints*>(words + position % kPairWords);
        const Ints values = (fields >> 4 * (position / kPairWords * 2 + second) & 15) - 8;
        *reinterpret_cast<Floats*>(decoded + position) =
            __builtin_convertvector(values, Floats) * scales;
      }
    } else {
#pragma GCC unroll 64
      for (int position = 0; position < kSquare; ++position) {
        const auto place = Layout::place({second, column_at(position)});
        decoded[position] = Codec::value(read_field<Codec>(words[place.word], place.field));
      }
    }
  }
}

template <class Codec>
TWINMOE_CPU_CLONES void decode_rows(const PackedMatrix& matrix, int expert, int first_row,
                                    float* decoded) {
  const int length = matrix.squares() * kSquare;
  for (int square = 0; square < matrix.squares(); ++square) {
    for (int r = 0; r < kDotRows; r += 2) {
      float* even = decoded + r * length + square * kSquare;
      decode_pair<Codec>(matrix, expert, first_row + r, square, even, even + length);
    }
  }
}

template <class T>
void gather_inputs(const marlin::Projection& projection, RowBlock block,
                   std::vector<float>& inputs) {
  const int columns = projection.matrix.columns, length = round_up(columns, kSquare);
  inputs.resize(block.count * length);
  for (int t = 0; t < block.count; ++t) {
    const int row = block.first + t;
    const int64_t source = projection.input_rows ? projection.input_rows[row] : row;
    const T* input = static_cast<const T*>(projection.input) + source * columns;
    for (int first = 0; first < length; first += kSquare) {
#pragma GCC unroll 64
      for (int position = 0; position < kSquare; ++position) {
        const int column = first + column_at(position);
        inputs[t * length + first + position] = column < columns ? widen(input[column]) : 0;
      }
    }
  }
}

template <class T>
void store_outputs(const marlin::Projection& projection, int64_t row, int first,
                   const float* sums) {
  T* output = static_cast<T*>(projection.output);
  const int64_t start = row * projection.matrix.rows + first;
  if (projection.row_weights) {
    for (int r = 0; r < kDotRows; ++r) {
      output[start + r] = narrow<T>(sums[r] * projection.row_weights[row]);
    }
  } else {
    for (int r = 0; r < kDotRows; r += 2) {
      output[(start + r) / 2] = narrow<T>(sums[r] / (1 + std::exp(-sums[r])) * sums[r + 1]);
    }
  }
}

// A task is one panel of one block of rows.
template <class T, class Codec>
void run_tasks(const marlin::Projection& projection, const RowBlock* blocks, int64_t begin,
               int64_t end) {
  const PackedMatrix& matrix = projection.matrix;
  const int length = matrix.squares() * kSquare;
  std::vector<float> inputs, decoded(kDotRows * length);
  float sums[kBlockRows][kDotRows];
  for (int64_t task = begin; task < end; ++task) {
    const RowBlock block = blocks[task / matrix.panels()];
    const int first = task % matrix.panels() * kSquare;
    if (task == begin || first == 0) gather_inputs<T>(projection, block, inputs);
    for (int row = first; row < std::min(first + kSquare, matrix.rows); row += kDotRows) {
      decode_rows<Codec>(matrix, block.expert, row, decoded.data());
      dot_rows(decoded.data(), inputs.data(), block.count, length, sums);
      for (int t = 0; t < block.count; ++t) {
        store_outputs<T>(projection, block.first + t, row, sums[t]);
      }
    }
  }
}

}  // namespace

void project(const marlin::Projection& projection, const Grouping& grouping, Dtype dtype) {
  const PackedMatrix& matrix = projection.matrix;
  const int64_t tasks = int64_t{*grouping.block_count} * matrix.panels();
  with_half_type(dtype, [&]<class T>(T) {
    with_codec(matrix.format, matrix.codes.dtype, [&]<class Codec>(Codec) {
      parallel_for(tasks, kSquare * matrix.columns / 2, [&](int64_t begin, int64_t end) {
        run_tasks<T, Codec>(projection, grouping.blocks, begin, end);
      });
    });
  });
}

}  // namespace twinmoe::cpu
