// Weights are decoded to float32 a few rows at a time, and each such strip is multiplied with a
// block of one expert's tokens. formats/layout.h defines atoms (64 x 64 weights) and panels.
#include "cpu/project.h"

#include <vector>

#include "cpu/decode.h"
#include "cpu/dots.h"
#include "cpu/parallel.h"

namespace twinmoe::cpu {
namespace {

// Decodes kDotRows whole rows, each in `column_at`'s order.
template <class Codec>
TWINMOE_CPU_CLONES void decode_rows(const PackedMatrix& matrix, int expert, int first_row,
                                    float* decoded) {
  const int length = matrix.atoms() * kAtom;
  for (int atom = 0; atom < matrix.atoms(); ++atom) {
    for (int r = 0; r < kDotRows; r += 2) {
      float* even = decoded + r * length + atom * kAtom;
      decode_pair<Codec>(matrix, expert, first_row + r, atom, even, even + length);
    }
  }
}

// Copies a block's input rows as float32, in `column_at`'s order and padded with zeros.
template <class T>
void gather_inputs(const gemm::Projection& projection, RowBlock block, std::vector<float>& inputs) {
  const int columns = projection.matrix.columns, length = round_up(columns, kAtom);
  inputs.resize(block.count * length);
  for (int t = 0; t < block.count; ++t) {
    const int row = block.first + t;
    const int64_t source = projection.input_rows ? projection.input_rows[row] : row;
    const T* input = static_cast<const T*>(projection.input) + source * columns;
    for (int first = 0; first < length; first += kAtom) {
      TWINMOE_UNROLL
      for (int position = 0; position < kAtom; ++position) {
        const int column = first + column_at(position);
        inputs[t * length + first + position] = column < columns ? widen(input[column]) : 0;
      }
    }
  }
}

// The epilogue for one token's kDotRows outputs from `first` on: global scale, bias, routing weight
// and activation, in the GPU's order.
template <class T>
void store_outputs(const gemm::Projection& projection, int expert, int64_t row, int first,
                   float* sums) {
  const PackedMatrix& matrix = projection.matrix;
  const Activation& activation = projection.activation;
  const float weight = projection.row_weights ? projection.row_weights[row] : 1;
  for (int r = 0; r < kDotRows; ++r) {
    const float bias =
        matrix.bias.data ? matrix.bias.real(matrix.bias_index(expert, first + r)) : 0;
    const float sum = matrix.apply_global_scale(sums[r], expert, first + r);
    sums[r] = projection.weight_inputs ? sum * weight + bias : (sum + bias) * weight;
  }
  if (T* const saved = static_cast<T*>(projection.preactivations)) {
    const int64_t slot = projection.row_slots ? projection.row_slots[row] : row;
    for (int r = 0; r < kDotRows; ++r) {
      const int column = projection.unpairs ? (r % 2 * matrix.rows + first + r) / 2 : first + r;
      saved[(slot * matrix.stack + matrix.part) * matrix.rows + column] =
          narrow<T>(projection.to_save(sums[r], r));
    }
  }
  T* output = static_cast<T*>(projection.output);
  if (!output) return;
  const int64_t start = row * matrix.rows + first;
  for (int r = 0; r < kDotRows; ++r) {
    if (!activation.gated()) {
      const bool relu2 = activation.kind == Activation::Kind::kRelu2;
      output[start + r] = narrow<T>(relu2 ? Activation::relu2(sums[r]) : sums[r]);
    } else if (projection.finds_gate()) {
      output[start + r] = narrow<T>(activation.apply_gate(widen(output[start + r]), sums[r]));
    } else if (r % 2 == 0) {
      output[(start + r) / 2] = narrow<T>(activation.apply_gate(sums[r], sums[r + 1]));
    }
  }
}

// A task is 64 outputs (a panel) for one block of tokens. Consecutive tasks share their inputs.
template <class T, class Codec>
void run_tasks(const gemm::Projection& projection, int64_t begin, int64_t end) {
  const PackedMatrix& matrix = projection.matrix;
  const int length = matrix.atoms() * kAtom;
  std::vector<float> inputs, decoded(kDotRows * length);
  float sums[kBlockRows][kDotRows];
  for (int64_t task = begin; task < end; ++task) {
    const RowBlock block = projection.blocks[task / matrix.panels()];
    const int first = task % matrix.panels() * kAtom;
    if (task == begin || first == 0) gather_inputs<T>(projection, block, inputs);
    for (int row = first; row < std::min(first + kAtom, matrix.rows); row += kDotRows) {
      decode_rows<Codec>(matrix, block.expert, row, decoded.data());
      dot_rows(decoded.data(), inputs.data(), block.count, length, sums);
      for (int t = 0; t < block.count; ++t) {
        store_outputs<T>(projection, block.expert, block.first + t, row, sums[t]);
      }
    }
  }
}

}  // namespace

void project(const gemm::Projection& projection, Dtype dtype) {
  const PackedMatrix& matrix = projection.matrix;
  const int64_t tasks = int64_t{projection.blocks.count()} * matrix.panels();
  with_half_type(dtype, [&]<class T>(T) {
    with_codec(matrix.format, matrix.codes.dtype, [&]<class Codec>(Codec) {
      parallel_for(tasks, kAtom * matrix.columns / 2, [&](int64_t begin, int64_t end) {
        run_tasks<T, Codec>(projection, begin, end);
      });
    });
  });
}

}  // namespace twinmoe::cpu
