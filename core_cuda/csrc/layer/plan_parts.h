// What the files of the plan ask of each other.
#pragma once

#include "layer/plan.h"
#include "layer/workspace.h"

namespace twinmoe::layer {

// One GEMM, with its place among the layer's launches.
struct GemmRequest {
  const LayerProblem& problem;
  const Workspace& workspace;
  const gemm::Projection& projection;
  gemm::forward::UnsortedSlots unsorted;
  int* arrivals;  // for its stream-K
  Pdl pdl;
  const TokenSum* sum = nullptr;  // a combine that follows, which the GEMM may take over
};

gemm::GemmLaunch plan_gemm(const GemmRequest& gemm, const gpu::Device& device);

// The parts of `plan_gemm` that the fused kernel shares: a k-tile's loads, and a layout with as
// many stages as fit in `budget` bytes.
gemm::forward::Arguments plan_loads(const gemm::Variant& variant, const LayerProblem& problem,
                                    const gemm::Projection& projection);
gemm::forward::SharedLayout lay_out_shared(const gemm::forward::Geometry& geometry,
                                           const gemm::forward::Arguments& arguments,
                                           int table_bytes, int budget, int most_stages);

struct Occupancy {
  int workers;
  int shared_bytes;       // of a thread block, at most
  int slices = 1;         // split-K pipelines in a thread block
  int cluster = 1;        // thread blocks that make a worker
  bool combines = false;  // whether they take `GemmRequest::sum`, and blocks in turn
};

Occupancy plan_occupancy(const GemmRequest& gemm, const gemm::forward::Geometry& geometry,
                         const gpu::Device& device);

// Under PDL the kernels of a decode layer share each SM. A thread block that finds no room starts
// only when another ends, which doubles a persistent kernel's time. So they divide an SM's shared
// memory into equal partitions, and even a small kernel takes a whole one, lest it fragment them.
constexpr int kMaxPartitions = 4;

int partition_bytes(const gpu::Device& device, int partitions = kMaxPartitions);

// Rounds a launch's shared memory up to a partition, if all its thread blocks then still fit at
// once.
gpu::LaunchConfig pad_to_partition(gpu::LaunchConfig config, const gpu::Device& device,
                                   int partitions = kMaxPartitions);

gpu::ClearLaunch plan_clear(gpu::Counters counters);
gpu::GroupLaunch plan_group(const gpu::GroupArguments& arguments, const gpu::Device& device);
gpu::ListBatchesLaunch plan_list_batches(const gpu::Passes& passes, Batches batches);
gpu::ReorderLaunch plan_reorder(const gpu::Reordering& job, const gpu::Device& device);
gpu::ToFloat16Launch plan_to_float16(const Float16Rows& rows, GroupSums sums,
                                     const gpu::Device& device);
gpu::CombineLaunch plan_layer_combine(const TokenSum& sum, const gpu::Device& device);

}  // namespace twinmoe::layer
