// One warp's matrix instruction, on the fragment layouts of the PTX manual.
#pragma once

#include <cstdint>

namespace emulator {

enum class Operands : uint8_t { kBf16, kF16, kE4M3, kTf32 };

// What one lane gives to D += A B, with A of 16 rows by 8 registers.
struct Fragments {
  Operands kind;
  int8_t core_stride;  // in 16 bytes between an unswizzled B's core matrices along K, or else -1
  uint16_t columns;
  uint16_t stride;  // in bytes between 8 columns of a B in shared memory, or 0 for one in registers
  const uint32_t* a;  // 4 registers
  const uint32_t* b;  // 2 registers, or the first column in shared memory
  float* d;           // columns / 2 accumulators
};

void multiply(const Fragments& mine);

}  // namespace emulator
