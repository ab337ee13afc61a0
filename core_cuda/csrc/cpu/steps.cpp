// The steps of training and LoRA on the CPU.
#include "layer/steps.h"

#include <atomic>

#include "cpu/decode.h"
#include "cpu/dots.h"
#include "cpu/group.h"
#include "cpu/parallel.h"

namespace twinmoe::cpu {
namespace {

struct LoneThread {
  static constexpr int kSize = 1, lane = 0;

  static float sum(float value) { return value; }
  static float max(float value) { return value; }

  static void raise(int& shared, int value) {
    std::atomic_ref<int> largest(shared);
    int seen = largest;
    while (seen < value && !largest.compare_exchange_weak(seen, value)) continue;
  }
};

// In float32, with rows padded to what `add_products` takes.
struct Matrix {
  int rows, stride;
  std::vector<float> values;

  Matrix(int rows, int columns)
      : rows(rows), stride(round_up(columns, kProductColumns)), values(int64_t{rows} * stride) {}

  // Rounded to bfloat16, as on a GPU. `spans` gives each row.
  Matrix(int rows, int columns, bool remainder, auto spans) : Matrix(rows, columns) {
    for (int row = 0; row < rows; ++row) {
      const gemm::Span span = spans(row);
      for (int column = 0; column < columns; column += kOctet) {
        const Octet wide = remainder ? gemm::remainder_of(span.load(column)) : span.load(column);
        octet(row, column) = widen(narrow_octet<Bfloat16>(wide), Dtype::kBfloat16);
      }
    }
  }

  Matrix(const RowView& view, RowBlock block, bool remainder = false)
      : Matrix(block.count, view.width, remainder,
               [&](int row) { return gemm::span_of(view, block, row); }) {}

  Matrix(const gemm::Factor& factor, int expert)
      : Matrix(factor.rows(), factor.columns(), false,
               [&](int row) { return factor.span(expert, row); }) {}

  float* operator[](int64_t row) { return values.data() + row * stride; }
  Octet& octet(int row, int column) { return reinterpret_cast<Octet&>((*this)[row][column]); }

  Matrix transposed() {
    Matrix flipped(stride, rows);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < stride; ++column) flipped[column][row] = (*this)[row][column];
    }
    return flipped;
  }

  // Adds the product of `left`, from its column `first` on, and the first `depth` rows of `right`.
  void add_product(Matrix& left, int first, Matrix& right, int depth) {
    add_products(left[0] + first, left.stride, right[0], rows, depth, stride, values.data());
  }
};

void for_each_block(const RowBlocks& blocks, int count, int64_t row_cost, auto body) {
  parallel_for(count, row_cost * blocks.rows / std::max(count, 1), [&](int64_t begin, int64_t end) {
    for (int index = begin; index < end; ++index) body(blocks[index], index);
  });
}

// A block's rows of input x factor.
Matrix multiply(const RowView& input, RowBlock block, const gemm::Factor& factor, bool transposed,
                bool remainder = false) {
  Matrix left(input, block, remainder), right(factor, block.expert);
  if (transposed) right = right.transposed();
  Matrix sums(block.count, transposed ? factor.rows() : factor.columns());
  sums.add_product(left, 0, right, input.width);
  return sums;
}

// The columns of one atom, in every panel, for a block's `inputs`. `adapted` is LoRA's term.
template <class Codec>
TWINMOE_CPU_CLONES void multiply_atoms(const gemm::BackwardGemm& gemm, RowBlock block, int atom,
                                       Matrix& inputs, Matrix& adapted) {
  const PackedMatrix& matrix = gemm.matrix;
  Matrix sums(block.count, kAtom), weights(kAtom, kAtom);
  for (int first = 0; first < matrix.rows; first += kAtom) {
    const int rows = std::min(kAtom, matrix.rows - first);
    for (int row = 0; row < rows; row += 2)
      decode_pair<Codec>(matrix, block.expert, first + row, atom, weights[row], weights[row + 1]);
    for (int row = 0; matrix.global_scales && row < rows; ++row) {
      const float scale = matrix.apply_global_scale(1, block.expert, row);
      for (int i = 0; i < kAtom; ++i) weights[row][i] *= scale;
    }
    sums.add_product(inputs, first, weights, rows);
  }
  for (int position = 0; position < kAtom; ++position) {
    const int column = atom * kAtom + column_at(position);
    for (int row = 0; column < matrix.columns && row < block.count; ++row)
      gemm.output[int64_t{block.first + row} * matrix.columns + column] =
          narrow<Bfloat16>(sums[row][position] + (adapted.rows ? adapted[row][column] : 0));
  }
}

struct StepRunner {
  void operator()(const SortRows& sort) const {
    const auto& [routing, slots, shape, grouping, counters] = sort.arguments;
    sort.batches.experts ? group(sort.batches, routing.weights, shape.capacity, grouping)
                         : group(routing, slots, shape.capacity, grouping);
  }

