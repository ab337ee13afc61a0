// A warp for each row. The thread blocks along y divide a block's rows.
#include "layer/row_tasks.h"

#include "common/fragments.cuh"
#include "common/launch.cuh"

namespace twinmoe::gpu {
namespace {

constexpr int kWarps = RowTasksLaunch::kWarps;

struct Warp {
  static constexpr int kSize = kLanes;

  int lane;

  static __device__ float sum(float value) {
    for (int step = kLanes / 2; step; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
    return value;
  }

  static __device__ float max(float value) {
    for (int step = kLanes / 2; step; step /= 2)
      value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, step));
    return value;
  }

  static __device__ void raise(int& shared, int value) { atomicMax(&shared, value); }
};

template <class Task>
__global__ void __launch_bounds__(kWarps* kLanes, 3)
    tasks_kernel(const __grid_constant__ Task task, const RowBlocks blocks) {
  ptx::pdl_wait_and_trigger();
  if (int(blockIdx.x) >= blocks.count()) return;
  const RowBlock block = blocks[blockIdx.x];
#pragma unroll 1
  for (int i = blockIdx.y * kWarps + threadIdx.x / kLanes; i < block.count; i += gridDim.y * kWarps)
    task(Warp{int(threadIdx.x % kLanes)}, block.expert, block.first + i);
}

}  // namespace

void launch(const Launcher& launcher, const RowTasksLaunch& planned) {
  std::visit(
      [&]<class Task>(const Task& task) {
        launcher.launch<tasks_kernel<Task>>(planned.config, task, planned.tasks.blocks);
      },
      planned.tasks.task);
}

}  // namespace twinmoe::gpu
