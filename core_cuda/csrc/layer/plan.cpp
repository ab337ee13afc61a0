// Turns the layer's stages into launches, and works out how late each can wait for the one before
// (common/pdl.h). A decode layer, where w is a kernel's wait and t its trigger:
//
//   gate and up   w sort, load, t multiply ............ store
//   down                        sort, prefetch weights  w load, t multiply ..... store
//   combine                                                     read the slots   w sum
#include <span>
#include <utility>

#include "layer/plan_parts.h"
#include "layer/stages.h"

namespace twinmoe::layer {
namespace {

using gemm::Projection;
using gemm::forward::UnsortedSlots;

constexpr int kMaxGatheredColumns = 8192;  // a wider token would crowd out the pipeline's stages

gpu::GroupArguments describe_grouping(const LayerProblem& problem, const Workspace& workspace) {
  Routing routing = problem.routing;
  if (problem.up.reordered) routing.top_k = 1;  // each slot then has inputs of its own
  return {.routing = routing,
          .slots = problem.slots(),
          .shape = workspace.tiling.blocks,
          .grouping = workspace.grouping,
          .counters = {workspace.arrivals, workspace.kMaxGemms * workspace.arrivals_per_gemm()}};
}

// The back end for `StageOrder` that appends launches.
class Planner {
 public:
  // `problem` is one of `passes`.
  Planner(const LayerProblem& problem, std::span<const LayerProblem> passes,
          const gpu::Device& device, Plan& launches)
      : problem_(problem),
        passes_(passes),
        device_(device),
        launches_(launches),
        workspace_(problem, device.has_wgmma) {
    // If a later pass has work, the earlier ones touch nothing, and the first has awaited the list.
    if (problem.pass > 0 || problem.in_block) wait_ = Pdl::kAtEnd;
  }

  const Workspace& workspace() const { return workspace_; }

  void prepare() {
    const gpu::GroupArguments group = describe_grouping(problem_, workspace_);
    if (problem_.batched()) {
      if (problem_.pass > 0) return;
      list_batches();
    } else if (problem_.routed && !gemms_sort()) {
      launches_.push_back(plan_group(group, device_));
      just_grouped_ = true;
    } else if (group.counters.count) {
      launches_.push_back(plan_clear(group.counters));
    } else {
      return;
    }
    wait_ = Pdl::kForAll;
  }

  void convert(Projection& projection) {
    const auto rows = redirect_to_float16(problem_, workspace_, projection);
    if (!rows) return;
    launches_.push_back(
        plan_to_float16(*rows, workspace_.group_sums(problem_, projection), device_));
    wait_ = Pdl::kForAll, just_grouped_ = false;
  }

  // The copy has a row for each slot, and `prepare` has made `input_rows` name those.
  void reorder(Projection& projection) {
    const PackedMatrix& matrix = projection.matrix;
    if ((projection.gathers = gemm_gathers(matrix))) return;
    const int parts = workspace_.tiling.gate_beside_up ? 2 : 1, part = matrix.part % parts;
    const void* const input = projection.input;
    projection.input = workspace_.slot_hidden + int64_t{part} * problem_.slots() * matrix.columns;
    if (part > 0) return;  // the gate's launch has made both
    launches_.push_back(plan_reorder({.matrix = matrix,
                                      .code_bits = code_bits(matrix.format, matrix.codes.dtype),
                                      .routing = problem_.routing,
                                      .input = input,
                                      .output = workspace_.slot_hidden,
                                      .slots = problem_.slots(),
                                      .parts = parts,
                                      .beside_previous = just_grouped_},
                                     device_));
    // Beside the grouping it waits only at its end, so its trigger says nothing of the blocks.
    wait_ = just_grouped_ ? Pdl::kForAll : Pdl::kForInputs;
  }

  void project(const Projection& projection) {
    const bool gate_leads = workspace_.tiling.gate_beside_up && gemms_ == 0;
    const GemmRequest gemm{
        .problem = problem_,
        .workspace = workspace_,
        .projection = projection,
        .unsorted = unsorted_slots(projection),
        .arrivals = workspace_.arrivals + gemms_ * workspace_.arrivals_per_gemm(),
        .pdl = {wait_, trigger_of(projection, gate_leads)}};
    launches_.push_back(plan_gemm(gemm, device_));
    ++gemms_;
    wait_ = gate_leads ? Pdl::kForOutputs : Pdl::kForInputs, just_grouped_ = false;
  }

  // These write the next GEMM's global scales.
  void run(const ElementwiseProblem& problem) {
    append(plan(problem, device_));
    wait_ = Pdl::kForAll;
  }

  // These write its inputs, so meanwhile it may fetch weights. They can run beside the grouping,
  // unless they sort the tokens by it.
  void run(RowProblem problem) {
    RowShape& shape = problem.shape;
    shape.beside = std::exchange(just_grouped_, false) && !workspace_.tiling.fp8_cores();
    shape.triggers_early =
        gemms_ > 0 && workspace_.tiling.tile.decode() && !problem_.batches.bounded();
    append(plan(problem, device_));
    wait_ = shape.beside || problem_.batches.bounded() ? std::min(wait_, Pdl::kForInputs)
                                                       : Pdl::kForInputs;
  }

