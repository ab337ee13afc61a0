// The kernel of every pass over rows. A thread takes a chunk at a time. Thread blocks read the
// batches' counts and divide only the rows that are present among them, so padding costs nothing.
#include "common/launch.cuh"
#include "tokens/batches.cuh"
#include "tokens/launches.h"
#include "tokens/row_chunks.cuh"

namespace twinmoe::gpu {
namespace {

constexpr int kWarps = RowsLaunch::kWarps, kThreads = kWarps * kLanes;
using Entry = RowsLaunch::Entry;

// Divides by multiplying, since a division's latency shows in a small pass. Exact while the value
// times the divisor is under 2^63.
struct IndexDivisor {
  uint64_t inverse;

  explicit IndexDivisor(unsigned divisor) : inverse((uint64_t{1} << 63) / divisor + 1) {}

  __device__ int divide(uint64_t value) const { return __umul64hi(2 * value, inverse); }
};

// A turn is what a warp does in one iteration: 32 consecutive chunks, which may cross rows, or its
// share of a row that has a single scale.
struct Turns {
  RowShape shape;
  unsigned lanes;          // for a row, in whole groups
  int rows_on, chunks_on;  // the step from a warp's turn to its next
  IndexDivisor by_lanes;

  Turns(const RowShape& shape, int lanes)
      : shape(shape),
        lanes(lanes),
        rows_on(kThreads / lanes),
        chunks_on(kThreads % lanes),
        by_lanes(lanes) {}

  TWINMOE_SHARED int rows(int count) const {
    return shape.zero_padding ? shape.batches.capacity : count;
  }

  TWINMOE_SHARED int count(int rows) const { return ceil_div(uint64_t(rows) * lanes, kLanes); }
};

// A row with a single scale, which a warp or the thread block takes. They read it for its amax, a
// stretch at a time and the first stretch last. That one stays in registers, and any others are
// read again from the cache. A stretch is read before it is written, so the sink may be the source.
template <class Job>
class WholeRow {
 public:
  __device__ WholeRow(const Job& job, const Turns& turns)
      : job_(job), chunks_(turns.shape.chunks), lanes_(turns.lanes) {}

  __device__ __forceinline__ void clear(Spot spot) const {
    for (; spot.chunk < chunks_; spot.chunk += lanes_) job_.clear(spot);
  }

  __device__ __forceinline__ void prefetch(int row) const {
    if constexpr (kBySlot) {
      // Only where a thread has few loads of its own in flight
      if (!job_.source.slot_rows && 2 * chunks_ <= kHeld * lanes_)
        ptx::tma_prefetch(&source().rows.template at<char>(row, 0), chunks_ * sizeof held_[0]);
    }
  }

  __device__ __forceinline__ void take(Spot first) {
    if constexpr (kBySlot) {
      if (!job_.source.locate(first)) return;
    }
    const int stretch = kHeld * lanes_;
    Largest largest;
    int start = 0;
    while (start + stretch < chunks_) start += stretch;
#pragma unroll 1
    for (; start >= 0; start -= stretch) {
      load(first, start);
      for_each_chunk(first, start, [&](Spot, const Chunk& values) { largest.add(values); });
    }
    reduce(largest);
#pragma unroll 1
    for (start = 0;;) {
      for_each_chunk(first, start,
                     [&](Spot spot, const Chunk& values) { job_.write(spot, values, largest); });
      if ((start += stretch) >= chunks_) return;
      load(first, start);
      lanes_ > kLanes ? __syncthreads() : __syncwarp();
    }
  }

 private:
  static constexpr bool kBySlot = std::is_same_v<decltype(Job::source), BySlot>;
  using Source = std::conditional_t<kBySlot, HalfRows, decltype(Job::source)>;
  // A source that reads more than one row has the registers for one chunk.
  static constexpr int kHeld = std::is_same_v<Source, HalfRows> ? RowsLaunch::kHeldChunks : 1;

  __device__ const Source& source() const {
    if constexpr (kBySlot) {
      return job_.source.source;
    } else {
      return job_.source;
    }
  }

  __device__ __forceinline__ void load(Spot first, int start) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int chunk = first.chunk + start + i * lanes_;
      held_[i] = chunk < chunks_ ? source().load({first.expert, first.row, chunk})
                                 : typename Source::Words{};
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_chunk(Spot first, int start, Body body) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int chunk = first.chunk + start + i * lanes_;
      if (chunk < chunks_) body({first.expert, first.row, chunk}, source().widen(held_[i]));
    }
  }

  __device__ __forceinline__ void reduce(Largest& largest) const {
    largest.bits = __reduce_max_sync(kWholeWarp, largest.bits);
    if (lanes_ == kLanes) return;
    uint32_t* const by_warp = reinterpret_cast<uint32_t*>(ptx::shared_memory());
    __syncthreads();
    if (threadIdx.x % kLanes == 0) by_warp[threadIdx.x / kLanes] = largest.bits;
    __syncthreads();
    largest.bits = __reduce_max_sync(kWholeWarp, by_warp[threadIdx.x % kWarps]);
  }

  const Job& job_;
  const int chunks_, lanes_;
  typename Source::Words held_[kHeld];
};

