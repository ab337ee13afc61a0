// Plans the fused kernel: the layer's usual stages, gathered into one launch.
#include "expert_parallel/fused/arguments.h"
#include "layer/explain.h"
#include "layer/plan_parts.h"
#include "layer/stages.h"

namespace twinmoe::fused {
namespace {

// The back end for `layer::StageOrder` that notes what precedes each GEMM.
class Recorder {
 public:
  gemm::Projection projections[2];
  Prologue prologues[2] = {};

  Recorder(const LayerProblem& problem, const layer::Workspace& workspace)
      : problem_(problem), workspace_(workspace) {}

  void prepare() const {}
  void run(const Steps&) {}  // the fused mode takes no LoRA
  void combine(const TokenSum&) const {}
  void reorder(gemm::Projection&) const { throw std::logic_error("fused act-order"); }

  void run(const ElementwiseProblem& problem) {
    prologues[calibrated_++].calibration = std::get<DivideByInputScales>(problem.element);
  }

  void run(const RowProblem&) { prologues[projected_].quantizes = true; }

  void convert(gemm::Projection& projection) {
    prologues[projected_].conversion =
        layer::redirect_to_float16(problem_, workspace_, projection).value_or(Float16Rows{});
  }

  void project(const gemm::Projection& projection) { projections[projected_++] = projection; }

 private:
  const LayerProblem& problem_;
  const layer::Workspace& workspace_;
  int calibrated_ = 0, projected_ = 0;
};

}  // namespace

std::vector<Launch> plan(const FusedProblem& problem, const gpu::Device& device) {
  const layer::Workspace workspace(problem.layer, /*has_wgmma=*/true);
  Recorder stages(problem.layer, workspace);
  layer::StageOrder(problem.layer, workspace, stages).run();

  const int index = layer::choose_variant(workspace.tiling, problem.layer.up, problem.layer.dtype);
  const gemm::Variant& variant = gemm::kVariants[index];
  const gemm::Tile tile = variant.tile;
  // A thread block takes a whole SM, so that ranks can share a GPU without starving each other. In
  // decode it holds several workers.
  const int sms = problem.sms ? std::min(problem.sms, device.sms) : device.sms;
  const int workers_per_sm = tile.blocks_per_sm;

  Arguments arguments{};
  arguments.problem = problem;
  arguments.grouping = workspace.grouping;
  for (int i = 0; i < 2; ++i) {
    const Prologue& prologue = arguments.prologues[i] = stages.prologues[i];
    const gemm::Projection& projection = stages.projections[i];
    arguments.gemms[i] = layer::plan_loads(variant, problem.layer, projection);
    TaskCounts& tasks = arguments.tasks[i];
    if (i == 0 || prologue.quantizes || prologue.conversion.target)
      tasks.prologues = ceil_div(projection.blocks.shape.capacity, prologue_rows(tile));
    tasks.tiles = ceil_div(projection.matrix.rows, tile.outputs());
    // A prologue task then has as long as a tile takes, before any worker comes to need it.
    tasks.lead = ceil_div(sms * workers_per_sm, tasks.tiles) + 1;
  }

  forward::Geometry geometry(variant);
  geometry.work_item_bytes = task_item_bytes(tile.tokens);
  const forward::Arguments& larger =
      std::ranges::max(arguments.gemms, {}, &forward::Arguments::panel_bytes);
  const int budget = device.shared_per_block / workers_per_sm / 128 * 128;
  arguments.layout =
      layer::lay_out_shared(geometry, larger, sizeof(int), budget, forward::kMaxStages);
  const gpu::LaunchConfig config{{sms}, workers_per_sm * geometry.threads, device.shared_per_block};
  return {Launch{{config, index, problem.layer.dtype, arguments}}};
}

std::string explain(const Launch& fused) {
  const Arguments& arguments = fused.arguments;
  return layer::explain_gemm(fused.config, fused.variant, arguments.gemms[0],
                             arguments.layout.stages);
}

}  // namespace twinmoe::fused
