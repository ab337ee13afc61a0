// wgmma on TF32 operands.
#pragma once

#include "ptx/sm90.cuh"

namespace twinmoe::ptx {

// As `wgmma`, with K = 8.
template <int Tokens, int Stride, class Acc>
__device__ __forceinline__ void wgmma_tf32(Acc d, const uint32_t (&a)[4], uint32_t b, bool keep) {
  constexpr uint32_t kLayout = 1 << 30 | Stride / 16;
  static_assert(Tokens == 64);
  TWINMOE_WGMMA(64, "k8.f32.tf32.tf32", "1, 1", "{%32, %33, %34, %35}", "{%36, %37}", "%38");
}

}  // namespace twinmoe::ptx
