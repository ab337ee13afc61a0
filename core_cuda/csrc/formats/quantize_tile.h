// Quantizes one tile of a `QuantizeProblem`, on the CPU or the GPU. It measures the tile's spans,
// chooses their scales, and encodes the weights, with a team of threads that supplies:
//
//   for_each(shift, count, body)   calls body(line, i) for 2^shift lines, and all i below count
//   sync()                         waits for them all
//   raise(target, value)           an atomic maximum
#pragma once

#include "formats/quantizing.h"

namespace twinmoe {

// Where a tile's rows of float weights start.
struct TileRows {
  const char *even, *odd;
  int stride;  // from a pair of rows to the next

  TWINMOE_SHARED const char* at(int row) const {
    return (row & 1 ? odd : even) + (row >> 1) * stride;
  }
};

template <class Codec, class Team>
class TileQuantizer {
 public:
  // `tables` has room for `Tile::table_bytes`.
  TWINMOE_SHARED TileQuantizer(const QuantizeProblem& problem, QuantizeProblem::Tile tile,
                               int expert, unsigned index, char* tables)
      : problem_(problem),
        result_(problem.result),
        tile_(tile),
        expert_(expert),
        first_row_(index / tile.across << tile.row_shift),
        first_column_(index % tile.across * tile.columns),
        encoders_(reinterpret_cast<Encoder<Codec>*>(tables)),
        spans_(reinterpret_cast<Span*>(encoders_ + (tile.groups << tile.row_shift))) {}

  // Without the padding.
  TWINMOE_SHARED int rows() const { return lesser(tile_.rows(), result_.rows - first_row_); }
  TWINMOE_SHARED int columns() const {
    return lesser(tile_.columns, result_.columns - first_column_);
  }

  TWINMOE_SHARED TileRows source() const {
    const bool paired = result_.paired;
    const int bytes = problem_.weights[0].element_bytes(), row_bytes = result_.columns * bytes;
    const int64_t first = ((int64_t{expert_} * result_.rows + first_row_) >> paired) * row_bytes +
                          first_column_ * bytes;
    const char* const even = problem_.weights[0].as<char>() + first;
    if (paired) return {even, problem_.weights[1].as<char>() + first, row_bytes};
    return {even, even + row_bytes, 2 * row_bytes};
  }

  // Reads no weight. The team must sync between this and `run`.
  TWINMOE_SHARED void prepare() const {
    for_each_group([&](int entry, int row, int column) {
      spans_[entry] = {};
      if (!checks() || row >= rows() || column >= columns()) return;
      const GroupScale given = read_given(row, column);
      encoders_[entry] = {given.step, given.zero};
    });
  }

  TWINMOE_SHARED void run(TileRows weights) const {
    with_weight_type([&]<class T>(T) { measure<T>(weights); });
    Team::sync();
    if (problem_.measures) return report();
    choose_scales();
    Team::sync();
    with_weight_type([&]<class T>(T) { encode<T>(weights); });
  }

 private:
  using Layout = AtomLayout<Codec::kBits>;
  static constexpr bool kIsNvfp4 = std::is_same_v<Codec, Nvfp4>;

  static TWINMOE_SHARED int lesser(int a, int b) { return a < b ? a : b; }

  template <class Body>
  TWINMOE_SHARED void with_weight_type(Body body) const {
    const Dtype dtype = problem_.weights[0].dtype;
    dtype == Dtype::kBfloat16  ? body(Bfloat16{})
    : dtype == Dtype::kFloat16 ? body(Float16{})
                               : body(float{});
  }

  TWINMOE_SHARED bool by_matrix() const { return problem_.shared_by == SharedBy::kMatrix; }

  // Whether this run finds out where the given scales are exact.
  TWINMOE_SHARED bool checks() const {
    return problem_.only_exact && problem_.measures == by_matrix();
  }

  // The tables have an entry for each group of each row.
  TWINMOE_SHARED int entry_of(int row, int column) const {
    return (column >> result_.group_shift << tile_.row_shift) + row;
  }

  TWINMOE_SHARED Span& span_of(int row, int column) const {
    const bool shared = problem_.shared_by == SharedBy::kBlockOfRows;
    return spans_[entry_of(shared ? row & result_.paired : row, column)];
  }

  // In NVFP4 gate and up count as one, since vLLM's kernels take the gate's global scale for both.
  TWINMOE_SHARED Span& matrix_of(int row) const {
    return problem_.matrices[2 * expert_ + (kIsNvfp4 ? 0 : row & result_.paired)];
  }

  template <class Body>
  TWINMOE_SHARED void for_each_group(Body body) const {
    Team::for_each(tile_.row_shift, tile_.groups, [&](int row, int group) {
      body((group << tile_.row_shift) + row, row, group << result_.group_shift);
    });
  }

