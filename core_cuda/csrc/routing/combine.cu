// The sum over each token's rows, as a launch of its own.
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads, 1) combine_kernel(const TokenSum sum) {
  ptx::follow_previous_kernel();
  const int column = (blockIdx.y * kThreads + threadIdx.x) * TokenSum::kWidth;
  if (column < sum.hidden) sum.store<T>(blockIdx.x, column);
}

}  // namespace

void launch_combine(const Launcher& launcher, const TokenSum& sum, Dtype dtype) {
  const dim3 grid(sum.tokens, ceil_div(sum.hidden, kThreads * TokenSum::kWidth));
  with_half_type(dtype,
                 [&]<class T>(T) { launcher.launch<combine_kernel<T>>(grid, kThreads, 0, sum); });
}

}  // namespace twinmoe::gpu
