// Sizes a GEMM's pipeline and schedule, once its tile is chosen.
#include <stdexcept>

#include "layer/plan_parts.h"

namespace twinmoe::layer {

using namespace gemm;

namespace {

// The FP8 kernel interleaves the tiles of so many tokens, whose codes should stay in L2.
constexpr int kFp8RasterRows = 2560;

// Where a k-tile's codes, scales and zero points come from, and where in a stage they go.
void size_loads(const Variant& variant, forward::Arguments& arguments) {
  const PackedMatrix& matrix = arguments.projection.matrix;
  const forward::Geometry geometry(variant);
  const int atoms = geometry.atoms, code_bytes = geometry.code_bytes;
  arguments.k_tiles = ceil_div(matrix.atoms(), atoms);
  const int before_last = (arguments.k_tiles - 1) * atoms;
  arguments.partial_k_tile = matrix.atoms() % atoms ? arguments.k_tiles - 1 : -1;
  arguments.codes = {unsigned(code_bytes),
                     unsigned((matrix.atoms() - before_last) * (code_bytes / atoms))};
  if (!variant.has_scales()) return;

  const unsigned lines = std::max(atoms * kAtom >> matrix.group_shift, 1);
  const unsigned last_lines = matrix.groups - (before_last * kAtom >> matrix.group_shift);
  arguments.scale_bytes = matrix.scales.element_bytes();
  arguments.line_bytes = kAtom * arguments.scale_bytes;
  arguments.scales = {lines * arguments.line_bytes, last_lines * arguments.line_bytes};
  if (variant.has_zero_points()) arguments.zeros = {lines * kAtom, last_lines * kAtom};
  for (int i = 0; i < 2 * atoms; ++i) {
    const int line = 32 * i >> matrix.group_shift;
    arguments.scale_lines[i] = code_bytes + line * arguments.line_bytes;
    arguments.zero_lines[i] = code_bytes + arguments.scales.bytes + line * kAtom;
  }
}

// Loads that queue up in the memory system only delay each other. With fewer in flight, decode
// tiles of one k-tile gain up to 7%, and a dense layer up to a fifth, unless it runs beside routed
// experts.
int most_stages(const LayerProblem& problem, const Variant& variant, int k_tiles) {
  if (variant.math == Math::kFp8Cores) return forward::kMaxFp8Stages;
  const Tile tile = variant.tile;
  if (problem.grouped()) return tile.decode() && k_tiles == 1 ? 2 : forward::kMaxStages;
  return problem.in_block ? forward::kMaxStages : tile.decode() || tile.k_blocks > 1 ? 3 : 4;
}

// A tile with a short K costs little more than looking up its block and its rows. So such tiles go
// in runs of one block, as long as enough waves remain to even out the workers' loads.
void plan_runs(forward::Arguments& arguments, const Variant& variant, int blocks, int workers) {
  const PackedMatrix& matrix = arguments.projection.matrix;
  const int tiles_m = ceil_div(matrix.rows, variant.tile.outputs() * variant.cluster());
  int& run = arguments.run_length;
  const int waves = variant.tile.decode() ? 5 : 8;  // decode tiles cost alike, and need fewer
  run = std::clamp<int64_t>(int64_t{blocks} * tiles_m / (waves * workers), 1,
                            ceil_div(16, matrix.atoms()));
  // The FP8 kernel looks its tiles up ahead, and a cluster that combines has only one panel.
  if (variant.math == Math::kFp8Cores || arguments.combines) run = 1;
  while (tiles_m % run) --run;
  arguments.runs = tiles_m / run;
}

}  // namespace

forward::Arguments plan_loads(const Variant& variant, const LayerProblem& problem,
                              const Projection& projection) {
  forward::Arguments arguments{};
  arguments.projection = projection;
  arguments.experts = problem.routing.experts;
  arguments.batch_invariant = problem.batch_invariant;
  arguments.no_options = projection.plain() && !projection.preactivations &&
                         projection.quantizing == Quantizing::kNone;
  size_loads(variant, arguments);
  arguments.panel_bytes = arguments.codes.bytes + arguments.scales.bytes + arguments.zeros.bytes;
  if (variant.tokens_on_m())
    arguments.panel_bytes = arguments.codes.bytes + sizeof(forward::StageScales) / 2;
  const int capacity = projection.blocks.shape.capacity;
  const int one_block_each = problem.routing.experts * capacity;
  arguments.raster_blocks = std::clamp(problem.likely_slots() / one_block_each, 1, 8);
  if (variant.math == Math::kFp8Cores) arguments.raster_blocks = kFp8RasterRows / capacity;
  // Weights that are read once should not push the inputs out of L2.
  arguments.cache_policy =
      problem.likely_slots() <= one_block_each ? forward::kEvictFirst : forward::kEvictNormally;
  if (variant.math == Math::kFp8Cores && 5 * problem.likely_slots() > 4 * one_block_each)
    arguments.cache_policy = forward::kEvictNormally;
  arguments.full_block_rows = problem.most_rows() > capacity ? capacity : 0;
  return arguments;
}

forward::SharedLayout lay_out_shared(const forward::Geometry& geometry,
                                     const forward::Arguments& arguments, int table_bytes,
                                     int budget, int most_stages) {
  const Projection& projection = arguments.projection;
  forward::SharedLayout layout{};
  const int rows = round_up(projection.blocks.shape.capacity, geometry.box_rows);
  layout.panels = rows / kMmaN * geometry.frag_n_bytes;
  if (projection.gathers) layout.panels = geometry.atoms * kAtom * sizeof(int);
  layout.stage_bytes =
      round_up(layout.panels + geometry.panels * int(arguments.panel_bytes) + geometry.sum_bytes,
               geometry.alignment);
  layout.work_item_bytes = geometry.work_item_bytes;
  layout.pipeline_bytes = budget;
  // Each slice has room for its own partial accumulators. The first needs none, and takes those of
  // the cluster's other thread blocks instead.
  const int parts = arguments.splits > 1 ? std::max(arguments.splits / arguments.slices - 1, 1) : 0;
  const int partial_bytes =
      arguments.combines ? arguments.sum.top_k * kAtom * 2 : parts * geometry.acc_bytes;
  for (layout.stages = most_stages; layout.stages > 0; --layout.stages) {
    layout.cluster_barrier =
        layout.kWorkItems +
        (geometry.work_items ? geometry.work_items : layout.stages + 1) * layout.work_item_bytes;
    layout.partials = layout.cluster_barrier + (partial_bytes || geometry.work_items ? 16 : 0);
    layout.tables = layout.partials + partial_bytes;
    layout.token = round_up(layout.tables + table_bytes, 128);
    layout.gathered = layout.token + projection.gathers * 2 * projection.matrix.columns;
    layout.first_stage =
        round_up(layout.gathered + projection.gathers * geometry.frag_n_bytes, geometry.alignment);
    if (layout.bytes() <= budget) return layout;
  }
  throw std::logic_error("no stage fits shared memory");
}

GemmLaunch plan_gemm(const GemmRequest& gemm, const gpu::Device& device) {
  const LayerProblem& problem = gemm.problem;
  const Tiling& tiling = gemm.workspace.tiling;
  const int index = choose_variant(tiling, gemm.projection.matrix, problem.dtype);
  const forward::Geometry geometry(kVariants[index]);
  forward::Arguments arguments = plan_loads(kVariants[index], problem, gemm.projection);
  arguments.unsorted = gemm.unsorted;
  arguments.group_sums = gemm.workspace.group_sums(problem, gemm.projection);
  arguments.stream_k_scratch = {gemm.workspace.partials, gemm.arrivals};
  // A shared expert takes from the router only its gate.
  if (problem.routed ? gemm.pdl.reads_inputs_early() : gemm.projection.row_weights != nullptr)
    arguments.routed_tokens = problem.routed_tokens, arguments.tokens = problem.tokens;
  arguments.pdl = gemm.pdl;
  if (tiling.fp8_cores() && problem.grouped()) arguments.tickets = gemm.arrivals;
  arguments.may_be_idle = problem.batches.bounded() && gemm.pdl.reads_weights_early();

  const Occupancy occupancy = plan_occupancy(gemm, geometry, device);
  arguments.slices = occupancy.slices,
  arguments.splits = occupancy.slices * occupancy.cluster / kVariants[index].cluster();
  if (occupancy.combines)
    arguments.combines = true, arguments.sum = *gemm.sum, arguments.splits = 1;
  // A wgmma of one k-block's sums reads each core matrix twice. memcheck checks it as a range of
  // twice their size, which would pass the last stage's end.
  const int spare = geometry.sum_bytes;
  arguments.layout =
      lay_out_shared(geometry, arguments, tiling.fp8_cores() ? 16 : gemm.unsorted.table_bytes(),
                     (occupancy.shared_bytes - spare) / occupancy.slices / 128 * 128,
                     most_stages(problem, kVariants[index], arguments.k_tiles));
  plan_runs(arguments, kVariants[index], gemm.workspace.likely_blocks, occupancy.workers);
  // A shared tile's warps finish it in different workers, and could not quantize it together.
  arguments.stream_k = tiling.stream_k && arguments.run_length == 1 &&
                       gemm.projection.quantizing == Quantizing::kNone;

  const gpu::LaunchConfig config{.grid = {occupancy.workers, occupancy.cluster},
                                 .threads = occupancy.slices * geometry.threads,
                                 .shared_bytes = tiling.tile.decode()
                                                     ? occupancy.shared_bytes
                                                     : arguments.layout.bytes() + spare,
                                 .clustered = occupancy.cluster > 1};
  return {config, index, problem.dtype, arguments};
}

}  // namespace twinmoe::layer