// Takes turns of one batch, from `turn` up to `end`, and returns the next one.
template <bool WholeRows, class Job>
__device__ __forceinline__ int take_turns(const Job& job, const Turns& turns, RowBlock batch,
                                          int turn, int end) {
  const uint64_t position = uint64_t(turn) * kLanes + threadIdx.x % kLanes;
  int row = turns.by_lanes.divide(position), chunk = unsigned(position) - row * turns.lanes;
#pragma unroll 1
  for (; turn < end; turn += kWarps) {
    const Spot spot{batch.expert, batch.first + row, chunk};
    const bool valid = row < batch.count;
    if constexpr (WholeRows) {
      WholeRow<Job> whole(job, turns);
      if (chunk == 0 && row + turns.rows_on < batch.count) whole.prefetch(spot.row + turns.rows_on);
      valid ? whole.take(spot) : whole.clear(spot);
    } else {
      const bool inside = chunk < turns.shape.chunks;
      if (inside && !valid && row < turns.rows(batch.count)) job.clear(spot);
      take_chunk(job, spot, turns.shape.group_shift, inside && valid);
    }
    row += turns.rows_on, chunk += turns.chunks_on;
    if (chunk >= int(turns.lanes)) ++row, chunk -= turns.lanes;
  }
  return turn;
}

// Dividing up the turns takes as long as a load, so meanwhile the `parts` thread blocks assigned to
// a small batch bring it into L2. Prefetching a large one would only delay the rows needed first.
__device__ void prefetch(const auto&, Entry, int, int) {}

__device__ void prefetch(const HalfRows& source, Entry batch, int part, int parts) {
  constexpr int kRows = 2, kMostBytes = 8 << 10;  // for a thread block
  const int rows = min(kRows, batch.count - part * kRows);
  if (rows <= 0 || batch.count > parts * kRows) return;
  ptx::tma_prefetch(&source.rows.at<char>(batch.first + part * kRows, 0),
                    min(int(rows * source.rows.stride), kMostBytes));
}

__device__ void prefetch(const SiluMul& source, Entry batch, int part, int parts) {
  prefetch(source.both, batch, part, parts);
}

// Takes `size` batches from `base` on. A thread block's turns are consecutive, since a change of
// batch costs half as much as a turn.
template <class Job, bool WholeRows>
__global__ void __launch_bounds__(kThreads, RowsLaunch::blocks_per_sm(WholeRows))
    rows_kernel(const __grid_constant__ Job job, const __grid_constant__ Turns turns, int base,
                int size, IndexDivisor by_blocks) {
  int* const totals = reinterpret_cast<int*>(ptx::shared_memory());
  Entry* const entries = reinterpret_cast<Entry*>(totals + 2 * kWarps);
  const Batches& batches = turns.shape.batches;
  const Share own(size, ceil_div(unsigned(size), kThreads));
  const int warp = uniform(threadIdx.x / kLanes);
  const int prefetched = blockIdx.x % size, part = blockIdx.x / size;
  const int parts = ceil_div(gridDim.x, unsigned(size));
  if (turns.shape.triggers_early) ptx::pdl_trigger();
  if (batches.counts.data) ptx::pdl_wait_and_trigger();
  read_batches(batches, base, own, entries, totals);
  if (batches.counts.data && prefetched >= own.begin && prefetched < own.end)
    prefetch(job.source, entries[prefetched], part, parts);
  int own_turns = 0;
  for (int i = own.begin; i < own.end; ++i)
    entries[i].end = own_turns += turns.count(turns.rows(entries[i].count));
  const PrefixSum sum = scan_block(own_turns, totals + kWarps);
  for (int i = own.begin; i < own.end; ++i) entries[i].end += sum.before;
  int share = by_blocks.divide(uint64_t{sum.total} + gridDim.x - 1);
  if (WholeRows) share = round_up(share, kWarps);  // so that no row straddles thread blocks
  const int end = min((blockIdx.x + 1) * unsigned(share), sum.total);
  __syncthreads();
  if (!batches.counts.data) {
    if (!turns.shape.beside) ptx::pdl_wait();
    ptx::pdl_trigger();
  }

  // The warp looks for its turn's batch among 32 entries at a time.
  for (int turn = blockIdx.x * share + warp, index = 0; turn < end;) {
    const int looked_at = min(index + int(threadIdx.x % kLanes), size - 1);
    const int passed = __popc(__ballot_sync(kWholeWarp, entries[looked_at].end <= turn));
    index += passed;
    if (passed == kLanes) continue;
    const Entry entry = entries[index];
    const int before = index ? entries[index - 1].end : 0;
    turn = before + take_turns<WholeRows>(job, turns, {base + index, entry.first, entry.count},
                                          turn - before, min(entry.end, end) - before);
  }
  if (blockIdx.x == 0) ptx::pdl_wait();  // every kernel must; see common/pdl.h
}

template <bool WholeRows, class Job>
void launch_job(const Launcher& launcher, const RowsLaunch& rows, const Job& job) {
  launcher.launch<rows_kernel<Job, WholeRows>>(rows.config, job,
                                               Turns(rows.problem.shape, rows.lanes), rows.first,
                                               rows.count, IndexDivisor(rows.config.grid.x));
}

}  // namespace

void launch(const Launcher& launcher, const RowsLaunch& rows) {
  std::visit(
      [&]<class Job>(const Job& job) {
        using Sink = decltype(job.sink);
        if constexpr (std::is_same_v<Sink, Fp8Rows> || std::is_same_v<Sink, RoundedFp8> ||
                      std::is_same_v<Sink, Fp8Operands>) {
          if (rows.problem.shape.group_shift == kWholeRow)
            return launch_job<true>(launcher, rows, job);
        }
        launch_job<false>(launcher, rows, job);
      },
      rows.problem.job);
}

}  // namespace twinmoe::gpu
