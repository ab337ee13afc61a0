// The layer's stages on the GPU. Each launch starts while the one before it ends.
#include "marlin/gemm.h"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

class Stages {
 public:
  Stages(const LayerProblem& problem, Stream stream)
      : problem_(problem),
        stream_(stream),
        launcher_(stream),
        workspace_(problem, launcher_.has_wgmma()) {}

  const marlin::Workspace& workspace() const { return workspace_; }

  void prepare() const {
    const Counters counters{workspace_.arrivals, gemm_arrivals() + workspace_.sum_arrivals};
    if (!problem_.routed) return launch_clear(launcher_, counters);
    launch_group(launcher_, {.routing = problem_.routing,
                             .slots = problem_.slots(),
                             .block_capacity = workspace_.choice.block_rows,
                             .grouping = workspace_.grouping,
                             .counters = counters});
  }

  void reorder(const marlin::Projection& projection) const {
    launch_reorder(launcher_, projection, workspace_.max_blocks, workspace_.choice.block_rows);
  }

  void project(const marlin::Projection& projection) {
    // A kernel starts only once the one before it has seen all earlier work finish. So the weights
    // are always safe to read at once, and so are the blocks, except right after the grouping.
    const bool follows_grouping = problem_.routed && gemms_ == 0 && !projection.matrix.reordered;
    int* const arrivals = workspace_.arrivals + gemms_++ * workspace_.arrivals_per_gemm();
    const bool sums = workspace_.sum_arrivals && projection.output == workspace_.wide;
    const marlin::FusedSum fused_sum{token_sum(), workspace_.grouping.row_tokens,
                                     sums ? workspace_.arrivals + gemm_arrivals() : nullptr};
    const marlin::Gemm gemm{
        workspace_, projection, fused_sum, arrivals, problem_.batch_invariant, !follows_grouping};
    with_half_type(problem_.dtype, [&]<class T>(T) {
      with_codec(projection.matrix.format, projection.matrix.codes.dtype,
                 [&]<class Codec>(Codec) { marlin::launch_gemm<T, Codec>(launcher_, gemm); });
    });
  }

  void run(const ElementwiseProblem& elementwise) const { gpu::run(elementwise, stream_); }

  void combine() const {
    if (!workspace_.sum_arrivals) launch_combine(launcher_, token_sum(), problem_.dtype);
  }

 private:
  int gemm_arrivals() const { return workspace_.kMaxGemms * workspace_.arrivals_per_gemm(); }

  TokenSum token_sum() const {
    return {.slot_rows = workspace_.grouping.slot_rows,
            .rows = workspace_.wide,
            .addend = problem_.addend,
            .y = problem_.y,
            .tokens = problem_.tokens,
            .top_k = problem_.routing.top_k,
            .hidden = problem_.hidden()};
  }

  const LayerProblem& problem_;
  Stream stream_;
  Launcher launcher_;
  marlin::Workspace workspace_;
  int gemms_ = 0;
};

}  // namespace

void run(const LayerProblem& problem, Stream stream) {
  Stages stages(problem, stream);
  marlin::run_stages(problem, stages.workspace(), stages);
}

}  // namespace twinmoe::gpu
