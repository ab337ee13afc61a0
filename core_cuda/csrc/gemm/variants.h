// The table of GEMM kernels. Each row is compiled for bfloat16 and for float16 activations.
//
// Instantiation (instances/), dispatch (launch.cu), the planner's choices, the tests and the table
// in docs/architecture.md all follow from it. A row must gain 3% in the cases that it serves.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "formats/packed.h"
#include "gemm/tile.h"

namespace twinmoe::gemm {

enum class Kernel {
  kMma,    // mma.sync, on any GPU
  kWgmma,  // on sm_90a
  kFused,  // Hopper's tiles, inside expert_parallel/fused/
};

// Unquantized weights are 16-bit of the activations' type or of the other, or float32.
enum class Weights {
  kInt4,
  kInt4Asym,
  kInt8,
  kInt8Asym,
  kFp8,
  kNvfp4,
  kMxfp4,
  kSameHalf,
  kOtherHalf,
  kFloat32
};

// The codec of each, beside activations of type T.
template <class T>
using Codecs = std::tuple<Int4, Int4Asym, Int8, Int8Asym, Fp8, Nvfp4, Mxfp4, Unquantized<T>,
                          Unquantized<std::conditional_t<kIsBfloat16<T>, Float16, Bfloat16>>,
                          Unquantized<float>>;

template <class T, Weights W>
using CodecOf = std::tuple_element_t<int(W), Codecs<T>>;

constexpr int bits_of(Weights weights) {
  const auto bits = [](auto... codec) { return std::array{codec.kBits...}; };
  return std::apply(bits, Codecs<Bfloat16>{})[int(weights)];
}

// wgmma takes one type for both operands, and unquantized weights keep theirs.
constexpr bool suits_wgmma(Weights weights) { return weights < Weights::kOtherHalf; }

inline Weights weights_of(const PackedMatrix& matrix, Dtype activations) {
  static_assert(int(Format::kUnquantized) == int(Weights::kSameHalf));  // and so for all before
  const Dtype stored = matrix.codes.dtype;
  if (matrix.format != Format::kUnquantized || stored == activations) return Weights(matrix.format);
  return stored == Dtype::kFloat32 ? Weights::kFloat32 : Weights::kOtherHalf;
}

// What the tensor cores multiply.
enum class Math {
  k16Bit,   // the activations' type
  kFolded,  // float16, with bfloat16 group scales folded into the weights; forward/fold_scales.cuh
  kFp8Cores,  // FP8; forward/fp8/
};

// The scale groups that a kernel has main loops for: long ones have 128 inputs or more. A loop that
// lies far into its kernel's code costs a layer about 7 us, so int4 has a kernel for each kind.
enum class Groups { kAny, kLong, kShort };

enum class Activations { kBoth, kBfloat16Only };

struct Variant {
  Kernel kernel;
  Weights weights;
  Tile tile;
  Math math = Math::k16Bit;
  Groups groups = Groups::kAny;
  Activations activations = Activations::kBoth;

  constexpr bool takes(Dtype dtype) const {
    return activations == Activations::kBoth || dtype == Dtype::kBfloat16;
  }

  constexpr int bits() const { return bits_of(weights); }
  constexpr bool has_scales() const { return weights < Weights::kSameHalf; }
  constexpr bool has_zero_points() const {
    return weights == Weights::kInt4Asym || weights == Weights::kInt8Asym;
  }

  // See forward/zero_points.cuh.
  constexpr bool takes_group_sums() const { return math == Math::kFolded && has_zero_points(); }

  constexpr bool tokens_on_m() const { return math == Math::kFp8Cores && bits() == 8; }
  constexpr int cluster() const { return math == Math::kFp8Cores ? kFp8Cluster : 1; }

  constexpr bool uses_wgmma() const { return kernel != Kernel::kMma && !tile.decode(); }

  // The largest block that it has a main loop for, which may be 0.
  constexpr int most_tokens(Dtype dtype, bool short_groups) const {
    if (!takes(dtype)) return 0;
    if (math == Math::kFp8Cores) return tokens_on_m() && short_groups ? 0 : tile.tokens;
    if (kernel == Kernel::kMma || !scales_accumulators(dtype)) return tile.tokens;
    if (!short_groups) return groups == Groups::kShort ? 0 : tile.tokens;
    if (tile.frags_m == 2) return groups == Groups::kShort ? tile.tokens : 0;
    return groups == Groups::kLong ? 0 : std::min(tile.tokens, kMaxShortGroupTokens);
  }

