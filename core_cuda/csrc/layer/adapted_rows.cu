// A thread block walks along 32 rows, in tiles of 128 channels, of which a warp has 16 x 32.
//
// Rows are the MMAs' M. Channels are the N of ranked x B^T, and then the K of `next`, whose A
// fragments therefore are the first product's accumulators. Fragment j's column n stands for the
// channel n / 2 * 8 + 2 j + n % 2, so that over four fragments a lane has a whole octet.
#include "layer/adapted_rows.h"

#include "common/fragments.cuh"
#include "common/launch.cuh"
#include "ptx/sm90.cuh"
#include "ptx/transpose.cuh"

namespace twinmoe::gpu {
namespace {

using Launch = AdaptedRowsLaunch;
using enum AdaptedRows::Then;

constexpr int kRows = Launch::kRows, kChannels = Launch::kChannels, kOctets = kChannels / kOctet;
constexpr int kFragsN = kOctet / 2, kWarpsN = kChannels / (kFragsN * kMmaN);
constexpr int kRowThreads = Launch::kThreads / kRows;  // that load a row, and sum it up in the end
constexpr int kRankOctets = Launch::kRanks / kOctet;

// Has 16 ranks of each part. A tile takes as many stages as its ranks need, and the last one brings
// `source` and `inner`. Rows are padded against bank conflicts.
struct Stage {
  HalfOctet source[kRows][2 * kOctets + 1];
  HalfOctet inner[kRows][kOctets + 1];  // going forward, the rows of `next`'s A
  HalfOctet ranked[kRows][2 * 2 + 1];
  HalfOctet b[2][kChannels * 2];

  // Swizzled for the channels that share a fragment.
  static __device__ unsigned in_b(unsigned channel, unsigned octet) {
    return (2 * channel + octet) ^ (channel / 8 % 2 + channel / 16 % 2 * 4);
  }
};

// What each warp has summed along a span.
using WarpSums = Octet[kWarpsN][kRows][RowSpans::kOctets];

static_assert(2 * sizeof(Stage) <= Launch::kSharedBytes && sizeof(WarpSums) <= sizeof(Stage));
static_assert(RowSpans::kChannels % kChannels == 0);

__device__ Octet& span_sums(const AdaptedRows& rows, int row, int span, int octet) {
  const int spans = RowSpans::count(rows.source.width);
  return rows.span_sums[(row * spans + span) * RowSpans::kOctets + octet];
}

// Stores one octet of a whole row's sums.
__device__ __forceinline__ void finish_row(const AdaptedRows& rows, bool with_next, int row,
                                           int octet, const Octet& sums) {
  const bool backward = rows.then == kDifferentiate;
  if (backward && octet == kRankOctets)
    rows.store_weight_gradient(row, sums[0] + sums[2] + sums[4] + sums[6]);
  if (!with_next || octet >= kRankOctets) return;
  const gemm::FactorProduct& next = rows.next;
  const int part = backward && octet >= 2, rank = (octet - 2 * part) * kOctet;
  if (rank < (part ? next.factor.ranks[1] : next.factor.ranks[0]))
    next.finish(row, next.output.offset(row) + next.factor.first_rank(part) + rank, sums, {});
}

template <AdaptedRows::Then Then>
class Walk {
 public:
  __device__ __forceinline__ Walk(const AdaptedRows& rows, RowBlock block, bool with_next,
                                  Stage* stages)
      : rows_(rows), block_(block), with_next_(Then != kStore && with_next), stages_(stages) {
    source_ = rows.source.rows.values.as<Bfloat16>() + rows.source.rows.offset(at(shared_row()));
    ranked_ = rows.ranked.values.as<Bfloat16>() + rows.ranked.offset(at(shared_row()));
  }

  __device__ __forceinline__ void run(int begin, int end) {
    int slot = 0;
    load(stages_[slot], begin, 0);
#pragma unroll 1
    for (int first = begin; first < end; first += kChannels) {
      const bool idle = warp() / kWarpsN * kMmaM >= block_.count;
      AccFragment terms[2][kFragsN] = {};
#pragma unroll 1
      for (int rank = 0;; rank += kMmaK) {
        ptx::cp_async_commit();
        ptx::cp_async_wait<0>();
        __syncthreads();
        const bool last = is_last(rank);
        const int next = last ? first + kChannels : first;
        slot ^= 1;
        if (next < end) load(stages_[slot], next, last ? 0 : rank + kMmaK);
        if (!idle) add_ranks(stages_[slot ^ 1], rank, terms);
        if (last) break;
      }
      if (!idle) finish(stages_[slot ^ 1], first, terms);
      const int next = first + kChannels;
      if (Then != kStore && (next % RowSpans::kChannels == 0 || next >= end))
        end_span(stages_[slot ^ 1], first < RowSpans::kChannels, next >= end);
    }
    __syncthreads();
  }

