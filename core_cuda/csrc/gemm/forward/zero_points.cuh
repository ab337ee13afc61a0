// Zero points beside folded scales. A code less its zero point has one bit too many for its product
// with a scale to be exact in float16. So the main loop takes off 8, as without zero points, and
// one more wgmma in each k-tile adds the rest, for all of its groups at once:
//
//   sum (code - zero) scale x  =  sum (code - 8) scale x  +  (8 - zero) scale (sum x)
//
// The A operand holds each group's offset, (8 - zero) scale, twice. The B operand holds the two
// terms of each group's sum of inputs, which tokens/to_float16.h provides:
//
//   K      0    1    2    3    4    5    6    7  |  8 .. 15
//   A      o0   o0   o1   o1   o2   o2   o3   o3 |  the second k-block's, or zeros
//   B      hi0  lo0  hi1  lo1  hi2  lo2  hi3  lo3|  the second k-block's, or the first's again
//
// A lane's columns of A are thus those of the group whose scales it has folded.
#pragma once

#include "gemm/forward/context.cuh"
#include "tokens/to_float16.h"

namespace twinmoe::gemm::forward {

// A stage's sums are unswizzled core matrices: [n8 fragment][k-block][token: 8][16 bytes].
constexpr int kCoreMatrixBytes = kMmaN * GroupSums::kKBlockBytes;

template <class Ctx>
__device__ __forceinline__ char* staged_sums(const Ctx& context, int stage) {
  return context.weights(stage, Ctx::kPanels);
}

// Each producer thread gathers the sums of one or two tokens, in the kernels that take any.
template <class Ctx>
class SumLoader {
 public:
  template <class Blocks>
  __device__ __forceinline__ SumLoader(const Blocks& blocks, RowBlock block) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      rows_[i] = token(i) < unsigned(block.count) ? blocks.input_row(block, token(i)) : -1;
  }

  // Rows past the block keep stale sums. A second k-block past the matrix's end gets zeros.
  __device__ __forceinline__ void load(const Ctx& context, unsigned k_tile, int stage) const {
    if (kPasses == 0) return;
    const GroupSums& sums = context.arguments.group_sums;
    char* const first = staged_sums(context, stage) + token(0) % kMmaN * sums.kKBlockBytes +
                        token(0) / kMmaN * Ctx::kKBlocks * kCoreMatrixBytes;
#pragma unroll
    for (int i = 0; i < kPasses * Ctx::kKBlocks; ++i) {
      const int pass = i / Ctx::kKBlocks, within = i % Ctx::kKBlocks;
      const unsigned k_block = k_tile * Ctx::kKBlocks + within;
      const int before = pass * Ctx::kProducerThreads / kMmaN * Ctx::kKBlocks + within;
      ptx::cp_async_zfill_if(rows_[pass] >= 0, first + before * kCoreMatrixBytes,
                             sums.of(rows_[pass], k_block), within == 0 || k_block < sums.k_blocks);
    }
  }

 private:
  static constexpr int kPasses =
      Ctx::kTakesGroupSums * ceil_div(Ctx::kTokens, Ctx::kProducerThreads);

  static __device__ unsigned token(int pass) {
    return Ctx::producer_thread() + pass * Ctx::kProducerThreads;
  }

  int rows_[std::max(kPasses, 1)];
};

// The offsets of a lane's two rows, times 32 since the sums are divided by that. `zeros` has a zero
// point at the bottom of each half, so one multiply-add gives 8 - zero, as `dequantize` does for a
// code. `units` is from `ScaleFolder`, and keeps the offsets the size of the main loop's weights.
__device__ __forceinline__ uint32_t find_offsets(uint32_t zeros, uint32_t scales, uint32_t units) {
  constexpr int kShort = kShortfall<Float16, Int4>, kUp = kMaxExponent<Float16>;
  const uint32_t steps =
      fma_pair<Float16>(zeros << GroupSums::kShift, both(0x8000) | both_power_of_two<Float16>(kUp),
                        both_power_of_two<Float16>(3 + GroupSums::kShift - kShort));
  return multiply_pair<Float16>(multiply_pair<Float16>(steps, units), scales);
}

}  // namespace twinmoe::gemm::forward
