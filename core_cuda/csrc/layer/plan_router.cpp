// The router's launches: the logits, and then each token's top-k.
#include <bit>

#include "layer/plan_parts.h"

namespace twinmoe::layer {

using namespace gpu;

namespace {

// With one more for a shared expert's gate, and each once for every part.
int count_expert_tiles(const RouteProblem& problem, LogitsTile tile) {
  const int tiles = ceil_div(problem.experts, tile.experts) + (problem.gate.data != nullptr);
  return tiles * problem.parts();
}

// About how many cycles the busiest SM takes, which moves a k-tile through shared memory and then
// multiplies it.
int64_t estimate_cycles(const RouteProblem& problem, LogitsTile tile, const Device& device) {
  constexpr int kSharedBytesPerCycle = 128, kStall = 80;
  constexpr int kKTile = RouteProblem::kKTile, kWarpExperts = StagedLogitsLaunch::kWarpExperts;
  const int bytes = problem.weight.element_bytes(), area = tile.experts * tile.tokens;
  const int written = tile.experts * bytes + tile.tokens * 2;
  const int read = device.has_wgmma ? written + tile.tokens * 2
                                    : tile.warps * kWarpExperts * bytes + area / kWarpExperts * 2;
  const int passes = problem.weight.dtype == problem.x.dtype ? 1 : bytes;  // TF32 has half the rate
  const int k_tile = kStall + (written + read) * kKTile / kSharedBytesPerCycle +
                     area * kKTile * passes / (device.has_wgmma ? 2048 : 1024);
  const int64_t blocks =
      int64_t{count_expert_tiles(problem, tile)} * ceil_div(problem.tokens, tile.tokens);
  return ceil_div(blocks, device.sms) *
         (ceil_div(problem.hidden, problem.parts() * kKTile) * k_tile + area / 16);
}

StagedLogitsLaunch plan_staged_logits(const RouteProblem& problem, const Device& device) {
  LogitsTile best = StagedLogitsLaunch::k64x64;
  for (const LogitsTile tile : {StagedLogitsLaunch::k128x64, StagedLogitsLaunch::k128x128}) {
    if (tile == StagedLogitsLaunch::k128x128 && problem.weight.dtype != problem.x.dtype) break;
    if (StagedLogitsLaunch::shared_bytes(problem, tile, device) <= device.shared_per_block &&
        estimate_cycles(problem, tile, device) <= estimate_cycles(problem, best, device)) {
      best = tile;
    }
  }
  const Grid grid{count_expert_tiles(problem, best), ceil_div(problem.tokens, best.tokens)};
  const int shared_bytes = StagedLogitsLaunch::shared_bytes(problem, best, device);
  // One wave takes an SM for each thread block, or they would crowd onto the first to come free.
  const int least = grid.size() <= device.sms ? device.shared_per_sm / 2 : 0;
  return {{grid, best.warps * kLanes, std::max(shared_bytes, least)}, problem, best};
}

// Small tiles occupy the GPU and have their loads in flight at once. Large ones re-read less.
Launch plan_logits(const RouteProblem& problem, const Device& device) {
  constexpr int kMostBlocks = 320;
  const bool decode = problem.tokens <= 2 * kMmaN;
  const LogitsTile tile = decode ? LogitsLaunch::k16x8 : LogitsLaunch::k32x32;
  const LaunchConfig config{
      {ceil_div(problem.tokens, tile.tokens), count_expert_tiles(problem, tile)},
      tile.warps * kLanes,
      int(tile.warps * tile.tokens * tile.experts * sizeof(float))};
  if (!decode && (problem.parts() == 1 || config.grid.size() > kMostBlocks))
    return plan_staged_logits(problem, device);
  // Few thread blocks take half an SM each, or they would crowd onto the first SMs to come free.
  const int partitions = config.grid.size() <= 2 * device.sms ? 2 : kMaxPartitions;
  return LogitsLaunch{pad_to_partition(config, device, partitions), problem, tile};
}

// Few tokens are bound by latency. With many, the warps that do not choose would only take up room.
TopKLaunch plan_top_k(const RouteProblem& problem, const Device& device) {
  const bool few = problem.tokens <= device.sms;
  const int most = std::max<int>(std::bit_ceil(unsigned(ceil_div(problem.experts, kLanes))), 4);
  const int per_lane = few || most > TopKLaunch::kMaxPerLane ? 0 : most;
  int tokens = per_lane ? std::clamp(problem.tokens / device.sms, 1, TopKLaunch::kMaxTokens) : 1;
  const auto shared_bytes = [&] { return TopKLaunch::shared_bytes(problem, per_lane, tokens); };
  while (tokens > 1 && shared_bytes() > device.shared_per_block) --tokens;
  const int useful = round_up(problem.experts, kLanes) + (problem.gate.data ? kLanes : 0);
  const int threads =
      per_lane ? tokens * kLanes : std::min(useful, few ? TopKLaunch::kMaxThreads : 4 * kLanes);
  LaunchConfig config{{ceil_div(problem.tokens, tokens)}, threads, shared_bytes()};
  if (few && problem.heads.head_bytes && device.like_hopper()) {
    constexpr int kPrefetchers = 32;  // thread blocks that together draw the memory's bandwidth
    config.grid.y += ceil_div(kPrefetchers, problem.tokens);
    return {config, problem, per_lane};
  }
  return {pad_to_partition(config, device), problem, per_lane};
}

}  // namespace

Plan plan(const RouteProblem& problem, const Device& device) {
  Plan launches;
  // A shared expert's gate is one more tile of the router's launch, if it takes the same kernel.
  RouteProblem router = problem, gate = problem.of_gate();
  if (gate.weight.data &&
      (gate.weight.dtype != problem.weight.dtype || gate.parts() != problem.parts())) {
    gate.ahead_bytes = 0;
    launches.push_back(plan_logits(gate, device));
    router.gate = {};
  }
  launches.push_back(plan_logits(router, device));
  launches.push_back(plan_top_k(problem, device));
  return launches;
}

}  // namespace twinmoe::layer
