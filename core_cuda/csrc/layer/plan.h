// The plan: from a problem and a GPU's facts to the list of launches that computes it.
//
// It is plain host C++ with no CUDA call, so it can be printed and tested for any GPU, and no
// kernel includes it. Every launch decision is in one of these files:
//
//   plan.cpp             the layer's launches, and what each waits for
//   plan_tiles.cpp       a GEMM's tile, variant and block height
//   plan_occupancy.cpp   a Hopper GEMM's grid, split-K and share of an SM
//   plan_gemm.cpp        a GEMM's pipeline and schedule
//   plan_tokens.cpp      the grids of the kernels around the GEMMs
//   plan_router.cpp      those of the router
//   plan_steps.cpp       those of training and LoRA
#pragma once

#include <variant>
#include <vector>

#include "formats/elementwise.h"
#include "formats/quantizing.h"
#include "gemm/launches.h"
#include "layer/problem.h"
#include "layer/steps.h"
#include "router/launches.h"
#include "tokens/launches.h"
#include "tokens/scatter.h"

namespace twinmoe::layer {

using Launch =
    std::variant<gemm::GemmLaunch, gpu::ClearLaunch, gpu::GroupLaunch, gpu::ListBatchesLaunch,
                 gpu::ReorderLaunch, gpu::ToFloat16Launch, gpu::RowsLaunch, gpu::CombineLaunch,
                 gpu::LogitsLaunch, gpu::StagedLogitsLaunch, gpu::TopKLaunch,
                 gpu::ElementwiseLaunch, gpu::QuantizeLaunch, gemm::BackwardLaunch,
                 gemm::FactorCopyLaunch, gemm::FactorProductLaunch, gemm::FactorGradientLaunch,
                 gpu::AdaptedRowsLaunch, gpu::RowTasksLaunch>;
using Plan = std::vector<Launch>;

Plan plan(const LayerProblem& problem, const gpu::Device& device);
Plan plan(const RouteProblem& problem, const gpu::Device& device);
Plan plan(const TokenSum& problem, const gpu::Device& device);
Plan plan(const RowProblem& problem, const gpu::Device& device);
Plan plan(const ElementwiseProblem& problem, const gpu::Device& device);
Plan plan(const QuantizeProblem& problem, const gpu::Device& device);
Plan plan(const Steps& steps, const gpu::Device& device);

std::vector<gpu::ScatterGrid> plan_scatter(const ScatterShape& shape, const gpu::Device& device);

// For any job of tokens/scatter.h, those of expert_parallel/ among them.
template <class Problem>
  requires std::is_same_v<decltype(Problem::shape), ScatterShape>
auto plan(const Problem& problem, const gpu::Device& device) {
  std::vector<gpu::ScatterLaunch<Problem>> launches;
  for (const gpu::ScatterGrid& grid : plan_scatter(problem.shape, device))
    launches.push_back({grid, problem});
  return launches;
}

// Enough for the CPU and for any GPU.
int64_t scratch_bytes(const LayerProblem& problem);

}  // namespace twinmoe::layer