  TWINMOE_SHARED int64_t scale_index(int row, int column) const {
    return result_.scale_index(expert_, first_row_ + row, first_column_ + column);
  }

  TWINMOE_SHARED GroupScale read_given(int row, int column) const {
    const PackedMatrix& given = problem_.given;
    const int64_t index = scale_index(row, column);
    const float scale = given.scale<Codec>(index);
    return {Codec::kScales == Scales::kFloat ? scale : given.scales.as<uint8_t>()[index],
            kIsNvfp4 ? given.apply_global_scale(scale, expert_, row) : scale,
            kIsInteger<Codec> ? given.zero<Codec>(index) : -0.f};
  }

  // Whether dequantizing would give these weights back, in their own dtype. Usually the first one
  // says no.
  template <class T>
  TWINMOE_SHARED bool is_on_grid(const T* weights, int count, int row, int column) const {
    const PackedMatrix& given = problem_.given;
    const int64_t index = scale_index(row, column);
    const float scale = given.scale<Codec>(index), zero = given.zero<Codec>(index);
    const Encoder<Codec> encoder = encoders_[entry_of(row, column)];
    TWINMOE_ROLLED
    for (int i = 0; i < count; ++i) {
      const float weight = widen(weights[i]);
      float back = (Codec::value(encoder.encode(weight, 0) & 0xff) - zero) * scale;
      if constexpr (kIsNvfp4) back = given.apply_global_scale(back, expert_, row);
      if constexpr (sizeof(T) == 2) back = widen(narrow<T>(back));
      if (back != weight) return false;
    }
    return true;
  }

  // A thread takes an atom's width of one row at a time, or a group if that is shorter.
  template <class T>
  TWINMOE_SHARED void measure(TileRows weights) const {
    const int length = 1 << lesser(result_.group_shift, 6);
    Team::for_each(tile_.row_shift, ceil_div(unsigned(columns()), length), [&](int row, int piece) {
      const int column = piece * length;
      if (row >= rows()) return;
      const T* const own = reinterpret_cast<const T*>(weights.at(row)) + column;
      const int count = lesser(length, columns() - column);
      Range range;
      TWINMOE_ROLLED
      for (int first = 0; first < count; first += kChunk) {
        const auto words = *reinterpret_cast<const Vector<uint32_t, 4 * sizeof(T)>*>(own + first);
        TWINMOE_UNROLL
        for (int i = 0; i < kChunk; ++i) range.add<Codec>(widen_from<T>(words.at, i));
      }
      Span& span = span_of(row, problem_.measures ? 0 : column);
      if (Codec::kZeroPoints) Team::raise(span.below, bit_cast<int>(range.below) & INT32_MAX);
      Team::raise(span.above, bit_cast<int>(range.above) & INT32_MAX);
      if (checks() && !is_on_grid(own, count, row, column)) Team::raise(span.off_grid, 1);
    });
  }

  TWINMOE_SHARED void report() const {
    Team::for_each(result_.paired, 1, [&](int part, int) {
      Span all{};
      for (int row = part; row < rows(); row += 1 + result_.paired) {
        all.above = spans_[row].above > all.above ? spans_[row].above : all.above;
        all.off_grid |= spans_[row].off_grid;
      }
      Team::raise(matrix_of(part).above, all.above);
      Team::raise(matrix_of(part).off_grid, all.off_grid);
    });
  }

  // Weights that are not finite take the recipe's scale, which is not finite either.
  TWINMOE_SHARED bool takes_given(const Span& span) const {
    return problem_.given.scales.data && !span.off_grid && span.range().magnitude() < INFINITY;
  }

  TWINMOE_SHARED void choose_scales() const {
    for_each_group([&](int entry, int row, int column) {
      const bool in_result = first_row_ + row < result_.panels() * kAtom &&
                             (first_column_ + column) >> result_.group_shift < result_.groups;
      GroupScale chosen{0, 0, 0};  // that of the padding
      if (row < rows() && column < columns()) {
        const Span own = span_of(row, column), widest = by_matrix() ? matrix_of(row) : own;
        const Range range = (kIsNvfp4 ? own : widest).range();
        chosen = takes_given(widest)
                     ? read_given(row, column)
                     : problem_.recipe.choose<Codec>(
                           range, WeightRecipe::choose_divisor(widest.range().above));
        // A quotient must not overflow, and a scale so small gives next to zero anyway.
        const bool reaches = range.magnitude() < fabsf(chosen.step) * 0x1p64f;
        encoders_[entry] = {reaches ? chosen.step : 0, chosen.zero};
      }
      // A scale for the whole row is written by the row's first tile.
      if (in_result && (first_column_ + column) % (1u << result_.group_shift) == 0)
        store(chosen, scale_index(row, column));
    });
    if (kIsNvfp4 && first_row_ + first_column_ == 0) store_global_scales();
  }

  template <class T>
  static TWINMOE_SHARED T* writable(const T* array) {
    return const_cast<T*>(array);
  }

