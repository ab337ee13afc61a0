#include "expert_parallel/exchange.h"
#include "expert_parallel/machines.cuh"
#include "tokens/scatter.cuh"

namespace twinmoe::gpu {
namespace {

// Static, since a call that is being recorded in a graph can allocate nothing.
__device__ Ties ties_of_device;

struct SideWarp : LoopingWarp {
  static __device__ Ties& ties() { return ties_of_device; }
};

// The scatter, under the buffer's lock. Its threads meet to sort before any writes to the region.
// The last is the likeliest to have no ids to load meanwhile.
template <class Job>
__global__ void __launch_bounds__(ScatterGrid::kMaxThreads, 1)
    stage_kernel(const __grid_constant__ Job job, const __grid_constant__ ScatterShape shape,
                 const __grid_constant__ scatter::Division division) {
  const scatter::Scatter<SideWarp, Job> scatter(job, shape, division);
  ptx::pdl_wait_and_trigger();
  if (threadIdx.x == blockDim.x - 1) job.slots.template take_lock<SideWarp>();
  __syncwarp();
  scatter.run();
}

}  // namespace

void launch(const Launcher& launcher, const ScatterLaunch<ExchangeProblem>& planned) {
  const auto launch_job = [&]<class Job>(const Job& job) {
    if constexpr (std::is_same_v<decltype(Job::slots), Offered>) {
      launcher.launch<stage_kernel<Job>>(planned.config, job, planned.problem.shape,
                                         planned.division);
    } else {
      scatter::launch_job<SideWarp>(launcher, planned, job);
    }
  };
  std::visit(launch_job, planned.problem.job);
}

}  // namespace twinmoe::gpu
