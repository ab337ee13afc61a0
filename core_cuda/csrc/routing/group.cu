// Sorts the layer's slots by expert, in one launch. That every thread block counts them all costs a
// few microseconds of a layer that takes milliseconds. One more meanwhile lists the blocks of rows.
#include "routing/batches.cuh"
#include "routing/counting_sort.cuh"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kLanes;
constexpr int kMinSpan = 256;

constexpr int kHeightStep = 8;  // blocks are sorted by their rows in these steps

struct Tally : SortTally {
  int blocks, height;

  __device__ void cut(BlockShape shape) {
    blocks = shape.count(count);
    height = ceil_div(unsigned(count), max(blocks, 1) * kHeightStep);
  }
};

using Sort = CountingSort<Tally>;

// Lists the highest blocks first, so that a GEMM ends on short tiles. Each warp takes one height.
__device__ void list_blocks(const GroupArguments& arguments, const Tally* tallies) {
  const int lane = threadIdx.x % kLanes, height = threadIdx.x / kLanes + 1;
  if (height * kHeightStep > arguments.shape.capacity) return;
  int higher = 0, own = 0;
  for (int expert = lane; expert < arguments.routing.experts; expert += kLanes) {
    higher += tallies[expert].height > height ? tallies[expert].blocks : 0;
    own += tallies[expert].height == height ? tallies[expert].blocks : 0;
  }
  int index = __reduce_add_sync(kWholeWarp, higher) + scan_warp(own) - own;
  for (int expert = lane; expert < arguments.routing.experts; expert += kLanes) {
    const Tally tally = tallies[expert];
    if (tally.height != height) continue;
    const RowBlock all{expert, tally.first, tally.count};
    for (int i = 0; i < tally.blocks; ++i) {
      arguments.grouping.blocks[index++] = tally.blocks == 1 ? all : arguments.shape.cut(all, i);
    }
  }
  if (height == 1 && lane == kLanes - 1) *arguments.grouping.block_count = index;
}

__device__ void clear(Counters counters) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < counters.count;
       i += gridDim.x * blockDim.x) {
    counters.values[i] = 0;
  }
}

// Small enough to share an SM with the GEMM, which reads nothing before its own wait.
constexpr int kClearThreads = 128;

__global__ void __launch_bounds__(kClearThreads) clear_kernel(Counters counters) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  clear(counters);
}

__global__ void __launch_bounds__(kThreads, 1)
    group_kernel(const GroupArguments arguments, int span) {
  const Routing& routing = arguments.routing;
  const Grouping& grouping = arguments.grouping;
  const Sort sort(ptx::shared_memory(), routing.experts);
  ptx::follow_previous_kernel();

  clear(arguments.counters);

  const int begin = blockIdx.x * span, end = min(begin + span, arguments.slots);
  constexpr int kAtOnce = 8;  // loads in flight
  for (int first = threadIdx.x; first < arguments.slots; first += kAtOnce * kThreads) {
    int experts[kAtOnce];
    routing.read_experts(experts, first, kThreads, arguments.slots);
    sort.count(experts, first, kThreads, begin);
  }
  __syncthreads();
  sort.lay_out([&](Tally& tally) { tally.cut(arguments.shape); });
  if (begin >= end) return list_blocks(arguments, sort.tallies());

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
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    list_batches_kernel(const GroupArguments arguments, const Batches batches) {
  int* const totals = reinterpret_cast<int*>(ptx::shared_memory());
  Tally* const tallies = reinterpret_cast<Tally*>(totals + kWarps);
  const Share share(batches.experts, ceil_div(batches.experts, kThreads));
  ptx::follow_previous_kernel();
  clear(arguments.counters);
  read_batches(batches, 0, share, tallies, totals);
  for (int expert = share.begin; expert < share.end; ++expert) tallies[expert].cut(arguments.shape);
  __syncthreads();
  list_blocks(arguments, tallies);

  if (!arguments.grouping.row_weights) return;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  for (int expert = warp; expert < batches.experts; expert += kWarps) {
    const Tally tally = tallies[expert];
    for (int row = tally.first + lane; row < tally.first + tally.count; row += kLanes)
      arguments.grouping.row_weights[row] = arguments.routing.weights.real(row);
  }
}

}  // namespace

void launch_clear(const Launcher& launcher, Counters counters) {
  launcher.launch<clear_kernel>(ceil_div(counters.count, 4 * kClearThreads), kClearThreads, 0,
                                counters);
}

void launch_group(const Launcher& launcher, const GroupArguments& arguments) {
  const int span =
      std::max(ceil_div(arguments.slots, std::max(launcher.device().sms - 1, 1)), kMinSpan);
  launcher.launch<group_kernel>(ceil_div(arguments.slots, span) + 1, kThreads,
                                Sort::shared_bytes(arguments.routing.experts), arguments, span);
}

void launch_list_batches(const Launcher& launcher, const GroupArguments& arguments,
                         const Batches& batches) {
  launcher.launch<list_batches_kernel>(1, kThreads, Sort::shared_bytes(batches.experts), arguments,
                                       batches);
}

}  // namespace twinmoe::gpu
