// Turns packed codes into the A operand of the FP8 tensor cores, without rounding.
#pragma once

#include "gemm/sm90/context.cuh"

namespace twinmoe::gemm::sm90 {

constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101; }

// One row of a fragment as E4M3. The lane's inputs come in the order 0, 8, 1, 9, in which
// 4-bit codes are packed, and `Fp8Operands` shuffles the activations to match.
__device__ __forceinline__ uint32_t to_fp8(Fp8, const uint32_t* words, int row, uint32_t) {
  return __byte_perm(words[row], 0, 0x3120);
}

// An E4M3 byte up to 16 is that many times 2^-9, so a code needs only its sign. `zeros` has a byte
// for each row.
template <bool ZeroPoints>
__device__ __forceinline__ uint32_t to_fp8(Integer<4, ZeroPoints>, const uint32_t* words, int row,
                                           uint32_t zeros) {
  const uint32_t codes = *words >> 4 * row & each_byte(0xf);
  const uint32_t zero = ZeroPoints ? __byte_perm(zeros, 0, 0x1111 * row) : each_byte(Int4::kZero);
  return __vabsdiffu4(codes, zero) | ((zero + each_byte(0x7f) - codes) & each_byte(0x80));
}

// Below this a float16 power of two would give `to_fp8` a subnormal entry, so it counts as this.
constexpr uint32_t kLeastPower = both_power_of_two<Float16>(-11);

// As E5M2, times a quarter of the row's half of `powers`. An E5M2 is the top byte of a float16, so
// the eight magnitudes lie at fixed distances from that of the power, and a permutation looks them
// up.
__device__ __forceinline__ uint32_t to_fp8(Mxfp4, const uint32_t* words, int row, uint32_t powers) {
  // With p the power's byte, the table for 0, 0.5, 1, 1.5, 2, 3, 4, 6 is 0, p - 12, p - 8, p - 6
  // and p - 4, p - 2, p, p + 2.
  const uint32_t large = __byte_perm(powers, 0, row ? 0x3333 : 0x1111) + 0x02000000 - 0x0204;
  const uint32_t small = (large << 8) - 0x06060800;
  const uint32_t paired = (*words & each_byte(7 << 4 * row)) * (0x110 >> 4 * row);
  return ptx::look_up(small, large, __byte_perm(paired, 0, 0x31)) |
         (*words << 4 * (1 - row) & each_byte(0x80));
}

}  // namespace twinmoe::gemm::sm90