 private:
  static __device__ int warp() { return threadIdx.x / kLanes; }
  static __device__ unsigned lane() { return threadIdx.x % kLanes; }
  static __device__ int shared_row() { return threadIdx.x / kRowThreads; }
  // Of the lane's accumulators, within the tile.
  static __device__ int own_row(int i) { return warp() / kWarpsN * kMmaM + i * 8 + lane() / 4; }
  static __device__ int own_octet() { return warp() % kWarpsN * 4 + lane() % 4; }

  __device__ int at(int row) const { return block_.first + min(row, block_.count - 1); }
  __device__ int ranks(int part) const { return rows_.b.ranks[Then == kStore ? 0 : part]; }
  __device__ bool is_last(int rank) const { return rank + kMmaK >= max(ranks(0), ranks(1)); }

  // Of rows without places. The source's dtype is 16-bit, and that of gradients bfloat16.
  __device__ Row row_of(const RowView& rows, int row) const {
    const uint64_t offset = uint64_t{unsigned(block_.first + row)} * unsigned(rows.stride);
    return {
        {rows.values.as<Bfloat16>() + offset, Then == kDifferentiate ? Dtype::kBfloat16 : dtype()}};
  }
  __device__ Dtype dtype() const {
    return rows_.source.rows.values.dtype == Dtype::kBfloat16 ? Dtype::kBfloat16 : Dtype::kFloat16;
  }

  // Channels and ranks past the end are zero. Rows past the end are stale, and never stored.
  __device__ __forceinline__ void load(Stage& stage, int first, int rank) const {
    const SplitRows& source = rows_.source;
    const int row = shared_row(), own = threadIdx.x % kRowThreads;
    const bool wanted = row < block_.count;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (rank >= ranks(part)) continue;
      const unsigned channel = threadIdx.x / 2, octet = threadIdx.x % 2;
      const int column = rank + octet * kOctet, own_channel = first + channel;
      const gemm::Factor& b = rows_.b;
      const int64_t line = int64_t{block_.expert} * b.channels.width + own_channel +
                           (Then == kStore ? part * source.width : 0);
      ptx::cp_async_zfill_if(true, &stage.b[part][Stage::in_b(channel, octet)],
                             static_cast<const Bfloat16*>(b.parts[Then == kStore ? 0 : part]) +
                                 line * ranks(part) + column,
                             column < ranks(part) && own_channel < source.width);
      ptx::cp_async_zfill_if(wanted && own / 2 == part, &stage.ranked[row][2 * part + octet],
                             ranked_ + column + (Then == kStore ? 0 : part * ranks(0)),
                             column < ranks(part));
    }
    if (!is_last(rank)) return;
#pragma unroll
    for (int i = 0; i < 2 * kOctets / kRowThreads; ++i) {
      const int octet = own + i * kRowThreads, part = i * kRowThreads / kOctets;
      const int channel =
          first + (source.paired ? octet * kOctet / 2 : (octet - part * kOctets) * kOctet);
      const int column = source.paired ? 2 * channel : channel + part * source.width;
      ptx::cp_async_zfill_if(wanted && (part == 0 || source.two), &stage.source[row][octet],
                             source_ + column, channel < source.width);
    }
#pragma unroll
    for (int octet = own, i = 0; i < kOctets / kRowThreads; ++i, octet += kRowThreads) {
      const int channel = first + octet * kOctet;
      if (Then == kDifferentiate) {
        ptx::cp_async_zfill_if(wanted, &stage.inner[row][octet],
                               row_of(rows_.inner, row).from(channel).data, channel < source.width);
      } else if (with_next_) {
        const char* const a = rows_.next.factor.find<false>(block_.expert, row, channel);
        ptx::cp_async_zfill_if(true, &stage.inner[row][octet], a, a);
      }
    }
  }

