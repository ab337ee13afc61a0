// The launches of training and LoRA. Each waits for all of the one before, unless it runs `beside`.
#include "layer/plan_parts.h"

namespace twinmoe::layer {
namespace {

// Thread blocks that take `each` rows at a time, enough for most blocks. `max_blocks` counts some
// that will not be there, so the mean is higher than it gives.
int count_turns(const RowBlocks& blocks, int max_blocks, int each) {
  return ceil_div(std::min(ceil_div(blocks.rows, max_blocks) * 3 / 2, blocks.shape.capacity), each);
}

// A dense layer's blocks, cut so that the waves of tiles take the least time.
BlockShape balance_waves(int rows, int tiles, int sms) {
  constexpr int kOverhead = 32;  // what a tile costs beside its rows, in rows
  BlockShape best = gemm::backward::kBlockShape;
  const auto cost = [&](BlockShape shape) {
    return ceil_div(int64_t{shape.count(rows)} * tiles, sms) * (shape.capacity + kOverhead);
  };
  for (BlockShape shape = best; shape.capacity > 0; shape.capacity -= shape.step) {
    if (cost(shape) < cost(best)) best = shape;
  }
  return best;
}

// The channels of a row that one thread block takes, where `blocks` of them divide the rows.
int share_channels(const AdaptedRows& rows, int blocks, int sms) {
  const int width = rows.source.width;
  if (rows.then != AdaptedRows::kStore) return rows.span_sums ? RowSpans::kChannels : width;
  // That sums nothing along a row, so any share will do that fills the GPU.
  return round_up(ceil_div(width, ceil_div(6 * sms, blocks)), gpu::AdaptedRowsLaunch::kChannels);
}

struct StepPlanner {
  const gpu::Device& device;
  Plan& launches;

  void operator()(const SortRows& sort) const {
    if (sort.batches.experts) {
      launches.push_back(plan_list_batches({1, {sort.arguments}, {INT32_MAX}}, sort.batches));
    } else {
      launches.push_back(plan_group(sort.arguments, device));
    }
  }

  void operator()(gemm::BackwardGemm gemm) const {
    using namespace gemm::backward;
    if (gemm.max_blocks == 0) return;
    const int bits = code_bits(gemm.matrix.format, gemm.matrix.codes.dtype);
    const bool wgmma = device.has_wgmma && bits <= kMaxWgmmaBits;
    const bool few_rows = wgmma && gemm.blocks.shape.capacity == kFewRowsShape.capacity;
    const Geometry geometry = wgmma ? sm90_geometry(bits, few_rows) : sm80_geometry(bits);
    const int tiles = ceil_div(gemm.matrix.columns, geometry.columns());
    gpu::LaunchConfig config{{}, geometry.warps() * kLanes};
    if (wgmma) {
      if (!gemm.blocks.table) {
        gemm.blocks.shape = balance_waves(gemm.blocks.rows, tiles, device.sms);
        gemm.max_blocks = gemm.blocks.count();
      }
      config.grid.x = std::min(device.sms, gemm.max_blocks * tiles);
      config.threads += geometry.kLoadingThreads;
      config.shared_bytes = kBarrierBytes + sm90_stages(geometry) * geometry.stage_bytes();
    } else {
      config.grid.x =
          gemm.max_blocks * tiles * ceil_div(gemm.blocks.shape.capacity, geometry.tokens);
      config.shared_bytes = sm80_stages(bits) * geometry.stage_bytes();
    }
    launches.push_back(gemm::BackwardLaunch{config, gemm, wgmma, few_rows});
  }

  void operator()(const gemm::FactorCopy& copy) const {
    if (copy.max_blocks == 0) return;
    using Copy = gemm::FactorCopyLaunch;
    const gpu::Grid grid{copy.max_blocks,
                         std::min(ceil_div(copy.octets(), 4 * Copy::kThreads), device.sms)};
    launches.push_back(Copy{{grid, Copy::kThreads}, copy, follows<Copy>()});
  }

