// Act-order for a batch of one token, where a launch to permute it would cost a tenth of the layer.
//
// The token stays in shared memory as it came. In place of inputs, a stage holds the k-tile's part
// of the expert's permutation, by which each consumer warp gathers a row for itself.
#pragma once

#include "gemm/forward/context.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx>
__device__ __forceinline__ void load_lone_token(const Ctx& context) {
  constexpr int kThreads = Ctx::kConsumerThreads;
  const char* const input = static_cast<const char*>(context.projection.input);
#pragma unroll 1
  for (int byte = 16 * (context.warp * kLanes + context.lane); byte < 2 * context.matrix().columns;
       byte += 16 * kThreads) {
    ptx::cp_async(context.shared + context.layout().token + byte, input + byte);
  }
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  ptx::named_barrier<kAllSlices>(context.slices() * kThreads);
}

template <class Ctx>
__device__ __forceinline__ void load_act_order(const Ctx& context, int expert, int k_tile,
                                               int stage) {
  const int first = k_tile * Ctx::kAtoms * kAtom;
  const int* const order = context.matrix().order_of(expert) + first;
#pragma unroll
  for (int pass = 0; pass < Ctx::kAtoms / 2; ++pass) {
    const int column = 4 * (pass * kLanes + context.lane);
    ptx::cp_async_zfill_if(true, context.inputs(stage) + sizeof(int) * column, order + column,
                           first + column < context.matrix().columns);
  }
}

// Writes the k-tile's inputs where, and swizzled as, a stage would have token `context.warp`.
template <class Ctx>
__device__ __forceinline__ void gather_lone_token(const Ctx& context, int k_tile, int stage) {
  constexpr int kEach = Ctx::kAtoms * kAtom / kLanes;
  const unsigned column = context.lane * kEach;
  const auto* token = reinterpret_cast<const uint16_t*>(context.shared + context.layout().token);
  const auto order =
      reinterpret_cast<const Vector<int, kEach>*>(context.inputs(stage))[context.lane];
  const bool present = int(k_tile * Ctx::kAtoms * kAtom + column) < context.matrix().columns;
  Vector<uint32_t, kEach / 2> pairs;
#pragma unroll
  for (int i = 0; i < kEach; i += 2) {
    const uint32_t pair = __byte_perm(token[context.matrix().clamp_input(order[i])],
                                      token[context.matrix().clamp_input(order[i + 1])], 0x5410);
    pairs[i / 2] = present ? pair : 0;
  }
  char* const row = context.shared + context.layout().gathered + context.warp * 2 * kAtom;
  __syncwarp();
  *reinterpret_cast<decltype(pairs)*>(row + column / kAtom * Ctx::kSwizzleAtomBytes +
                                      (column % kAtom * 2 ^ context.warp * 16)) = pairs;
  __syncwarp();
}

}  // namespace twinmoe::gemm::forward