  // The lane's address for B's matrices of fragments j and j + 1, each by two octets of ranks.
  static __device__ const HalfOctet* b_matrices(const Stage& stage, int part, int j) {
    const unsigned n = lane() % 8, octet = warp() % kWarpsN * 4 + n / 2;
    const unsigned channel = octet * kOctet + 2 * (j + lane() / 16) + n % 2;
    return &stage.b[part][Stage::in_b(channel, lane() / 8 % 2)];
  }

  __device__ __forceinline__ void add_ranks(const Stage& stage, int rank,
                                            AccFragment (&terms)[2][kFragsN]) const {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (rank >= ranks(part)) continue;
      uint32_t a[4], b[4];
      ptx::ldmatrix(a,
                    &stage.ranked[warp() / kWarpsN * kMmaM + lane() % 16][2 * part + lane() / 16]);
#pragma unroll
      for (int j = 0; j < kFragsN; ++j) {
        if (j % 2 == 0) ptx::ldmatrix(b, b_matrices(stage, part, j));
        ptx::mma_bf16(terms[part][j].values, a, b[j % 2 * 2], b[j % 2 * 2 + 1]);
      }
    }
  }

  __device__ __forceinline__ void finish(const Stage& stage, int first,
                                         const AccFragment (&terms)[2][kFragsN]) {
    const SplitRows& source = rows_.source;
    const int channel = first + own_octet() * kOctet;
    HalfOctet results[2][2];  // by part and row
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = own_row(i);
      const bool inside = row < block_.count && channel < source.width;
      OctetPair values = SplitRows{{}, kChannels, source.two, Then != kStore && source.paired}.load(
          {{stage.source[row], dtype()}}, own_octet() * kOctet);
#pragma unroll
      for (int k = 0; k < 2 * kOctet; ++k)
        values[k / kOctet][k % kOctet] += terms[k / kOctet][k % kOctet / 2].at(i, k % 2);
      if constexpr (Then == kActivate) {
        const Octet inputs = rows_.activate(values);
        if (inside) row_of(rows_.inner, row).store(channel, inputs);
        results[0][i] = narrow_octet<Bfloat16>(inputs);
      } else if constexpr (Then == kDifferentiate) {
        const float weight = rows_.row_weights ? rows_.row_weights[at(ptx::fresh(row))] : 1;
        const HalfOctet words = stage.inner[row][own_octet()];
        const Octet inputs = rows_.differentiate(values, widen(words, Dtype::kBfloat16), weight,
                                                 sums_[kRankOctets].at(i, 0));
        if (inside && rows_.keeps_inputs) row_of(rows_.inner, row).store(channel, inputs);
        results[0][i] = narrow_octet<Bfloat16>(values[0]);
        results[1][i] = narrow_octet<Bfloat16>(values[1]);
      }
      if (Then != kActivate && inside) source.store(row_of(rows_.target, row), channel, values);
    }
    if (with_next_) add_to_next(stage, results);
  }

  __device__ __forceinline__ void add_to_next(const Stage& stage,
                                              const HalfOctet (&results)[2][2]) {
    const auto multiply = [&](int octet, const HalfOctet(&rows)[2], int j, uint32_t b0,
                              uint32_t b1) {
      const uint32_t a[] = {rows[0][j], rows[1][j], rows[0][j + 1], rows[1][j + 1]};
      ptx::mma_bf16(sums_[octet].values, a, b0, b1);
    };
#pragma unroll
    for (int i = 0; i < kRankOctets; ++i) {
      if constexpr (Then == kActivate) {
        const HalfOctet a = stage.inner[i * kOctet + lane() / 4][own_octet()];
        multiply(i, results[0], 0, a[0], a[1]), multiply(i, results[0], 2, a[2], a[3]);
      } else if (const int part = i / 2, j = i % 2 * 2; ranks(part)) {
        uint32_t b[4];
        ptx::ldmatrix_transposed(b, b_matrices(stage, part, j));
        multiply(2 * part, results[part], j, b[0], b[2]);
        multiply(2 * part + 1, results[part], j, b[1], b[3]);
      }
    }
  }

  // Adds up the warps' sums, in the stage that they have just used.
  __device__ __forceinline__ void end_span(Stage& spare, bool is_first, bool is_last) {
    WarpSums& shared = reinterpret_cast<WarpSums&>(spare);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * RowSpans::kOctets; ++i) {
      float& pair = shared[warp() % kWarpsN][own_row(i % 2)][i / 2][lane() % 4 * 2];
      reinterpret_cast<Vector<float, 2>&>(pair) = {sums_[i / 2].at(i % 2, 0),
                                                   sums_[i / 2].at(i % 2, 1)};
    }
