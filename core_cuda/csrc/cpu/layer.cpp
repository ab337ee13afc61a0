// The layer's stages on the CPU.
#include "cpu/group.h"
#include "cpu/project.h"
#include "layer/stages.h"

namespace twinmoe::cpu {
namespace {

struct Stages {
  const LayerProblem& problem;
  const layer::Workspace& workspace;

  void prepare() const {
    if (problem.routed) group(problem.routing, problem.slots(), kBlockRows, workspace.grouping);
    if (problem.batched())
      group(problem.batches, problem.routing.weights, kBlockRows, workspace.grouping);
  }

  void convert(gemm::Projection&) const {}

  void reorder(gemm::Projection& projection) const {
    const int64_t columns = projection.matrix.columns;
    const auto* input = static_cast<const uint16_t*>(projection.input);
    auto* output = workspace.slot_hidden;
    for (int index = 0; index < projection.blocks.count(); ++index) {
      const RowBlock block = projection.blocks[index];
      for (int row = block.first; row < block.first + block.count; ++row) {
        const int source = projection.input_rows ? projection.input_rows[row] : row;
        for (int column = 0; column < columns; ++column) {
          const int from = projection.matrix.input_of(block.expert, column);
          output[row * columns + column] = input[source * columns + from];
        }
      }
    }
    projection.input = output;
    projection.input_rows = nullptr;
  }

  void project(const gemm::Projection& projection) const {
    cpu::project(projection, problem.dtype);
  }
  void run(const auto& other) const { cpu::run(other); }
  void combine(const TokenSum& sum) const { cpu::run(sum); }
};

}  // namespace

void run(const LayerProblem& problem) {
  layer::Workspace workspace(problem, /*has_wgmma=*/false);
  workspace.tiling.requantizes = false;
  const Stages stages{problem, workspace};
  layer::StageOrder(problem, workspace, stages).run();
}

}  // namespace twinmoe::cpu
