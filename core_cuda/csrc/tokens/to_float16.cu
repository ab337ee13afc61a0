// The pass that turns rows into float16, with a thread block for each.
#include "tokens/to_float16.cuh"

#include "common/launch.cuh"
#include "tokens/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = ToFloat16Launch::kThreads, kWarps = kThreads / kLanes;

// The exponent bits of the row's largest value, as a float's.
__device__ uint32_t reduce_exponents(LargestExponents largest) {
  uint32_t* const by_warp = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  const uint32_t own = largest.of_warp();
  if (threadIdx.x % kLanes == 0) by_warp[threadIdx.x / kLanes] = own;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, by_warp[threadIdx.x % kWarps]);
}

// Whole warps call this, and four lanes share a group.
__device__ __forceinline__ void store_sum(const GroupSums& sums, int64_t row, unsigned index,
                                          bool present, const EightHalves& values, float factor) {
  constexpr unsigned kVectors = GroupSums::kKBlock / 8;
  const float unit = invert_power_of_two(factor);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(widen_from<Bfloat16>(values.at, i), unit, sum);
  sum = present ? sum / (1 << GroupSums::kShift) : 0;
  sum += __shfl_xor_sync(kWholeWarp, sum, 1);
  sum += __shfl_xor_sync(kWholeWarp, sum, 2);
  const float terms[] = {sum, sum - widen(narrow<Float16>(sum))};
  store_narrowed(reinterpret_cast<Float16*>(sums.of(row, 0) + index), terms,
                 index % 4 == 0 && index < sums.k_blocks * kVectors);
}

// A thread keeps `Held` vectors in registers, and reads any more twice.
template <int Held>
__device__ __forceinline__ void convert_row(const Float16Rows& rows, const GroupSums& sums,
                                            int64_t row) {
  const int vectors = rows.width / 8;
  const EightHalves* const source = static_cast<const EightHalves*>(rows.source) + row * vectors;
  EightHalves held[Held];
#pragma unroll
  for (int i = 0; i < Held; ++i)
    held[i] = source[min(int(threadIdx.x) + i * kThreads, vectors - 1)];
  const auto for_each_vector = [&](auto body) {
#pragma unroll
    for (int i = 0; i < Held; ++i) body(threadIdx.x + i * kThreads, held[i]);
    for (int i = threadIdx.x + Held * kThreads; i < round_up(vectors, kLanes); i += kThreads)
      body(i, i < vectors ? source[i] : EightHalves{});
  };

  LargestExponents largest;
  for_each_vector([&](int, EightHalves values) { largest.add(values); });
  const float factor = factor_of(reduce_exponents(largest));
  for_each_vector([&](int index, EightHalves values) {
    store_float16(rows, row, index, values, factor);
    if (sums.data) store_sum(sums, row, index, index < vectors, values, factor);
  });

  for (int i = threadIdx.x; i < rows.readers_each; i += kThreads) {
    const int reader = rows.readers ? rows.readers[row * rows.readers_each + i] : row;
    if (reader >= 0) rows.note_factor(reader, factor);
  }
}

template <int Held>
__global__ void __launch_bounds__(kThreads, 4)
    to_float16_kernel(const __grid_constant__ Float16Rows rows, GroupSums sums) {
  ptx::pdl_wait_and_trigger();
  const RowBlocks& blocks = rows.blocks;
  if (!blocks.table) return convert_row<Held>(rows, sums, blockIdx.x);
  const unsigned capacity = blocks.shape.capacity, places = blocks.count() * capacity;
  for (unsigned place = blockIdx.x; place < places; place += gridDim.x) {
    const RowBlock block = blocks.table[place / capacity];
    if (int(place % capacity) >= block.count) continue;
    convert_row<Held>(rows, sums, block.first + place % capacity);
    __syncthreads();
  }
}

}  // namespace

void launch(const Launcher& launcher, const ToFloat16Launch& convert) {
  if (convert.short_rows)
    return launcher.launch<to_float16_kernel<2>>(convert.config, convert.rows, convert.sums);
  launcher.launch<to_float16_kernel<8>>(convert.config, convert.rows, convert.sums);
}

}  // namespace twinmoe::gpu
