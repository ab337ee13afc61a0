// Grouped GEMMs with a small matrix that is not packed: a LoRA factor, or the router's weight in
// the backward pass. Operands of any float dtype are rounded to bfloat16, and sums are float32.
#pragma once

#include "common/device.h"
#include "common/pdl.h"
#include "common/scratch.h"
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
  int length;              // its inputs or outputs, of both parts together
  bool reordered = false;  // whether `channels` has an order, even while the scratch is sized

  TWINMOE_SHARED int first_rank(int part) const { return part ? round_up(ranks[0], kOctet) : 0; }
  TWINMOE_SHARED int rank() const { return first_rank(1) + round_up(ranks[1], kOctet); }
  TWINMOE_SHARED int rows() const { return is_b ? length : rank(); }
  TWINMOE_SHARED int columns() const { return is_b ? rank() : length; }

  // Whether it is stored in whole octets, and in the order of the packed weights.
  TWINMOE_SHARED bool whole() const {
    return !reordered && (is_b ? ranks[0] | ranks[1] : length) % kOctet == 0;
  }

  // Products read only such factors, and any other through a `FactorCopy`.
  bool loadable() const { return rank() == 0 || (whole() && dtype == Dtype::kBfloat16); }

  // Itself if it is loadable, or else the place for its copy.
  Factor as_loadable(Scratch& scratch, int experts) const {
    if (loadable()) return *this;
    Factor copy{{}, {}, Dtype::kBfloat16, is_b, {channels.width, nullptr, channels.paired}, length};
    for (int part = 0; part < 2; ++part) {
      Bfloat16* data;
      copy.ranks[part] = round_up(ranks[part], kOctet);
      scratch.take(data, int64_t{experts} * channels.width * copy.ranks[part]);
      copy.parts[part] = data;
    }
    return copy;
  }

  // The address of a whole factor's octet, or null where it is zero. Unlike `span` this does not
  // branch, so a thread's rows do not wait for each other.
  template <bool IsB>
  TWINMOE_SHARED const char* find(int expert, int row, int column, unsigned value_bytes = 2) const {
    const int index = IsB ? column : row, part = index >= first_rank(1), width = channels.width;
    const int own = index - first_rank(part), rank = part ? ranks[1] : ranks[0];
    const auto place = Channels{width, nullptr, channels.paired}(0, row);
    const bool inside =
        (own < rank) & (IsB ? (row < length) & (place.part == part) : column < width);
    const char* const start = static_cast<const char*>(part ? parts[1] : parts[0]) +
                              uint64_t{expert * value_bytes} * unsigned(width * rank);
    const unsigned offset = IsB ? place.channel * rank + own : own * width + column;
    return inside ? start + uint64_t{offset} * value_bytes : nullptr;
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

// Makes a factor loadable, for the experts that have rows.
struct FactorCopy {
  RowBlocks blocks;
  int max_blocks;
  Factor source, target;
  bool remainder = false;  // which then stands in for the source

  // An expert's blocks are consecutive, and its first one does the copying.
  TWINMOE_SHARED bool falls_to(int block) const {
    return block == 0 || blocks[block - 1].expert != blocks[block].expert;
  }

  TWINMOE_SHARED int octets() const { return target.rows() * (target.columns() / kOctet); }

  TWINMOE_SHARED void operator()(int expert, unsigned octet) const {
    const unsigned each = target.columns() / kOctet, row = octet / each;
    const Octet values = source.span(expert, row).load(octet % each * kOctet);
    target.span(expert, row)
        .store(octet % each * kOctet, remainder ? remainder_of(values) : values);
  }
};

// output = scale * row weight * input x factor + addend, for each block of one expert's rows.
struct FactorProduct {
  RowBlocks blocks;
  int max_blocks;
  RowView input;
  Factor factor;
  bool transposed;  // the factor is, as in the forward pass; only an A can be
  RowView output;
  const void* addend = nullptr;  // like the output, if that is 16-bit, and it may be the output
  float scale = 1;
  const float* row_weights = nullptr;
  bool remainder = false;  // which then stands in for the input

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
  int warps_m, warps_k;  // of the eight, those that divide m, and each k-tile

  constexpr int stage_bytes() const {  // for either layout of each operand
    return 2 * ((m + n) * k + kPadding * ((m > k ? m : k) + (n > k ? n : k)));
  }
  constexpr int result_bytes() const { return 4 * warps_k * m * (n + kPadding); }
};

// Each gives a warp 32 x 32 outputs, as fewer would take too much of shared memory's bandwidth.
constexpr PlainTile kToRank{64, 32, 128, 2, 4}, kWide{64, 128, 32, 2, 1};
constexpr PlainTile kGradientOfA{32, 256, 32, 1, 1}, kGradientOfB{256, 32, 32, 8, 1};

// No copy or gradient reads another, so each may run `beside` one that was launched just before.
struct FactorCopyLaunch {
  static constexpr char kName[] = "factor_copy";
  static constexpr int kThreads = 256;

  gpu::LaunchConfig config;
  FactorCopy copy;
  bool beside;

  Pdl::Wait wait() const { return beside ? Pdl::kAtEnd : Pdl::kForAll; }
};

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
  bool beside;
  bool experts_first;  // along the grid's x, or else the tiles are

  Pdl::Wait wait() const { return beside ? Pdl::kAtEnd : Pdl::kForAll; }
};

void launch(const gpu::Launcher& launcher, const FactorCopyLaunch& copy);
void launch(const gpu::Launcher& launcher, const FactorProductLaunch& product);
void launch(const gpu::Launcher& launcher, const FactorGradientLaunch& gradient);

}  // namespace twinmoe::gemm