  void operator()(const gemm::FactorProduct& product) const {
    if (product.max_blocks == 0) return;
    const bool to_rank =
        product.transposed != product.factor.is_b && product.output.width <= gemm::kToRank.n * 2;
    const gemm::PlainTile tile = to_rank ? gemm::kToRank : gemm::kWide;
    const gpu::Grid grid{product.max_blocks * ceil_div(product.output.width, tile.n),
                         count_turns(product.blocks, product.max_blocks, tile.m)};
    const int stages = std::min(ceil_div(product.input.width, tile.k), tile.kStages);
    launches.push_back(gemm::FactorProductLaunch{configure(grid, tile, stages), product, to_rank});
  }

  void operator()(const gemm::FactorGradient& problem) const {
    if (problem.experts == 0) return;
    using Gradient = gemm::FactorGradientLaunch;
    const gemm::Factor& factor = problem.gradient;
    const gemm::PlainTile tile = factor.is_b ? gemm::kGradientOfB : gemm::kGradientOfA;
    const int tiles = ceil_div(factor.columns(), tile.n) * ceil_div(factor.rows(), tile.m);
    // Several experts gather each token, whose columns then stay in L2 for all of them.
    const bool experts_first = (factor.is_b ? problem.left : problem.right).places;
    const gpu::Grid grid =
        experts_first ? gpu::Grid{problem.experts, tiles} : gpu::Grid{tiles, problem.experts};
    launches.push_back(
        Gradient{configure(grid, tile, tile.kStages), problem, follows<Gradient>(), experts_first});
  }

  void operator()(const AdaptedRows& rows) const {
    if (rows.max_blocks == 0) return;
    using Adapted = gpu::AdaptedRowsLaunch;
    const int turns = count_turns(rows.blocks, rows.max_blocks, Adapted::kRows);
    const gemm::Factor& factor = rows.next.factor;
    const int most = factor.is_b ? Adapted::kRanks / 2 : Adapted::kRanks;
    const bool with_next = factor.rank() && std::max(factor.ranks[0], factor.ranks[1]) <= most;
    const bool stores = rows.then == AdaptedRows::kStore;
    const int blocks = rows.max_blocks * turns, width = rows.source.width;
    const int channels = share_channels(rows, blocks, device.sms);
    const gpu::LaunchConfig config{{blocks, ceil_div(width, channels)},
                                   Adapted::kThreads,
                                   Adapted::kSharedBytes + (stores ? 0 : Adapted::kTotalsBytes)};
    launches.push_back(Adapted{config, rows, turns, channels, with_next});
    if (!stores && channels < width && (with_next || rows.row_weights)) {
      launches.push_back(Adapted{
          {{blocks}, Adapted::kThreads}, rows, turns, channels, with_next, /*adds_spans=*/true});
    }
    if (factor.rank() && !with_next) (*this)(rows.next);
  }

  void operator()(const RowTasks& tasks) const {
    if (tasks.max_blocks == 0) return;
    constexpr int kWarps = gpu::RowTasksLaunch::kWarps;
    const gpu::Grid grid{tasks.max_blocks, count_turns(tasks.blocks, tasks.max_blocks, kWarps)};
    launches.push_back(gpu::RowTasksLaunch{{grid, kWarps * kLanes}, tasks});
  }

  void operator()(const auto& other) const {
    for (const Launch& launch : plan(other, device)) launches.push_back(launch);
  }

  template <class Kind>
  bool follows() const {
    return !launches.empty() && std::holds_alternative<Kind>(launches.back());
  }

  static gpu::LaunchConfig configure(gpu::Grid grid, gemm::PlainTile tile, int stages) {
    return {grid, tile.kThreads, std::max(stages * tile.stage_bytes(), tile.result_bytes())};
  }
};

}  // namespace

Plan plan(const Steps& steps, const gpu::Device& device) {
  Plan launches;
  launches.reserve(steps.list.size());
  for (const Step& step : steps.list) std::visit(StepPlanner{device, launches}, step);
  return launches;
}

}  // namespace twinmoe::layer
