// Stands in for csrc/ptx/transpose.cuh.
#pragma once

#include "ptx/memory.cuh"

namespace twinmoe::ptx {

inline void ldmatrix_transposed(uint32_t (&r)[4], const void* shared_row) {
  emulator::require(uintptr_t(shared_row) % 16 == 0, "misaligned row");
  const auto rows = emulator::gather(static_cast<const uint16_t*>(shared_row));
  const int column = emulator::lane() / 4, row = emulator::lane() % 4 * 2;
  for (int i = 0; i < 4; ++i)
    r[i] = rows[8 * i + row][column] | uint32_t{rows[8 * i + row + 1][column]} << 16;
  __syncwarp();  // all have read before any goes on to overwrite
}

}  // namespace twinmoe::ptx
