// Stands in for csrc/ptx/mma.cuh.
#pragma once

#include <tensor_cores.h>

#include "common/scalars.h"
#include "ptx/memory.cuh"

namespace twinmoe::ptx {

inline void ldmatrix(uint32_t (&r)[4], const void* shared_row) {
  const auto rows = emulator::gather(static_cast<const uint32_t*>(shared_row));
  for (int i = 0; i < 4; ++i) r[i] = rows[8 * i + emulator::lane() / 4][emulator::lane() % 4];
}

template <emulator::Operands Kind>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t b[] = {b0, b1};
  emulator::multiply({Kind, 0, 8, 0, a, b, d});
}

constexpr auto mma_bf16 = mma<emulator::Operands::kBf16>;
constexpr auto mma_f16 = mma<emulator::Operands::kF16>;
constexpr auto mma_tf32 = mma<emulator::Operands::kTf32>;

}  // namespace twinmoe::ptx
