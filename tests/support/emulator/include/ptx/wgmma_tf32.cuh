// Stands in for csrc/ptx/wgmma_tf32.cuh.
#pragma once

#include "ptx/sm90.cuh"

namespace twinmoe::ptx {

template <int Tokens, int Stride, class Sums>
void wgmma_tf32(Sums d, const uint32_t (&a)[4], uint32_t b, bool add) {
  wgmma<Tokens, Operands::kTf32, Stride>(d, a, b, add);
}

}  // namespace twinmoe::ptx
