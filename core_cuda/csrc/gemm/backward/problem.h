// The backward GEMM, dX = dY x W, on the same packed weights as the forward one.
//
// It sums over the matrix's rows, along which the scales vary, so they go into the weights, which
// are then rounded to bfloat16. Gradients are bfloat16 too, whatever the layer's dtype: float16
// lacks the range of small scales. No sum is ever split, so a row's bits depend on no other row.
#pragma once

#include "common/device.h"
#include "formats/packed.h"
#include "gemm/plain/problem.h"

namespace twinmoe::gemm {

// output = input x matrix + ranked x a, for each block of one expert's rows. All rows are bfloat16,
// and in the order of the packed rows and columns.
struct BackwardGemm {
  PackedMatrix matrix;
  RowBlocks blocks;
  int max_blocks;
  RowView input;
  Bfloat16* output;
  RowView ranked;  // LoRA's, without places; it may have no columns
  Factor a;
};

namespace backward {

// A thread block multiplies `tokens` by `atoms` of each panel in turn, with two warps to an atom. A
// stage holds one panel's share:
//
//   0          inputs [token][128 bytes], swizzled as for wgmma
//   codes()    the atoms, swizzled by `swizzle`
//   scales()   their lines of scales
//   zeros()    and of zero points
//
// After the last panel come LoRA's stages, each with 16 ranks: `ranked` in place of the inputs, and
// at codes() A's rows, swizzled in the same way.
struct Geometry {
  static constexpr int kLoadingThreads = 128;
  static constexpr int kRowBytes = 2 * kAtom;

  int bits, atoms, tokens;

  constexpr int columns() const { return atoms * kAtom; }
  constexpr int warps() const { return 2 * atoms; }
  constexpr int atom_bytes() const { return kAtom * kAtom * bits / 8; }
  constexpr int codes() const { return tokens * kRowBytes; }
  constexpr int scales() const { return codes() + atoms * atom_bytes(); }
  // The most are float32 scales for groups of 32.
  constexpr int zeros() const { return scales() + (bits <= 8) * atoms * 2 * kAtom * 4; }
  constexpr int stage_bytes() const {
    return round_up(zeros() + (bits <= 8) * atoms * 2 * kAtom, 1024);
  }
  constexpr int stages(int budget) const { return budget / stage_bytes(); }
};

constexpr BlockShape kBlockShape{176, 16};

// Up to a mean of `kFewRows`, 4-bit weights wait for their dequantizing and not for the tensor
// cores. Shorter blocks then leave the registers for a third warpgroup of consumers.
constexpr int kFewRows = 48;
constexpr BlockShape kFewRowsShape{80, 16};

// Its tile of 384 columns must hold whole groups, whose scales one pass of the producers loads.
inline bool suits_few_rows(const PackedMatrix& matrix) {
  return code_bits(matrix.format, matrix.codes.dtype) == 4 && matrix.scales.element_bytes() <= 2 &&
         (matrix.groups == 1 || 1 << matrix.group_shift <= kLongGroup);
}

constexpr Geometry sm80_geometry(int bits) { return {bits, 2, 64}; }
constexpr Geometry sm90_geometry(int bits, bool few_rows) {
  return few_rows ? Geometry{bits, 6, kFewRowsShape.capacity}
                  : Geometry{bits, 4, kBlockShape.capacity};
}

// For two thread blocks in an A100's SM, and one in sm_89's.
constexpr int sm80_stages(int bits) {
  return sm80_geometry(bits).stages(bits == 4 ? 56 << 10 : 80 << 10);
}

constexpr int kMaxWgmmaBits = 16;    // float32 weights would leave it only two stages
constexpr int kBarrierBytes = 1024;  // before the sm90 kernel's stages
constexpr int sm90_stages(Geometry geometry) { return geometry.stages(226 << 10); }

}  // namespace backward

struct BackwardLaunch {
  static constexpr char kName[] = "backward_gemm";

  gpu::LaunchConfig config;
  BackwardGemm gemm;
  bool wgmma, few_rows;
};

void launch(const gpu::Launcher& launcher, const BackwardLaunch& backward);

}  // namespace twinmoe::gemm
