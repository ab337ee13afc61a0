// Loads MMA operands that are stored the other way round.
#pragma once

#include "ptx/memory.cuh"

namespace twinmoe::ptx {

// `ldmatrix`, with each 8 x 8 matrix transposed.
__device__ __forceinline__ void ldmatrix_transposed(uint32_t (&r)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(shared_row))
               : "memory");
}

}  // namespace twinmoe::ptx
