// Sums each token's rows in the order of its slots.
#include "marlin/fragments.cuh"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 8;   // outputs per thread
constexpr int kAtOnce = 4;  // rows in flight

template <class T>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const int* slot_rows, const T* routed, const T* addend, T* y, int hidden,
                   int top_k) {
  ptx::follow_previous_kernel();
  const int64_t token = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kWidth;
  if (column >= hidden) return;

  float sums[kWidth] = {};
  const auto add = [&](const T* row, bool present) {
    float values[kWidth];
    load_widened(values, row + column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] += present ? values[i] : 0;
  };
  for (int first = 0; first < top_k; first += kAtOnce) {
#pragma unroll
    for (int slot = first; slot < first + kAtOnce; ++slot) {
      // An absent slot reads row 0 and drops it, so that no branch holds the other loads back.
      const int64_t row = slot < top_k ? slot_rows[token * top_k + slot] : -1;
      add(routed + (row < 0 ? 0 : row) * hidden, row >= 0);
    }
  }
  if (addend) add(addend + token * hidden, true);
  store_narrowed(y + token * hidden + column, sums);
}

}  // namespace

void launch_combine(const Launcher& launcher, const LayerProblem& problem, const int* slot_rows,
                    const void* routed) {
  const dim3 grid(problem.tokens, ceil_div(problem.hidden(), kThreads * kWidth));
  with_half_type(problem.dtype, [&]<class T>(T) {
    launcher.launch<combine_kernel<T>>(grid, kThreads, 0, slot_rows, static_cast<const T*>(routed),
                                       static_cast<const T*>(problem.addend),
                                       static_cast<T*>(problem.y), problem.hidden(),
                                       problem.routing.top_k);
  });
}

}  // namespace twinmoe::gpu
