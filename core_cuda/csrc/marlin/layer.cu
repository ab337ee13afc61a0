// The expert layer on the GPU: four launches, each starting while the one before it ends.
#include "marlin/gemm.h"
#include "routing/launches.h"

namespace twinmoe::gpu {

void run(const MoeProblem& problem, Stream stream) {
  const Launcher launcher(stream);
  const marlin::Workspace workspace(problem);
  int* const arrivals = workspace.arrivals;
  const int arrivals_each = workspace.arrivals_per_projection();
  const bool invariant = problem.batch_invariant;

  launch_group(launcher, {.routing = problem.routing,
                          .slots = problem.slots(),
                          .block_capacity = workspace.tile.tokens,
                          .grouping = workspace.grouping,
                          .counters = arrivals,
                          .counter_count = 2 * arrivals_each});
  with_half_type(problem.dtype, [&]<class T>(T) {
    with_codec(problem.down.format, problem.down.codes.dtype, [&]<class Codec>(Codec) {
      const auto gemm = marlin::launch_gemm<T, Codec>;
      gemm(launcher, {workspace, workspace.gate_up, arrivals, invariant});
      gemm(launcher, {workspace, workspace.down, arrivals + arrivals_each, invariant});
    });
  });
  launch_combine(launcher, problem, workspace.grouping.slot_rows, workspace.down.output);
}

}  // namespace twinmoe::gpu
