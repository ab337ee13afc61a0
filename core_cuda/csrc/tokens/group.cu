// Makes a `Grouping` in one launch. Every thread block counts all slots and places its own span of
// them, while one without a span lists the blocks of rows. Counting redundantly costs a few
// microseconds, and only in layers that take milliseconds.
#include "common/launch.cuh"
#include "tokens/batches.cuh"
#include "tokens/block_list.cuh"
#include "tokens/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = GroupLaunch::kThreads, kListThreads = ListBatchesLaunch::kThreads;

using Sort = CountingSort<BlockTally>;

__device__ void clear(Counters counters) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < counters.count;
       i += gridDim.x * blockDim.x) {
    counters.values[i] = 0;
  }
}

__device__ void list_rows(const BlockTally* tallies, int experts, const GroupArguments& arguments) {
  RowBlock* const rows = arguments.grouping.expert_rows;
  for (int expert = threadIdx.x; rows && expert < experts; expert += blockDim.x)
    rows[expert] = {expert, tallies[expert].first, tallies[expert].count};
  list_blocks(tallies, experts, arguments.shape, arguments.grouping);
}

// The GEMM that follows reads nothing before its own wait, so it may start at once.
__global__ void __launch_bounds__(ClearLaunch::kThreads) clear_kernel(Counters counters) {
  ptx::pdl_trigger();
  ptx::pdl_wait();
  clear(counters);
}

__global__ void __launch_bounds__(kThreads, 1)
    group_kernel(const GroupArguments arguments, int span) {
  const Routing& routing = arguments.routing;
  const Grouping& grouping = arguments.grouping;
  const Sort sort(ptx::pinned_shared_memory(), routing.experts);
  ptx::pdl_wait_and_trigger();

  clear(arguments.counters);

  const int begin = blockIdx.x * span, end = min(begin + span, arguments.slots);
  constexpr int kAtOnce = 8;  // loads in flight
  for (int first = threadIdx.x; first < arguments.slots; first += kAtOnce * kThreads) {
    int experts[kAtOnce];
    routing.read_experts(experts, first, kThreads, arguments.slots);
    sort.count(experts, first, kThreads, begin);
  }
  __syncthreads();
  sort.lay_out([&](BlockTally& tally) { tally.cut(arguments.shape); });
  if (begin >= end) return list_rows(sort.tallies(), routing.experts, arguments);

  for (int first = begin; first < end; first += kThreads) {
    const int slot = first + threadIdx.x, expert = slot < end ? routing.expert(slot) : -1;
    const float weight = slot < end ? routing.weights.real(slot) : 0;
    const int rank = sort.rank(expert, min(end - first, kThreads));
    if (slot < end && expert < 0) grouping.slot_rows[slot] = -1;
    if (expert < 0) continue;

    const int row = sort.tallies()[expert].first + rank;
    grouping.slot_rows[slot] = row;
    grouping.row_tokens[row] = slot / routing.top_k;
    grouping.row_weights[row] = weight;
    if (grouping.row_slots) grouping.row_slots[row] = slot;
  }
}

__global__ void __launch_bounds__(kListThreads, 1)
    list_batches_kernel(const __grid_constant__ Passes passes, const Batches batches) {
  const Sort sort(ptx::pinned_shared_memory(), batches.experts);
  BlockTally* const tallies = sort.tallies();
  const Share share(batches.experts, ceil_div(batches.experts, kListThreads));
  ptx::pdl_wait_and_trigger();
  const int rows = read_batches(batches, 0, share, tallies, sort.warp_totals());
  int pass = 0;
  while (rows > passes.most_rows[pass]) ++pass;
  if (int(threadIdx.x) < passes.count && int(threadIdx.x) != pass)
    *passes.each[threadIdx.x].grouping.block_count = 0;

  const GroupArguments& arguments = passes.each[pass];
  clear(arguments.counters);
  for (int expert = share.begin; expert < share.end; ++expert) tallies[expert].cut(arguments.shape);
  __syncthreads();
  list_rows(tallies, batches.experts, arguments);

  // Nothing to copy if the weights are read in place, or there are none.
  if (arguments.grouping.row_weights == arguments.routing.weights.data) return;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  for (int expert = warp; expert < batches.experts; expert += kListThreads / kLanes) {
    const BlockTally tally = tallies[expert];
    for (int row = tally.first + lane; row < tally.first + tally.count; row += kLanes)
      arguments.grouping.row_weights[row] = arguments.routing.weights.real(row);
  }
}

}  // namespace

void launch(const Launcher& launcher, const ClearLaunch& clear) {
  launcher.launch<clear_kernel>(clear.config, clear.counters);
}

void launch(const Launcher& launcher, const GroupLaunch& group) {
  launcher.launch<group_kernel>(group.config, group.arguments, group.span);
}

void launch(const Launcher& launcher, const ListBatchesLaunch& list) {
  launcher.launch<list_batches_kernel>(list.config, list.passes, list.batches);
}

}  // namespace twinmoe::gpu