  TWINMOE_SHARED void store(GroupScale chosen, int64_t index) const {
    const Values& scales = result_.scales;
    if constexpr (Codec::kZeroPoints) writable(result_.zeros)[index] = chosen.zero;
    if constexpr (Codec::kScales != Scales::kFloat) {
      writable(scales.as<uint8_t>())[index] = chosen.scale;
    } else if (scales.dtype == Dtype::kBfloat16) {
      writable(scales.as<Bfloat16>())[index] = narrow<Bfloat16>(chosen.scale);
    } else if (scales.dtype == Dtype::kFloat16) {
      writable(scales.as<Float16>())[index] = narrow<Float16>(chosen.scale);
    } else {
      writable(scales.as<float>())[index] = chosen.scale;
    }
  }

  TWINMOE_SHARED void store_global_scales() const {
    Team::for_each(0, 2 * kAtom, [&](int, int index) {
      const int row = index % kAtom;
      const Span matrix = matrix_of(row);
      writable(result_.global_scales_of(expert_))[index] =
          row > result_.paired  ? 0
          : takes_given(matrix) ? problem_.given.global_scales_of(expert_)[index]
          : index < kAtom       ? 1
                                : WeightRecipe::choose_divisor(matrix.range().above);
    });
  }

  // A thread takes what a lane of the GEMM will: two rows, and of each 16 columns those at
  // `in_k16` + 0, 1, 8 and 9.
  template <class T>
  TWINMOE_SHARED void encode(TileRows weights) const {
    constexpr int kK16s = kAtom / kMmaK, kWords = Layout::kFragmentWords;
    constexpr uint32_t kPadding = Codec::kZero * (~0u / ((1 << Codec::kBits) - 1));
    const int atoms = ceil_div(unsigned(columns()), kAtom);
    Team::for_each(tile_.row_shift + 1, atoms, [&](unsigned lane, int atom) {
      const int row = lane / 4 * 2, in_k16 = lane % 4 * 2, packed_row = first_row_ + row;
      const int width = row < rows() ? columns() - atom * kAtom : 0;
      const int offset = lane / 4 * weights.stride + (atom * kAtom + in_k16) * sizeof(T);
      uint32_t* const panel = writable(result_.atom<Codec::kBits>(
          expert_, unsigned(packed_row) / kAtom, unsigned(first_column_) / kAtom));
      Vector<uint32_t, kK16s> words[kWords];
      TWINMOE_UNROLL
      for (int i = 0; i < kWords * kK16s; ++i) words[i / kK16s][i % kK16s] = kPadding;
      TWINMOE_UNROLL
      for (int k16 = 0; k16 < kK16s; ++k16) {
        if (k16 * kMmaK >= width) break;
        const Encoder<Codec>* const pair = encoders_ + entry_of(row, atom * kAtom + k16 * kMmaK);
        const uint32_t even = encode_four<T>(pair[0], weights.even + offset, k16),
                       odd = encode_four<T>(pair[1], weights.odd + offset, k16);
        words[kWords - 1][k16] = odd;
        words[0][k16] = kWords == 1 ? even + (odd << 4) : even;
      }
      if (packed_row >= result_.panels() * kAtom) return;
      uint32_t* const first =
          panel + atom * Layout::kWords + Layout::place({packed_row & (kAtom - 2), in_k16}).word;
      if constexpr (kWords == 1) {
        *reinterpret_cast<Vector<uint32_t, kK16s>*>(first) = words[0];
      } else {
        TWINMOE_UNROLL
        for (int i = 0; i < 2 * kK16s; ++i)
          first[Layout::place({i / kK16s, i % kK16s * kMmaK}).word] = words[i / kK16s][i % kK16s];
      }
    });
  }

  // A code in each byte, in the layout's order.
  template <class T>
  static TWINMOE_SHARED uint32_t encode_four(Encoder<Codec> encoder, const char* row, int k16) {
    using Pair = Vector<uint32_t, sizeof(T) / 2>;
    const Pair* const pairs = reinterpret_cast<const Pair*>(row) + k16 * kMmaK / 2;
    const Pair low = pairs[0], high = pairs[4];
    const float k0 = widen_from<T>(low.at, 0), k1 = widen_from<T>(low.at, 1),
                k8 = widen_from<T>(high.at, 0), k9 = widen_from<T>(high.at, 1);
    if (Codec::kBits == 4) return encoder.encode(k0, k1) + (encoder.encode(k8, k9) << 8);
    return encoder.encode(k0, k8) + (encoder.encode(k1, k9) << 8);
  }

  const QuantizeProblem& problem_;
  const PackedMatrix& result_;
  const QuantizeProblem::Tile tile_;
  const int expert_, first_row_, first_column_;
  Encoder<Codec>* const encoders_;
  Span* const spans_;
};

}  // namespace twinmoe
