// Training and LoRA as lists of steps, which the CPU runs and the plan turns into launches. So both
// take them in the same order, and narrow at the same points.
#pragma once

#include <variant>
#include <vector>

#include "formats/elementwise.h"
#include "gemm/backward/problem.h"
#include "gemm/plain/problem.h"
#include "layer/adapted_rows.h"
#include "layer/row_tasks.h"
#include "tokens/launches.h"

namespace twinmoe {

// Fills a `Grouping`, from the routing or, if there are any, from the batches.
struct SortRows {
  gpu::GroupArguments arguments;
  Batches batches;
};

using Step =
    std::variant<SortRows, gemm::BackwardGemm, gemm::FactorCopy, gemm::FactorProduct,
                 gemm::FactorGradient, AdaptedRows, RowTasks, TokenSum, ElementwiseProblem>;

struct Steps {
  std::vector<Step> list;

  void add(const auto& step) { list.emplace_back(step); }

  // For `rows` that need no expert.
  void for_each_row(int rows, const auto& task) {
    const BlockShape shape{gpu::RowTasksLaunch::kWarps, 1};
    add(RowTasks{{nullptr, nullptr, rows, shape}, shape.count(rows), task});
  }
};

namespace cpu {
void run(const Steps& steps);
}

}  // namespace twinmoe
