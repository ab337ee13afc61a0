// Packs, unpacks and dequantizes weights on the CPU.
#include "formats/elementwise.h"
#include "cpu/parallel.h"

namespace twinmoe::cpu {

void run(const ElementwiseProblem& problem) {
  std::visit(
      [&](const auto& element) {
        parallel_for(problem.count, /*cost=*/20, [&](int64_t begin, int64_t end) {
          for (int64_t index = begin; index < end; ++index) element(index);
        });
      },
      problem.element);
}

}  // namespace twinmoe::cpu
