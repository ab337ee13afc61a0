// The main loop on the FP8 tensor cores. Their sums keep only 14 bits, so each step's start from
// zero, and are then scaled and added in float32. The other warpgroup multiplies meanwhile.
#pragma once

#include "marlin/hopper/operands.cuh"

namespace twinmoe::marlin::hopper {

constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101; }

// One row of a fragment as E4M3, exactly. The lane's inputs come in the order 0, 8, 1, 9, in which
// 4-bit codes are packed, and `Fp8Operands` shuffles the activations to match.
__device__ __forceinline__ uint32_t to_e4m3(Fp8, const uint32_t* words, int row, uint32_t) {
  return __byte_perm(words[0], words[1], 0x6240 + 0x1111 * row);
}

// Up to 16, an E4M3 byte counts its smallest steps, of 2^-9. `zeros` has a byte for each row.
template <bool ZeroPoints>
__device__ __forceinline__ uint32_t to_e4m3(Integer<4, ZeroPoints>, const uint32_t* words, int row,
                                            uint32_t zeros) {
  const uint32_t codes = *words >> 4 * row & each_byte(0xf);
  const uint32_t zero = ZeroPoints ? __byte_perm(zeros, 0, 0x1111 * row) : each_byte(Int4::kZero);
  return __vabsdiffu4(codes, zero) | ((zero + each_byte(0x7f) - codes) & each_byte(0x80));
}

// Multiplies one tile, for its first `Octets` of tokens.
template <class Ctx, int Octets>
class Fp8Product {
  using Codec = typename Ctx::Codec::Stored;
  using Weights = StageWeights<Ctx>;

  static_assert(Ctx::kStrips == 2);
  static constexpr int kSlices = kLongGroup / 32;  // an instruction takes 32 inputs
  // Whether there are registers to convert a strip while the last one is being multiplied.
  static constexpr bool kAhead = Octets <= 12;

 public:
  __device__ Fp8Product(const Ctx& context, typename Ctx::Sums& sums)
      : context_(context), sums_(sums) {}

  __device__ __forceinline__ typename Ctx::Units run(RingPosition& position, int steps) {
    await(position);
    convert(0, position.stage);
#pragma unroll 1
    do {
      const RingPosition present = position;
      position.advance(context_.layout().stages);
      start(0, present.stage);
      finish(0, present.stage, present.stage);
      start(1, present.stage);
      // The last step converts its own weights again, which costs less than a branch.
      const RingPosition next = steps > 1 ? position : present;
      await(next);
      finish(1, present.stage, next.stage);
      ptx::arrive(context_.empty(present.stage));
    } while (--steps > 0);
    typename Ctx::Units units;
#pragma unroll
    for (float& unit : units.at) unit = Codec::kBits == 4 ? 0x1p9f : 1;
    return units;
  }

 private:
  __device__ __forceinline__ void await(RingPosition position) const {
    ptx::wait(context_.full(position.stage), position.lap);
    ptx::show_copies_to_wgmma();
  }

  __device__ __forceinline__ void convert(int strip, int stage) {
    const Weights weights(context_, stage);
    const uint32_t zeros = Codec::kZeroPoints ? weights.zeros(strip, 0) : 0;
    typename Ctx::Chunk piece;
#pragma unroll
    for (int i = 0; i < 2 * kSlices; ++i) {
      if (i % Weights::kPerPiece == 0) piece = weights.piece(strip, i / Weights::kPerPiece);
      const uint32_t* const words = &piece[i % Weights::kPerPiece * Ctx::kPieces];
#pragma unroll
      for (int row = 0; row < 2; ++row)
        slices_[strip][i / 2][i % 2 * 2 + row] = to_e4m3(Codec{}, words, row, zeros);
    }
#pragma unroll
    for (auto& slice : slices_[strip]) ptx::pin(slice);
  }

  __device__ __forceinline__ void start(int strip, int stage) {
    const bool never = context_.arguments.steps == 0;  // see TileProduct
    const uint32_t inputs = ptx::describe(context_.inputs(stage));
    const auto sum = [&](int i) -> float& { return unscaled_[i / 4].values[i % 4]; };
    ptx::begin_wgmma();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      ptx::wgmma<Octets * kOctet, ptx::Operands::kE4M3, Ctx::kOctetBytes>(
          sum, slices_[strip][i], inputs + 2 * i, i > 0 || never);
    }
    ptx::commit_wgmma();
  }

  // Adds a strip's products to its sums, and converts the other strip of `next_stage`.
  __device__ __forceinline__ void finish(int strip, int stage, int next_stage) {
    const Vector<float, 4>* const token_scales = &context_.token_scales(stage, context_.token(0));
    const RowScales row_scales = Weights(context_, stage).scales(strip, 0);
    Vector<float, 4> scales = token_scales[0];
    if (kAhead) convert(1 - strip, next_stage);
    ptx::wait_for_wgmma<0>();
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      if (octet % 2 == 0 && octet > 0) scales = token_scales[2 * octet];
      SumFragment& total = sums_[octet][strip];
      ptx::pin(unscaled_[octet].values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = row_scales[i / 2] * scales[octet % 2 * 2 + i % 2];
        total.values[i] = fmaf(unscaled_[octet].values[i], scale, total.values[i]);
      }
      ptx::pin(total.values);
    }
    if (!kAhead) convert(1 - strip, next_stage);
  }

  const Ctx& context_;
  typename Ctx::Sums& sums_;
  uint32_t slices_[Ctx::kStrips][kSlices][4];
  SumFragment unscaled_[Octets] = {};
};

}  // namespace twinmoe::marlin::hopper