  void run(const Steps& steps) {
    append(plan(steps, device_));
    wait_ = Pdl::kForInputs, just_grouped_ = false;
  }

  void combine(const TokenSum& sum) {
    // Down's GEMM is planned again, in case it can do this too.
    if (gemms_sort() && problem_.tokens == 1) {
      const auto down = std::get<gemm::GemmLaunch>(launches_.back()).arguments;
      const gemm::GemmLaunch again = plan_gemm(
          {problem_, workspace_, down.projection, down.unsorted, nullptr, down.pdl, &sum}, device_);
      launches_.back() = again;
      if (again.arguments.combines) return;
    }
    launches_.push_back(plan_layer_combine(sum, device_));
  }

 private:
  void append(const Plan& more) { launches_.insert(launches_.end(), more.begin(), more.end()); }

  // With `gate_leads`, the next GEMM runs beside this one, and reads the same launch's inputs.
  Pdl::Trigger trigger_of(const Projection& projection, bool gate_leads) const {
    const bool waits_late = Pdl{wait_}.reads_inputs_early();
    // A block's routed experts poll for their routing, so the sooner they start the better.
    if (problem_.in_block && !problem_.routed)
      return waits_late || projection.output == problem_.y ? Pdl::kAtOnce : Pdl::kAfterWait;
    if (gate_leads) return waits_late ? Pdl::kAfterFirstStage : Pdl::kAfterWait;
    // A pass that turns out idle should not delay the next by setting up its pipeline.
    const bool may_be_idle = problem_.batches.bounded() && wait_ == Pdl::kForAll;
    return may_be_idle ? Pdl::kAfterWait : Pdl::kAfterFirstStage;
  }

  void list_batches() {
    gpu::Passes listed{};
    for (const LayerProblem& pass : passes_) {
      listed.each[listed.count] = describe_grouping(pass, Workspace(pass, device_.has_wgmma));
      listed.most_rows[listed.count++] = pass.batches.most;
    }
    launches_.push_back(plan_list_batches(listed, problem_.batches));
  }

  bool in_smallest_tile() const { return workspace_.tiling.tile == gemm::kTile64x8; }

  bool gemms_sort() const {
    return problem_.routed && !problem_.saves && in_smallest_tile() &&
           problem_.slots() <= UnsortedSlots::kMaxSlots &&
           problem_.routing.experts <= UnsortedSlots::kMaxExperts;
  }

  bool gemm_gathers(const PackedMatrix& matrix) const {
    bool compiled = false;
    with_codec(matrix.format, matrix.codes.dtype,
               [&]<class Codec>(Codec) { compiled = kIsInteger<Codec>; });
    return compiled && problem_.tokens == 1 && in_smallest_tile() &&
           matrix.columns <= kMaxGatheredColumns;
  }

  UnsortedSlots unsorted_slots(const Projection& projection) const {
    if (!gemms_sort()) return {};
    // x has a row for each token, and its reordered copy one for each slot. Rounded up, 16 bits
    // divide such small numbers exactly.
    const bool copied = projection.matrix.reordered && !projection.gathers;
    const int slots_per_row = copied ? 1 : problem_.routing.top_k;
    return {.routing = problem_.routing,
            .count = problem_.slots(),
            .input_step =
                projection.input == workspace_.activated ? 0 : ceil_div(1 << 16, slots_per_row),
            .rows = gemms_ == 0 ? workspace_.grouping.slot_rows : nullptr,
            .lone = problem_.tokens == 1 &&
                    problem_.slots() <= std::min(workspace_.max_blocks, kLanes)};
  }

  const LayerProblem& problem_;
  std::span<const LayerProblem> passes_;
  const gpu::Device& device_;
  Plan& launches_;
  Workspace workspace_;
  int gemms_ = 0;
  Pdl::Wait wait_ = Pdl::kForAll;  // of the next launch, if it is a GEMM
  bool just_grouped_ = false;      // the last launch was the grouping
};

Plan plan_each(std::span<const LayerProblem> passes, const gpu::Device& device) {
  Plan launches;
  launches.reserve(8 * passes.size());
  for (const LayerProblem& pass : passes) {
    Planner planner(pass, passes, device, launches);
    StageOrder(pass, planner.workspace(), planner).run();
  }
  return launches;
}

}  // namespace

Plan plan(const LayerProblem& problem, const gpu::Device& device) {
  if (problem.unknown_fill) return plan_each(plan_passes(problem, device.has_wgmma), device);
  return plan_each({&problem, 1}, device);
}

int64_t scratch_bytes(const LayerProblem& problem) {
  int64_t bytes = Workspace(problem, /*has_wgmma=*/false).bytes;  // the CPU's
  for (const bool has_wgmma : {false, true}) {
    for (const LayerProblem& pass : plan_passes(problem, has_wgmma))
      bytes = std::max(bytes, Workspace(pass, has_wgmma).bytes);
  }
  return bytes;
}

}  // namespace twinmoe::layer
