// A stable counting sort of the slots by expert, in one launch.
//
// Each thread block places one span of the slots, but counts all of them for itself. That costs a
// few microseconds of a layer that takes milliseconds, and saves a second launch at every size.
#include "marlin/fragments.cuh"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kLanes;
constexpr int kMinSpan = 256;

// Rows and blocks of rows: an expert's own, or those of all the experts before it.
struct Extent {
  int rows, blocks;

  __device__ Extent operator+(Extent other) const {
    return {rows + other.rows, blocks + other.blocks};
  }
};

struct Tally {
  int placed;  // slots that come before the one being placed
  int count;
  Extent before;
};

__device__ Extent scan_warp(Extent sum) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Extent lower{__shfl_up_sync(kWholeWarp, sum.rows, distance),
                       __shfl_up_sync(kWholeWarp, sum.blocks, distance)};
    if (threadIdx.x % kLanes >= distance) sum = sum + lower;
  }
  return sum;
}

// Finds where each expert's rows and blocks start. Returns the total in the last thread.
__device__ Extent lay_out(const GroupArguments& arguments, Extent* warp_totals, Tally* tallies) {
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int each = ceil_div(arguments.routing.experts, kThreads), first = threadIdx.x * each;
  const int end = min(first + each, arguments.routing.experts);
  Extent own{};
  for (int expert = first; expert < end; ++expert) {
    Tally& tally = tallies[expert];
    tally.count += tally.placed;
    tally.before = own;
    own = own + Extent{tally.count, ceil_div(tally.count, arguments.block_capacity)};
  }
  const Extent through = scan_warp(own);
  if (lane == kLanes - 1) warp_totals[warp] = through;
  __syncthreads();
  const Extent lower = lane < warp ? warp_totals[lane] : Extent{};
  const Extent before{__reduce_add_sync(kWholeWarp, lower.rows) + through.rows - own.rows,
                      __reduce_add_sync(kWholeWarp, lower.blocks) + through.blocks - own.blocks};
  for (int expert = first; expert < end; ++expert) {
    tallies[expert].before = tallies[expert].before + before;
  }
  __syncthreads();
  return before + own;
}

// How many earlier slots chose the same expert. The warps take turns, which keeps the sort stable.
__device__ int rank_slot(Tally* tallies, int expert, int slots) {
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const unsigned peers = __match_any_sync(kWholeWarp, expert);
  int rank = __popc(peers & ((1u << lane) - 1));
  const bool leads = rank == 0 && expert >= 0;
  int placed = 0;
  for (int turn = 0; turn * kLanes < slots; ++turn) {
    if (turn == warp && leads) {
      placed = tallies[expert].placed;
      tallies[expert].placed = placed + __popc(peers);
    }
    __syncthreads();
  }
  return rank + __shfl_sync(kWholeWarp, placed, __ffs(peers) - 1);
}

__device__ void clear(Counters counters) {
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < counters.count; i += gridDim.x * kThreads) {
    counters.values[i] = 0;
  }
}

__global__ void __launch_bounds__(kThreads) clear_kernel(Counters counters) {
  ptx::follow_previous_kernel();
  clear(counters);
}

__global__ void __launch_bounds__(kThreads) group_kernel(const GroupArguments arguments, int span) {
  const Routing& routing = arguments.routing;
  const Grouping& grouping = arguments.grouping;
  Extent* const warp_totals = reinterpret_cast<Extent*>(ptx::shared_memory());
  Tally* const tallies = reinterpret_cast<Tally*>(warp_totals + kWarps);
  for (int expert = threadIdx.x; expert < routing.experts; expert += kThreads) tallies[expert] = {};
  __syncthreads();
  ptx::follow_previous_kernel();

  clear(arguments.counters);

  const int begin = blockIdx.x * span, end = min(begin + span, arguments.slots);
  constexpr int kAtOnce = 8;  // loads in flight
  for (int first = threadIdx.x; first < arguments.slots; first += kAtOnce * kThreads) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int slot = first + i * kThreads;
      experts[i] = slot < arguments.slots ? routing.expert(slot) : -1;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (experts[i] < 0) continue;
      Tally& tally = tallies[experts[i]];
      atomicAdd(first + i * kThreads < begin ? &tally.placed : &tally.count, 1);
    }
  }
  __syncthreads();

  const Extent total = lay_out(arguments, warp_totals, tallies);
  if (blockIdx.x == 0 && threadIdx.x == kThreads - 1) *grouping.block_count = total.blocks;

  for (int first = begin; first < end; first += kThreads) {
    const int slot = first + threadIdx.x, expert = slot < end ? routing.expert(slot) : -1;
    const float weight = slot < end ? routing.weights.real(slot) : 0;
    const int rank = rank_slot(tallies, expert, min(end - first, kThreads));
    if (slot < end && expert < 0) grouping.slot_rows[slot] = -1;
    if (expert < 0) continue;

    const int count = tallies[expert].count, row = tallies[expert].before.rows + rank;
    grouping.slot_rows[slot] = row;
    grouping.row_tokens[row] = slot / routing.top_k;
    grouping.row_weights[row] = weight;
    const int size = rows_per_block(count, arguments.block_capacity);
    if (rank % size == 0) {
      const int block = tallies[expert].before.blocks + rank / size;
      grouping.blocks[block] = {expert, row, min(size, count - rank)};
    }
  }
}

}  // namespace

void launch_clear(const Launcher& launcher, Counters counters) {
  launcher.launch<clear_kernel>(1, kThreads, 0, counters);
}

void launch_group(const Launcher& launcher, const GroupArguments& arguments) {
  const int span = std::max(ceil_div(arguments.slots, launcher.device().sms), kMinSpan);
  const int shared_bytes = kWarps * sizeof(Extent) + arguments.routing.experts * sizeof(Tally);
  launcher.launch<group_kernel>(ceil_div(arguments.slots, span), kThreads, shared_bytes, arguments,
                                span);
}

}  // namespace twinmoe::gpu
