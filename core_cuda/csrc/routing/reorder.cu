// Act-order: copies each slot's inputs into the order in which its expert's columns were packed.
//
// A token passes through shared memory, so that global memory sees only whole vectors. The orders
// are read again for each token, since unlike a large batch they fit in L2.
#include "marlin/fragments.cuh"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = 128;

using Eight = Vector<uint16_t, 8>;

// Writes one row. A thread takes every `stride`-th four columns from `first` on, `AtOnce` at a
// time. With four, a warp's loads of the order are contiguous.
template <int AtOnce, class Await>
__device__ __forceinline__ void write_row(const Reordering& job, int expert, int64_t row, int first,
                                          int stride, Await await_token) {
  const int fours = job.matrix.columns / 4;
  const auto* order = reinterpret_cast<const Vector<int, 4>*>(job.matrix.order_of(expert));
  const auto* token = reinterpret_cast<const uint16_t*>(ptx::shared_memory());
  for (int start = 0; start < fours; start += AtOnce * stride) {
    Vector<int, 4> inputs[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      if (start + i * stride < fours) inputs[i] = order[min(start + i * stride + first, fours - 1)];
    }
    await_token();
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      const int index = start + i * stride + first;
      if (index >= fours) break;
      Vector<uint16_t, 4> values;
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = token[job.matrix.clamp_input(inputs[i][j])];
      static_cast<uint64_t*>(job.output)[row * fours + index] = bit_cast<uint64_t>(values);
    }
  }
}

// Few slots leave the memory idle, so they fetch the start of each panel that the GEMM will read.
__device__ void prefetch_weights(const PackedMatrix& matrix, int expert, int code_bits) {
  constexpr unsigned kBudget = 3 << 20;  // what can arrive before the GEMM starts
  const unsigned panels = matrix.panels(),
                 panel_bytes = matrix.squares() * (kSquare * kSquare / 8) * code_bits;
  const unsigned bytes = min(kBudget / gridDim.x / panels / 128 * 128, panel_bytes);
  const char* const codes = matrix.codes.as<char>() + matrix.matrix(expert) * panels * panel_bytes;
  for (unsigned panel = threadIdx.x * gridDim.y + blockIdx.y; panel < panels && bytes;
       panel += gridDim.y * kThreads) {
    ptx::prefetch_bulk(codes + uint64_t{panel} * panel_bytes, bytes);
  }
}

// With `Spread`, for few slots that are all latency, a thread takes eight columns of one slot.
// Otherwise a thread block takes a token.
template <bool Spread>
__global__ void __launch_bounds__(kThreads, 12)
    reorder_kernel(const __grid_constant__ Reordering job) {
  const Routing& routing = job.routing;
  const int vectors = job.matrix.columns / 8, slots = Spread ? 1 : routing.top_k;
  const int64_t token = Spread ? blockIdx.x / routing.top_k : blockIdx.x;
  if (!job.beside_previous) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  for (int i = threadIdx.x; i < vectors; i += kThreads) {
    ptx::copy_async(reinterpret_cast<Eight*>(ptx::shared_memory()) + i,
                    static_cast<const Eight*>(job.input) + token * vectors + i);
  }
  ptx::commit_copies();
  bool landed = false;
  const auto await_token = [&] {
    if (landed) return;
    ptx::wait_for_copies<0>();
    __syncthreads();
    landed = true;
  };

  for (int slot = blockIdx.x * slots; slot < (blockIdx.x + 1) * slots; ++slot) {
    const int expert = routing.ids.data ? routing.expert(slot) : 0;
    if (expert < 0) continue;
    if (Spread && routing.ids.data) prefetch_weights(job.matrix, expert, job.code_bits);
    write_row<Spread ? 2 : 4>(job, expert, slot, blockIdx.y * kThreads + threadIdx.x,
                              gridDim.y * kThreads, await_token);
  }
  await_token();
  // The next kernel waits for this one alone.
  if (job.beside_previous && blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
}

}  // namespace

void launch_reorder(const Launcher& launcher, const Reordering& job, int tokens) {
  const Device& device = launcher.device();
  const int row_bytes = 2 * job.matrix.columns;
  if (row_bytes > device.shared_per_block) {
    throw std::invalid_argument("act-order rows this wide do not fit this GPU's shared memory");
  }
  const dim3 spread(tokens * job.routing.top_k, ceil_div(row_bytes, kThreads * sizeof(Eight)));
  if (spread.x * spread.y <= unsigned(Device::kSlotsPerSm * device.sms)) {
    launcher.launch<reorder_kernel<true>>(spread, kThreads, device.pad_to_slot(row_bytes, spread),
                                          job);
  } else {
    launcher.launch<reorder_kernel<false>>(tokens, kThreads, device.pad_to_slot(row_bytes, tokens),
                                           job);
  }
}

}  // namespace twinmoe::gpu
