// The launch that sums each token's rows.
#include "tokens/combine.cuh"

#include "common/launch.cuh"
#include "tokens/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = CombineLaunch::kThreads;

// Rows that are still in L2 then never go to memory. The 8 threads that have read a line of each of
// the token's rows share that work.
__device__ __forceinline__ void discard_rows(const TokenSum& sum, int token, int column) {
  constexpr int kLineValues = CombineLaunch::kLineBytes / 2, kSharers = kLineValues / kSumWidth;
  __syncwarp();
#pragma unroll 1
  for (int slot = threadIdx.x % kSharers; slot < sum.top_k && column < sum.hidden;
       slot += kSharers) {
    const int64_t row = sum.slot_rows[token * sum.top_k + slot];
    if (row < 0 || row >= sum.row_count) continue;
    ptx::discard_line(static_cast<const uint16_t*>(sum.rows) + row * sum.hidden +
                      column / kLineValues * kLineValues);
  }
}

// A thread sums `Vectors` of one token. With `early` the previous kernel does not write the slots.
template <class T, int Vectors, bool Discards>
__global__ void __launch_bounds__(kThreads, Vectors == kSumsAtOnce ? 4 : 5)
    combine_kernel(const TokenSum sum, bool early) {
  const auto column = [&](int vector) {
    return ((blockIdx.y * Vectors + vector) * kThreads + threadIdx.x) * kSumWidth;
  };
  // This ends the layer, and the first kernel of the next relies on nothing before its own wait.
  ptx::pdl_trigger();
  if (!early) ptx::pdl_wait();
  const unsigned failed = sum.failed ? *sum.failed : 0;  // used last, so that no load waits for it
  sum_token<T, Vectors, Discards>(sum, blockIdx.x, column, [&] {
    if (early) ptx::pdl_wait();
  });
  for (int vector = 0; failed && vector < Vectors; ++vector)
    store_nans(sum, blockIdx.x, column(vector));
  if constexpr (Discards) discard_rows(sum, blockIdx.x, column(0));
}

}  // namespace

void launch(const Launcher& launcher, const CombineLaunch& combine) {
  with_half_type(combine.sum.dtype, [&]<class T>(T) {
    if (combine.discards)
      return launcher.launch<combine_kernel<T, 1, true>>(combine.config, combine.sum,
                                                         combine.early);
    const auto with = [&]<int Vectors>() {
      if (combine.vectors != Vectors) return;
      launcher.launch<combine_kernel<T, Vectors, false>>(combine.config, combine.sum,
                                                         combine.early);
    };
    with.template operator()<1>(), with.template operator()<2>(), with.template operator()<8>();
  });
}

}  // namespace twinmoe::gpu
