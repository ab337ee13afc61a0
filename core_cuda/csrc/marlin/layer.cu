// The layer's stages on the GPU. Each launch starts while the one before it ends.
#include "marlin/fragments.cuh"
#include "marlin/gemm.h"
#include "marlin/stages.h"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kMaxGatheredColumns = 8192;  // a wider token would crowd out the ring of stages

class Stages {
 public:
  Stages(const LayerProblem& problem, Stream stream)
      : problem_(problem),
        stream_(stream),
        launcher_(stream),
        workspace_(problem, launcher_.has_wgmma()) {}

  const marlin::Workspace& workspace() const { return workspace_; }

  void prepare() {
    const Counters counters{workspace_.arrivals,
                            workspace_.kMaxGemms * workspace_.arrivals_per_gemm()};
    Routing routing = problem_.routing;
    if (problem_.up.reordered) routing.top_k = 1;  // each slot then has inputs of its own
    const GroupArguments group{.routing = routing,
                               .slots = problem_.slots(),
                               .shape = workspace_.choice.blocks,
                               .grouping = workspace_.grouping,
                               .counters = counters};
    if (problem_.batched()) {
      launch_list_batches(launcher_, group, problem_.batches);
    } else if (problem_.routed && !gemms_group()) {
      launch_group(launcher_, group);
      just_grouped_ = true;
    } else if (counters.count) {
      launch_clear(launcher_, counters);
    }
  }

  void convert(marlin::Projection& projection) {
    const auto rows = marlin::redirect_to_float16(problem_, workspace_, projection);
    if (!rows) return;
    launch_to_float16(launcher_, *rows);
    early_ = just_grouped_ = false;
  }

  // The copy has a row for each slot, and `prepare` has made `input_rows` name those.
  void reorder(marlin::Projection& projection) {
    if ((projection.gathers = gemm_gathers(projection.matrix))) return;
    const Reordering job{
        .matrix = projection.matrix,
        .code_bits = code_bits(projection.matrix.format, projection.matrix.codes.dtype),
        .routing = problem_.routing,
        .input = projection.input,
        .output = workspace_.wide,
        .beside_previous = just_grouped_};
    launch_reorder(launcher_, job, problem_.tokens);
    projection.input = job.output;
    early_ = !job.beside_previous;
  }

  void project(const marlin::Projection& projection) {
    int* const arrivals = workspace_.arrivals + gemms_ * workspace_.arrivals_per_gemm();
    const marlin::Gemm gemm{problem_, workspace_, projection, ungrouped(projection.input),
                            arrivals, early_};
    with_half_type(problem_.dtype, [&]<class T>(T) {
      if (workspace_.choice.folds) return marlin::launch_gemm<T, FoldedInt4>(launcher_, gemm);
      with_codec(projection.matrix.format, projection.matrix.codes.dtype, [&]<class Codec>(Codec) {
        if constexpr (kSuitsFp8Cores<Codec>) {
          if (workspace_.choice.fp8_cores)
            return marlin::launch_gemm<T, OnFp8Cores<Codec>>(launcher_, gemm);
        }
        marlin::launch_gemm<T, Codec>(launcher_, gemm);
      });
    });
    ++gemms_;
    early_ = true, just_grouped_ = false;
  }

  void run(const auto& problem) {
    gpu::run(problem, stream_);
    just_grouped_ = false;
  }

  void combine(const TokenSum& sum) const { launch_combine(launcher_, sum); }

 private:
  bool gemms_group() const {
    return problem_.routed && workspace_.choice.narrow_hopper() &&
           workspace_.choice.blocks.capacity == kOctet &&
           problem_.slots() <= marlin::UngroupedSlots::kMaxCount &&
           problem_.routing.experts <= marlin::UngroupedSlots::kMaxExperts;
  }

  bool gemm_gathers(const PackedMatrix& matrix) const {
    bool compiled = false;
    with_codec(matrix.format, matrix.codes.dtype,
               [&]<class Codec>(Codec) { compiled = kIsInteger<Codec>; });
    return compiled && problem_.tokens == 1 && workspace_.choice.narrow_hopper() &&
           matrix.columns <= kMaxGatheredColumns;
  }

  marlin::UngroupedSlots ungrouped(const void* input) const {
    if (!gemms_group()) return {};
    // x has a row for each token, and its reordered copy one for each slot. Rounded up, 16 bits
    // divide such small numbers exactly.
    const int slots_per_row = input == workspace_.wide ? 1 : problem_.routing.top_k;
    return {.routing = problem_.routing,
            .count = problem_.slots(),
            .input_step = input == workspace_.activated ? 0 : ceil_div(1 << 16, slots_per_row),
            .rows = gemms_ == 0 ? workspace_.grouping.slot_rows : nullptr};
  }

  const LayerProblem& problem_;
  Stream stream_;
  Launcher launcher_;
  marlin::Workspace workspace_;
  int gemms_ = 0;
  // A kernel starts only once the one before it has seen all earlier work finish. So it may read
  // at once whatever that one does not write, provided that it is one of this layer's. The
  // exception is the reordering that runs beside the grouping, and waits only at its end.
  bool early_ = false;
  bool just_grouped_ = false;  // in the last launch
};

}  // namespace

void run(const LayerProblem& problem, Stream stream) {
  Stages stages(problem, stream);
  marlin::StageOrder(problem, stages.workspace(), stages).run();
}

}  // namespace twinmoe::gpu
