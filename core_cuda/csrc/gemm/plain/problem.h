// Grouped GEMMs with a small matrix that is not packed: a LoRA factor, or the router's weight in
// the backward pass. Operands of any float dtype are rounded to bfloat16, and sums are float32.
#pragma once

#include "common/device.h"
#include "tokens/grouping.h"
#include "tokens/row_view.h"

namespace twinmoe::gemm {

// One row of an operand, which is zero outside the columns [begin, end).
struct Span {
  Row row;  // from `begin` on
  int begin, end;
  const int* order;  // where each column is stored; may be null

  // Whether its octets are stored as such.
  TWINMOE_SHARED bool whole() const { return !order && (end - begin) % kOctet == 0; }
  TWINMOE_SHARED bool holds(int column) const { return column >= begin && column < end; }

  TWINMOE_SHARED Octet load(int column) const {
    Octet values{};
    if (!holds(column)) return values;
    if (whole()) return row.octet(column - begin);
    TWINMOE_UNROLL
    for (int i = 0; i < kOctet; ++i) values[i] = column + i < end ? row.real(place(column + i)) : 0;
    return values;
  }

  TWINMOE_SHARED void store(int column, const Octet& values) const {
    if (!holds(column)) return;
    if (whole()) return row.store(column - begin, values);
    TWINMOE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      if (column + i < end) row.store(place(column + i), values[i]);
    }
  }

 private:
  TWINMOE_SHARED int place(int column) const {
    return Channels{end - begin, order}(0, column - begin).channel;
  }
};

// Each expert's A, [rank][inputs], or B, [outputs][rank], in the order of the packed weights.
//
// Gate and up count as one projection, whose rank is the sum of theirs, each padded to whole
// octets. Its A is one above the other, and its B is zero where an output is not the rank's own.
struct Factor {
  const void* parts[2];
  int ranks[2];  // 0 for a part without LoRA
  Dtype dtype;
  bool is_b;
  Channels channels;
  int length;  // its inputs or outputs, of both parts together

  TWINMOE_SHARED int first_rank(int part) const { return part ? round_up(ranks[0], kOctet) : 0; }
  TWINMOE_SHARED int rank() const { return first_rank(1) + round_up(ranks[1], kOctet); }
  TWINMOE_SHARED int rows() const { return is_b ? length : rank(); }
  TWINMOE_SHARED int columns() const { return is_b ? rank() : length; }

  // Whether it is stored in whole octets, and in the order of the packed weights.
  TWINMOE_SHARED bool whole() const {
    return !channels.order && (is_b ? ranks[0] | ranks[1] : length) % kOctet == 0;
  }

  TWINMOE_SHARED Span span(int expert, int row) const {
    if (row >= rows()) return {};
    const auto [part, channel] =
        is_b ? channels(expert, row) : Channels::Place{row >= first_rank(1), 0};
    const Row start{{part ? parts[1] : parts[0], dtype}};
    const int rank = part ? ranks[1] : ranks[0], first = first_rank(part);
    const int64_t before = int64_t{expert} * channels.width;
    if (is_b) return {start.from((before + channel) * rank), first, first + rank, nullptr};
    return {start.from(before * rank + int64_t{row - first} * length), 0,
            row - first < rank ? length : 0, channels.order ? channels.order + before : nullptr};
  }
};

// Row `index` of a block.
TWINMOE_SHARED Span span_of(const RowView& rows, RowBlock block, int index) {
  return index < block.count ? Span{rows[block.first + index], 0, rows.width, nullptr} : Span{};
}

// What rounding to bfloat16 leaves out. Products with it restore an operand's precision.
TWINMOE_SHARED Octet remainder_of(Octet values) {
  const Octet rounded = widen(narrow_octet<Bfloat16>(values), Dtype::kBfloat16);
  TWINMOE_UNROLL
  for (int i = 0; i < kOctet; ++i) values[i] -= rounded[i];
  return values;
}

// output = scale * row weight * input x factor + addend, for each block of one expert's rows.
struct FactorProduct {
  enum class Remainder { kNone, kOfInput, kOfFactor };  // which stands in for its operand

  RowBlocks blocks;
  int max_blocks;
  RowView input;
  Factor factor;
  bool transposed;  // the factor is, as in the forward pass
  RowView output;
  const void* addend = nullptr;  // like the output, if that is 16-bit, and it may be the output
  float scale = 1;
  const float* row_weights = nullptr;
  Remainder remainder = Remainder::kNone;

  // `offset` is an octet's in the output.
  TWINMOE_SHARED HalfOctet added(int64_t offset) const {
    return addend ? Row{{addend, Dtype::kBfloat16}}.from(offset).words(0) : HalfOctet{};
  }

  TWINMOE_SHARED void finish(int row, int64_t offset, Octet sums, const HalfOctet& words) const {
    const float weight = row_weights ? scale * row_weights[row] : scale;
    const Octet more = widen(words, output.values.dtype);
    TWINMOE_UNROLL
    for (int i = 0; i < kOctet; ++i) sums[i] = fmaf(sums[i], weight, more[i]);
    Row{output.values}.from(offset).store(0, sums);
  }
};

// Each expert's `gradient` = left^T x right, over all its rows in their order.
struct FactorGradient {
  RowBlocks rows;  // a block for each expert
  int experts;
  RowView left, right;
  Factor gradient;
};

// What a thread block computes: m x n outputs, from k-tiles of `k`.
struct PlainTile {
  static constexpr int kThreads = 256, kStages = 3;
  static constexpr int kPadding = 8;  // after a row in shared memory, against bank conflicts

  int m, n, k;
  int warps_m;  // of the eight, those that divide m

  constexpr int stage_bytes() const {  // for either layout of each operand
    return 2 * ((m + n) * k + kPadding * ((m > k ? m : k) + (n > k ? n : k)));
  }
  constexpr int result_bytes() const { return 4 * m * (n + kPadding); }
};

constexpr PlainTile kToRank{64, 32, 128, 4}, kFromRank{64, 128, 32, 2};
constexpr PlainTile kGradientOfA{32, 128, 64, 1}, kGradientOfB{128, 32, 64, 8};

struct FactorProductLaunch {
  static constexpr char kName[] = "factor_product";

  gpu::LaunchConfig config;
  FactorProduct product;
  bool to_rank;  // which of the two tiles it takes
};

struct FactorGradientLaunch {
  static constexpr char kName[] = "factor_gradient";

  gpu::LaunchConfig config;
  FactorGradient gradient;
};

void launch(const gpu::Launcher& launcher, const FactorProductLaunch& product);
void launch(const gpu::Launcher& launcher, const FactorGradientLaunch& gradient);

}  // namespace twinmoe::gemm