  // Consecutive tasks share their inputs.
  void operator()(const gemm::BackwardGemm& gemm) const {
    const PackedMatrix& matrix = gemm.matrix;
    const int64_t tasks = int64_t{gemm.blocks.count()} * matrix.atoms();
    parallel_for(tasks, kAtom * matrix.rows / 2, [&](int64_t begin, int64_t end) {
      Matrix inputs(0, 0), adapted(0, 0);
      for (int64_t task = begin; task < end; ++task) {
        const RowBlock block = gemm.blocks[task / matrix.atoms()];
        const int atom = task % matrix.atoms();
        if (task == begin || atom == 0) {
          inputs = Matrix(gemm.input, block);
          if (gemm.ranked.width) adapted = multiply(gemm.ranked, block, gemm.a, false);
        }
        with_codec(matrix.format, matrix.codes.dtype, [&]<class Codec>(Codec) {
          multiply_atoms<Codec>(gemm, block, atom, inputs, adapted);
        });
      }
    });
  }

  void operator()(const gemm::FactorCopy& copy) const {
    parallel_for(copy.blocks.count(), copy.octets() * kOctet, [&](int64_t begin, int64_t end) {
      for (int index = begin; index < end; ++index) {
        const int expert = copy.blocks[index].expert,
                  octets = copy.falls_to(index) ? copy.octets() : 0;
        for (int octet = 0; octet < octets; ++octet) copy(expert, octet);
      }
    });
  }

  void operator()(const gemm::FactorProduct& product) const {
    const gemm::Factor& factor = product.factor;
    const int64_t cost = int64_t{factor.rows()} * factor.columns() / 8;
    for_each_block(product.blocks, product.blocks.count(), cost, [&](RowBlock block, int) {
      Matrix sums = multiply(product.input, block, factor, product.transposed, product.remainder);
      for (int row = block.first; row < block.first + block.count; ++row) {
        for (int column = 0; column < product.output.width; column += kOctet) {
          const int64_t offset = product.output.offset(row) + column;
          product.finish(row, offset, sums.octet(row - block.first, column), product.added(offset));
        }
      }
    });
  }

  void operator()(const gemm::FactorGradient& problem) const {
    constexpr int kRowsAtOnce = 64;
    const gemm::Factor& gradient = problem.gradient;
    const int64_t cost = int64_t{gradient.rows()} * gradient.columns() / 8;
    for_each_block(problem.rows, problem.experts, cost, [&](RowBlock all, int expert) {
      Matrix sums(gradient.rows(), gradient.columns());
      for (int done = 0; done < all.count; done += kRowsAtOnce) {
        const RowBlock block{expert, all.first + done, std::min(kRowsAtOnce, all.count - done)};
        Matrix left = Matrix(problem.left, block).transposed(), right(problem.right, block);
        sums.add_product(left, 0, right, block.count);
      }
      for (int row = 0; row < gradient.rows(); ++row) {
        for (int column = 0; column < gradient.columns(); column += kOctet)
          gradient.span(expert, row).store(column, sums.octet(row, column));
      }
    });
  }

  void operator()(const AdaptedRows& rows) const {
    const SplitRows& source = rows.source;
    const int64_t cost = int64_t{source.rows.width} * (2 + rows.b.rank() / 8);
    for_each_block(rows.blocks, rows.blocks.count(), cost, [&](RowBlock block, int) {
      Matrix terms = rows.b.rank() ? multiply(rows.ranked, block, rows.b, true) : Matrix(0, 0);
      for (int row = block.first; row < block.first + block.count; ++row) {
        const float weight = rows.row_weights ? rows.row_weights[row] : 1;
        float dot = 0;
        for (int channel = 0; channel < source.width; channel += kOctet) {
          OctetPair values = source.load(source.rows[row], channel);
          if (terms.rows) {
            const OctetPair more =
                source.load({{terms[row - block.first], Dtype::kFloat32}}, channel);
            values[0] += more[0], values[1] += more[1];
          }
          if (rows.then == rows.kActivate) rows.inner[row].store(channel, rows.activate(values));
          if (rows.then == rows.kDifferentiate) {
            const Row inner = rows.inner[row];
            const Octet inputs = rows.differentiate(values, inner.octet(channel), weight, dot);
            if (rows.keeps_inputs) inner.store(channel, inputs);
          }
          if (rows.then != rows.kActivate) source.store(rows.target[row], channel, values);
        }
        rows.store_weight_gradient(row, dot);
      }
    });
    if (rows.next.factor.rank()) (*this)(rows.next);
  }

  void operator()(const RowTasks& tasks) const {
    constexpr int kRowCost = 2000;
    for_each_block(tasks.blocks, tasks.blocks.count(), kRowCost, [&](RowBlock block, int) {
      for (int row = block.first; row < block.first + block.count; ++row)
        std::visit([&](const auto& task) { task(LoneThread{}, block.expert, row); }, tasks.task);
    });
  }

  void operator()(const auto& other) const { run(other); }
};

}  // namespace

void run(const Steps& steps) {
  for (const Step& step : steps.list) std::visit(StepRunner{}, step);
}

}  // namespace twinmoe::cpu