#pragma unroll
    for (AccFragment& fragment : sums_) fragment = {};
    __syncthreads();
    const int octet = threadIdx.x % kRowThreads, row = block_.first + shared_row();
    if (octet >= RowSpans::kOctets || shared_row() >= block_.count) return;
    Octet sums{};
#pragma unroll
    for (int i = 0; i < kWarpsN; ++i) sums += shared[i][shared_row()][octet];
    if (gridDim.y > 1) {
      span_sums(rows_, row, blockIdx.y, octet) = sums;
      return;
    }
    Octet& total = reinterpret_cast<Octet*>(stages_ + 2)[shared_row() * RowSpans::kOctets + octet];
    if (!is_first) sums += total;
    total = sums;
    if (is_last) finish_row(rows_, with_next_, row, octet, sums);
  }

  const AdaptedRows& rows_;
  RowBlock block_;
  bool with_next_;
  Stage* stages_;
  const Bfloat16 *source_, *ranked_;  // of the row that the thread loads
  AccFragment sums_[RowSpans::kOctets] = {};
};

// Along the grid's x come a block's turns, which share its factors in L2, and then the blocks.
// Those along y divide the channels. On Blackwell the derivative needs over 128 registers.
template <AdaptedRows::Then Then>
__global__ void __launch_bounds__(Launch::kThreads,
                                  Then == kStore                                       ? 3
                                  : Then == kDifferentiate && ptx::kArchitecture >= 10 ? 1
                                                                                       : 2)
    adapted_kernel(const __grid_constant__ AdaptedRows rows, unsigned turns, int channels,
                   bool with_next) {
  const auto stages = reinterpret_cast<Stage*>(ptx::pinned_shared_memory());
  const int index = blockIdx.x / turns, begin = blockIdx.y * channels;
  ptx::pdl_wait_and_trigger();
  const RowBlock block = rows.blocks[index];  // beside the count, though it may be past that
  if (index >= rows.blocks.count()) return;
#pragma unroll 1
  for (int done = blockIdx.x % turns * kRows; done < block.count; done += turns * kRows) {
    const RowBlock own{block.expert, block.first + done, min(block.count - done, kRows)};
    Walk<Then>(rows, own, with_next, stages).run(begin, min(begin + channels, rows.source.width));
  }
}

// The second launch of `RowSpans`. Its grid is the first one's along x.
__global__ void __launch_bounds__(Launch::kThreads)
    add_spans_kernel(const __grid_constant__ AdaptedRows rows, unsigned turns, bool with_next) {
  const int index = blockIdx.x / turns, octet = threadIdx.x % kRowThreads;
  ptx::pdl_wait_and_trigger();
  const RowBlock block = rows.blocks[index];
  if (index >= rows.blocks.count() || octet >= RowSpans::kOctets) return;
#pragma unroll 1
  for (int i = blockIdx.x % turns * kRows + threadIdx.x / kRowThreads; i < block.count;
       i += turns * kRows) {
    Octet sums = span_sums(rows, block.first + i, 0, octet);
#pragma unroll 4
    for (int span = 1; span < RowSpans::count(rows.source.width); ++span)
      sums += span_sums(rows, block.first + i, span, octet);
    finish_row(rows, with_next, block.first + i, octet, sums);
  }
}

}  // namespace

void launch(const Launcher& launcher, const AdaptedRowsLaunch& planned) {
  if (planned.adds_spans) {
    return launcher.launch<add_spans_kernel>(planned.config, planned.rows, unsigned(planned.turns),
                                             planned.with_next);
  }
  const auto with = [&]<AdaptedRows::Then Then>() {
    if (planned.rows.then != Then) return;
    launcher.launch<adapted_kernel<Then>>(planned.config, planned.rows, unsigned(planned.turns),
                                          planned.channels, planned.with_next);
  };
  with.template operator()<kStore>(), with.template operator()<kActivate>();
  with.template operator()<kDifferentiate>();
}

}  // namespace twinmoe::gpu