  // Whether a group's scale multiplies its accumulators. Other scales go into the weights, exactly.
  constexpr bool scales_accumulators(Dtype dtype) const {
    if (weights == Weights::kMxfp4) return dtype != Dtype::kBfloat16;
    return weights <= Weights::kFp8 && math != Math::kFolded;
  }
};

namespace table {

using enum Kernel;
using enum Weights;
using enum Math;
using enum Groups;
using enum Activations;

// MXFP4's scales fit in bfloat16 weights. With float16 they multiply the accumulators in groups of
// 32, which only `kMaxShortGroupTokens` leave registers for.
// clang-format off
constexpr Variant kVariants[] = {
    // Decode
    {kMma, kInt4, kTile64x8},
    {kMma, kInt4, kTile64x16},
    {kMma, kInt4Asym, kTile64x8},
    {kMma, kInt4Asym, kTile64x16},
    {kMma, kNvfp4, kTile64x8},
    {kMma, kNvfp4, kTile64x16},
    {kMma, kMxfp4, kTile64x8},
    {kMma, kMxfp4, kTile64x16},
    {kMma, kInt8, kTile64x8},
    {kMma, kInt8, kTile64x16},
    {kMma, kInt8Asym, kTile64x8},
    {kMma, kInt8Asym, kTile64x16},
    {kMma, kFp8, kTile64x8},
    {kMma, kFp8, kTile64x16},
    {kMma, kSameHalf, kTile64x8},
    {kMma, kSameHalf, kTile64x16},
    {kMma, kOtherHalf, kTile64x8},
    {kMma, kOtherHalf, kTile64x16},
    {kMma, kFloat32, kTile64x8},
    {kMma, kFloat32, kTile64x16},

    // Prefill without wgmma
    {kMma, kInt4, kMmaTile256x80},
    {kMma, kInt4Asym, kMmaTile256x80},
    {kMma, kNvfp4, kMmaTile256x80},
    {kMma, kMxfp4, kMmaTile256x80},
    {kMma, kInt8, kMmaTile256x80},
    {kMma, kInt8Asym, kMmaTile256x80},
    {kMma, kFp8, kMmaTile256x80},
    {kMma, kSameHalf, kMmaTile256x80},
    {kMma, kOtherHalf, kMmaTile256x80},
    {kMma, kFloat32, kMmaTile128x64},

    // Hopper, prefill
    {kWgmma, kInt4, kTile256x64, k16Bit, kLong},
    {kWgmma, kInt4, kTile256x64, k16Bit, kShort},
    {kWgmma, kInt4, kTile256x112, k16Bit, kLong},
    {kWgmma, kInt4, kTile256x176, k16Bit, kLong},
    {kWgmma, kInt4, kTile256x176, k16Bit, kShort},
    {kWgmma, kInt4Asym, kTile256x64, k16Bit, kLong},
    {kWgmma, kInt4Asym, kTile256x64, k16Bit, kShort},
    {kWgmma, kInt4Asym, kTile256x112, k16Bit, kLong},
    {kWgmma, kInt4Asym, kTile256x176, k16Bit, kLong},
    {kWgmma, kInt4Asym, kTile256x176, k16Bit, kShort},
    {kWgmma, kNvfp4, kTile256x64},
    {kWgmma, kNvfp4, kTile256x112},
    {kWgmma, kNvfp4, kTile256x176},
    {kWgmma, kMxfp4, kTile256x64},
    {kWgmma, kMxfp4, kTile256x112, k16Bit, kAny, kBfloat16Only},
    {kWgmma, kMxfp4, kTile256x176, k16Bit, kAny, kBfloat16Only},
    {kWgmma, kInt8, kTile256x112},
    {kWgmma, kInt8, kTile256x160},
    {kWgmma, kInt8Asym, kTile256x112},
    {kWgmma, kInt8Asym, kTile256x160},
    {kWgmma, kFp8, kTile256x112},
    {kWgmma, kFp8, kTile256x160},
    {kWgmma, kSameHalf, kTile256x112},
    {kWgmma, kSameHalf, kTile256x176},
    {kWgmma, kInt4, kTile256x96, kFolded},
    {kWgmma, kInt4, kTile256x112, kFolded},
    {kWgmma, kInt4, kTile256x176, kFolded},
    {kWgmma, kInt4Asym, kTile256x96, kFolded, kAny, kBfloat16Only},
    {kWgmma, kInt4Asym, kTile256x112, kFolded, kAny, kBfloat16Only},
    {kWgmma, kInt4Asym, kTile256x176, kFolded, kAny, kBfloat16Only},

    // Hopper, dense layers with few tiles
    {kWgmma, kInt4, kTile128x128, k16Bit, kLong},
    {kWgmma, kInt4Asym, kTile128x128, k16Bit, kLong},
    {kWgmma, kFp8, kTile128x128, k16Bit, kLong},
    {kWgmma, kInt4, kTile128x128, kFolded},

    // Hopper, prefill with FP8 activations
    {kWgmma, kInt4, kFp8Tile128x352, kFp8Cores},
    {kWgmma, kInt4Asym, kFp8Tile128x352, kFp8Cores},
    {kWgmma, kNvfp4, kFp8Tile128x352, kFp8Cores},
    {kWgmma, kMxfp4, kFp8Tile128x352, kFp8Cores},
    {kWgmma, kFp8, kFp8Tile256x128, kFp8Cores},

    // Fused expert parallelism
    {kFused, kInt4, kTile64x16},
    {kFused, kInt4, kTile256x112},
    {kFused, kInt4, kTile256x176},
    {kFused, kNvfp4, kTile64x16},
    {kFused, kNvfp4, kTile256x112},
    {kFused, kNvfp4, kTile256x176},
    {kFused, kInt4, kTile256x112, kFolded},
    {kFused, kInt4, kTile256x176, kFolded},
};
// clang-format on

}  // namespace table

using table::kVariants;
constexpr int kVariantCount = std::size(kVariants);

}  // namespace twinmoe::gemm
