// Planned launches of the router's kernels. layer/plan_router.cpp sizes them.
#pragma once

#include "common/pdl.h"
#include "router/problem.h"

namespace twinmoe::gpu {

// The experts x tokens that a thread block computes logits for. router/chains.cuh says why a
// logit's bits do not depend on it.
struct LogitsTile {
  int experts, tokens, warps;

  constexpr bool operator==(const LogitsTile&) const = default;
};

// For few tokens. A thread block takes one part of K, and each warp one chain.
struct LogitsLaunch {
  static constexpr char kName[] = "router_logits";
  static constexpr LogitsTile k16x8{16, 8, RouteProblem::kChains},
      k32x32{32, 32, RouteProblem::kChains};

  LaunchConfig config;
  RouteProblem problem;
  LogitsTile tile;
};

// For many. A thread block takes one part of K or all, and its warps divide the tile.
struct StagedLogitsLaunch {
  static constexpr char kName[] = "router_logits_staged";
  // The last is only for weights of the type of x. Others take TF32, which bounds a smaller tile.
  static constexpr LogitsTile k64x64{64, 64, 4}, k128x64{128, 64, 8}, k128x128{128, 128, 8};
  static constexpr int kWarpExperts = 32, kStageInputs = 64;

  static TWINMOE_SHARED constexpr int stage_bytes(LogitsTile tile, int weight_bytes) {
    return (tile.experts * weight_bytes + tile.tokens * 2) * kStageInputs;
  }

  static TWINMOE_SHARED constexpr int stages(LogitsTile tile, int weight_bytes) {
    return weight_bytes == 4 || tile.tokens > 64 ? 3 : 4;
  }

  // The pipeline, wgmma's two B operands, and the running sum of the parts, unless the top-k kernel
  // adds those.
  static int shared_bytes(const RouteProblem& problem, LogitsTile tile, const Device& device) {
    const int bytes = problem.weight.element_bytes();
    const int operand =
        tile.tokens * kStageInputs * (problem.weight.dtype == problem.x.dtype ? 2 : 4);
    const int totals = problem.parts() == 1 ? tile.experts * tile.tokens * sizeof(float) : 0;
    return stages(tile, bytes) * stage_bytes(tile, bytes) + device.has_wgmma * 2 * operand + totals;
  }

  LaunchConfig config;
  RouteProblem problem;
  LogitsTile tile;
};

struct TopKLaunch {
  static constexpr char kName[] = "router_top_k";
  static constexpr int kMaxThreads = 512;
  static constexpr int kMaxPerLane = 32, kMaxTokens = 8;  // where a token has a warp

  // See `Tables` in top_k.cu.
  static TWINMOE_SHARED int table_length(const RouteProblem& problem, int per_lane) {
    return per_lane ? per_lane * kLanes : problem.experts;
  }

  static TWINMOE_SHARED int words_per_token(const RouteProblem& problem, int per_lane) {
    return 2 * table_length(problem, per_lane) + round_up(problem.groups + problem.top_k, 4);
  }

  static int shared_bytes(const RouteProblem& problem, int per_lane, int tokens) {
    return (2 * table_length(problem, per_lane) + tokens * words_per_token(problem, per_lane)) * 4;
  }

  LaunchConfig config;
  RouteProblem problem;
  // If a token has a warp and not a thread block, each lane's experts: a power of two from 4 on.
  int per_lane;

  Pdl::Wait wait() const { return Pdl::kForInputs; }
};

void launch(const Launcher& launcher, const LogitsLaunch& logits);
void launch(const Launcher& launcher, const StagedLogitsLaunch& logits);
void launch(const Launcher& launcher, const TopKLaunch& top_k);

}  // namespace twinmoe::gpu
