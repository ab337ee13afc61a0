// The lane that arrives last multiplies for its whole warp, so each operand is decoded only once.
#include <cuda_runtime.h>
#include <tensor_cores.h>

#include "formats/minifloats.h"

namespace emulator {
namespace {

using namespace twinmoe;
using Lanes = std::array<Fragments, 32>;
using Values = std::array<float, 32>;  // along k; those beyond the instruction's are 0

constexpr int kRegisters = 8;  // along k

Values decode(Operands kind, const auto& read_register) {
  Values values{};
  for (int word = 0; word < kRegisters; ++word) {
    const uint32_t bits = read_register(word);
    if (kind == Operands::kTf32) values[word] = bit_cast<float>(bits & 0xffffe000u);
    for (int i = 0; i < 2; ++i) {
      if (kind == Operands::kBf16) values[2 * word + i] = widen_from<Bfloat16>(&bits, i);
      if (kind == Operands::kF16) values[2 * word + i] = widen_from<Float16>(&bits, i);
    }
    for (int i = 0; i < 4; ++i) {
      const uint8_t byte = bits >> 8 * i;
      if (kind == Operands::kE4M3)
        values[4 * word + i] = (byte & 0x7f) == 0x7f ? NAN : E4M3::decode(byte);
    }
  }
  return values;
}

// To 14 bits of `largest`, towards zero.
auto cut_to(float largest) {
  const float step = largest ? std::ldexp(1.f, std::max(std::ilogb(largest) - 13, -149)) : 1;
  return [=](float value) { return int(value / step) * step; };
}

float add_products(Operands kind, float sum, const Values& a, const Values& b) {
  Values terms;
  for (int k = 0; k < 32; ++k) terms[k] = a[k] * b[k];
  if (kind != Operands::kE4M3) {
    for (int k = 0; k < 16; k += 2) sum += terms[k] + terms[k + 1];
    return sum;
  }
  // The FP8 tensor cores cut each term, and the result.
  float largest = std::abs(sum), uncut = sum;
  for (const float term : terms) largest = std::max(largest, std::abs(term)), uncut += term;
  if (!std::isfinite(uncut)) return uncut;
  const auto cut = cut_to(largest);
  sum = cut(sum);
  for (const float term : terms) sum += cut(term);
  return cut_to(sum)(sum);
}

uint32_t read_b(const Lanes& lanes, int column, int word) {
  const Fragments& first = lanes[0];
  if (!first.stride) return lanes[4 * column + word % 4].b[word / 4];
  if (first.core_stride >= 0)
    return first.b[column / 8 * first.stride / 4 + word / 4 * first.core_stride * 4 +
                   column % 8 * 4 + word % 4];
  const auto start = reinterpret_cast<const char*>(first.b) - shared_memory();
  const auto address = start + column / 8 * first.stride + column % 8 * 128 + 4 * word;
  const auto swizzled = address ^ (address >> 3 & 0x70);
  return *reinterpret_cast<const uint32_t*>(shared_memory() + swizzled);
}

void multiply_for_warp(const char* messages) {
  const auto lanes = unpack<Fragments>(messages);
  const Operands kind = lanes[0].kind;
  Values a[16];
  for (int row = 0; row < 16; ++row) {
    a[row] = decode(
        kind, [&](int word) { return lanes[row % 8 * 4 + word % 4].a[word / 4 * 2 + row / 8]; });
  }
  for (int column = 0; column < lanes[0].columns; ++column) {
    const Values b = decode(kind, [&](int word) { return read_b(lanes, column, word); });
    for (int row = 0; row < 16; ++row) {
      float& d = lanes[row % 8 * 4 + column % 8 / 2].d[column / 8 * 4 + row / 8 * 2 + column % 2];
      d = add_products(kind, d, a[row], b);
    }
  }
}

}  // namespace

void multiply(const Fragments& mine) {
  static_assert(sizeof mine <= kMessageBytes);
  exchange(&mine, sizeof mine, multiply_for_warp);
}

}  // namespace emulator
