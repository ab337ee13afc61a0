// Sums each token's rows in the order of its slots.
#include "marlin/fragments.cuh"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 8;   // outputs in a vector
constexpr int kAtOnce = 8;  // vectors in flight

using Words = Vector<uint32_t, kWidth / 2>;

// A thread sums `Vectors` of one token. With `early` the previous kernel does not write the slots.
template <class T, int Vectors>
__global__ void __launch_bounds__(kThreads, Vectors == kAtOnce ? 4 : 5)
    combine_kernel(const TokenSum sum, bool early) {
  const int token = blockIdx.x;
  const auto column = [&](int vector) {
    return ((blockIdx.y * Vectors + vector) * kThreads + threadIdx.x) * kWidth;
  };
  int own_row;  // a slot for each lane
  float own_weight;
  const auto read_slots = [&](int first) {
    const int slot = first + threadIdx.x % kLanes, index = token * sum.top_k + slot;
    own_row = slot < sum.top_k ? sum.slot_rows[index] : -1;
    own_weight = slot < sum.top_k && sum.weights.data ? sum.weights.real(index) : 1;
  };
  // This ends the layer, and the first kernel of the next relies on nothing before its own wait.
  ptx::let_next_kernel_start();
  if (!early) ptx::wait_for_previous_kernel();
  read_slots(0);
  if (early) ptx::wait_for_previous_kernel();

  const auto read = [&](Words(&words)[Vectors], const void* matrix, int64_t row, bool present) {
#pragma unroll
    for (int vector = 0; vector < Vectors; ++vector) {
      const T* values = static_cast<const T*>(matrix) + row * sum.hidden + column(vector);
      const bool inside = present && column(vector) < sum.hidden;
      words[vector] = inside ? *reinterpret_cast<const Words*>(values) : Words{};
    }
  };
  float sums[Vectors][kWidth] = {};
  const auto add = [&](const Words(&words)[Vectors], float weight) {
#pragma unroll
    for (int i = 0; i < Vectors * kWidth; ++i)
      sums[i / kWidth][i % kWidth] += widen_from<T>(words[i / kWidth].at, i % kWidth) * weight;
  };
  Words addend[Vectors];
  const auto read_addend = [&] {
    read(addend, sum.addend, token, sum.addend && !sum.is_padding(token));
  };
  if (Vectors == 1) read_addend();
  bool wanted = !sum.skips_empty;
#pragma unroll 1
  for (int first = 0; first < sum.top_k; read_slots(first += kLanes)) {
#pragma unroll 1
    for (unsigned left = __ballot_sync(kWholeWarp, unsigned(own_row) < sum.row_count); left;) {
      Words values[kAtOnce / Vectors][Vectors];
      float weights[kAtOnce / Vectors];
      wanted = true;
#pragma unroll
      for (int i = 0; i < kAtOnce / Vectors; ++i, left &= left - 1) {
        const int lane = (__ffs(left) - 1) & (kLanes - 1);
        read(values[i], sum.rows, __shfl_sync(kWholeWarp, own_row, lane), left);
        const float weight = __shfl_sync(kWholeWarp, own_weight, lane);
        weights[i] = left ? weight : 0;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce / Vectors; ++i) add(values[i], weights[i]);
    }
  }
  if (Vectors > 1) read_addend();
  add(addend, 1);
#pragma unroll
  for (int vector = 0; vector < Vectors; ++vector) {
    store_narrowed(static_cast<T*>(sum.y) + int64_t{token} * sum.hidden + column(vector),
                   sums[vector], wanted && column(vector) < sum.hidden);
  }
}

template <int Vectors>
void launch(const Launcher& launcher, const TokenSum& sum, bool early) {
  const dim3 grid(sum.tokens, ceil_div(sum.hidden, Vectors * kThreads * kWidth));
  const int shared_bytes = launcher.device().pad_to_slot(0, grid);
  with_half_type(sum.dtype, [&]<class T>(T) {
    launcher.launch<combine_kernel<T, Vectors>>(grid, kThreads, shared_bytes, sum, early);
  });
}

}  // namespace

void launch_combine(const Launcher& launcher, const TokenSum& sum) {
  launch<1>(launcher, sum, true);
}

// A caller's tokens may have few rows each, so many of them take fewer and wider thread blocks.
void run(const TokenSum& sum, Stream stream) {
  if (sum.tokens == 0) return;
  const Launcher launcher(stream);
  const int64_t vectors = int64_t{sum.tokens} * sum.hidden / kWidth;
  const int64_t threads = 4 * kThreads * launcher.device().sms;  // that fill the GPU
  if (vectors <= threads) return launch<1>(launcher, sum, false);
  const bool widest = vectors > 16 * threads && sum.hidden > 4 * kThreads * kWidth;
  widest ? launch<8>(launcher, sum, false) : launch<2>(launcher, sum, false);
}

}  // namespace twinmoe::gpu
