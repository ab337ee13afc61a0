// Which outputs and tokens of a tile each warp and lane owns. The kernels build their context
// types on this.
//
// A tile is `kPanels` panels of 64 outputs. A warp has `kFragsM` m16 fragments of one panel, and
// all `kFragsN` n8 fragments of tokens. In each pair of those, a lane holds 2 outputs x 2 tokens.
// The packed layout makes a lane's outputs consecutive, `kLaneOutputs` in all.
#pragma once

#include "gemm/dequantize.cuh"
#include "gemm/projection.h"
#include "gemm/variants.h"

namespace twinmoe::gemm {

// `Activation` is the type of the inputs and outputs.
template <class Activation, Variant V>
struct WarpTile {
  using T = Activation;
  static constexpr bool kFolded = V.math == Math::kFolded, kFp8Cores = V.math == Math::kFp8Cores;
  using Codec = std::conditional_t<kFolded, FoldedInt4<V.has_zero_points()>, CodecOf<T, V.weights>>;
  using Operand = std::conditional_t<kFolded, Float16, T>;  // of the 16-bit tensor cores
  using Layout = AtomLayout<Codec::kBits>;

  static constexpr int kTokens = V.tile.tokens, kFragsN = kTokens / kMmaN;
  static constexpr int kFragsM = V.tile.frags_m, kWarps = V.tile.warps;
  static constexpr int kOutputs = V.tile.outputs(), kPanels = V.tile.panels();
  static constexpr int kBlocksPerSm = V.tile.blocks_per_sm;
  static constexpr bool kDecode = V.tile.decode();
  static constexpr int kLaneOutputs = 2 * kFragsM;
  static constexpr bool kScalesAcc = V.scales_accumulators(kDtypeOf<T>);
  static constexpr bool kScatters = V.kernel == Kernel::kFused;  // see `EpilogueInputs::outputs`
  static_assert(kOutputs % kAtom == 0 && kPanelFragsM % kFragsM == 0);

  // Codes are read in 16-byte vectors. A lane has `kVecs` for each m16 fragment of an atom.
  using Vec = Vector<uint32_t, 4>;
  static constexpr int kVecs = Codec::kBits / 4;
  using AtomCodes = Vec[kPanelFragsM][kVecs][kLanes];

  using Acc = AccFragment[kFragsN][kFragsM];
  // A main loop may leave a factor for each of the lane's outputs, for the epilogue to apply.
  using AccScales = Vector<float, kLaneOutputs>;

  static __device__ AccScales ones() {
    AccScales scales;
#pragma unroll
    for (float& scale : scales.at) scale = 1;
    return scales;
  }

  const Projection& projection;
  char* const shared;
  const int warp;
  int lane = threadIdx.x % kLanes;

  __device__ const PackedMatrix& matrix() const { return projection.matrix; }

  // This warp's panel, which may lie past the end of the matrix. `tile_m` numbers tiles along it.
  __device__ int panel_in_tile() const { return kPanels > 1 ? unsigned(warp) / kWarpsPerPanel : 0; }
  __device__ int panel(int tile_m) const { return first_panel(tile_m) + panel_in_tile(); }
  static __device__ int first_panel(int tile_m) { return tile_m * kPanels; }

  // A lane's first output. A warp takes consecutive outputs of its panel, and so reads vectors of
  // all four stored fragments. Each half of a warp has consecutive ones, so that it stores whole
  // sectors, and each quarter reads 128 consecutive bytes of codes.
  __device__ int output_in_panel() const { return first_output(lane); }

  // Where in `AtomCodes` the lane's first vector lies. Its others follow `kLanes` apart. For 8-bit
  // codes, see `load_8bit_codes`.
  __device__ int first_vec() const {
    const unsigned row = output_in_panel();
    return row % 8 / 2 * kVecs * kLanes + row / 8 * 4 + unsigned(lane) % 4;
  }

  // The lane's 8-bit codes of one m16 fragment, for the first or second `half` of an atom's inputs.
  // The whole warp calls this.
  __device__ __forceinline__ Vec load_8bit_codes(const void* atom, int frag_m, int half) const {
    static_assert(Codec::kBits == 8 && kFragsM <= 2);
    const unsigned matrix = unsigned(lane) / 8;
    const unsigned row = first_output(unsigned(lane) % 8 * 4) + matrix % 2;
    const int first = Layout::place({int(row % kAtom), int(matrix / 2 % 2 * kMmaK)}).word / 4;
    constexpr int kHalf = Layout::place({0, kAtom / 2}).word / 4;
    Vec codes;
    ptx::ldmatrix(codes.at, static_cast<const Vec*>(atom) + (first ^ frag_m) + half * kHalf);
    return codes;
  }

  // The first of this lane's two tokens in an n8 fragment.
  __device__ int token(int frag_n) const { return frag_n * kMmaN + unsigned(lane) % 4 * 2; }

 private:
  static constexpr int kWarpsPerPanel = kPanelFragsM / kFragsM;

  __device__ int first_output(unsigned of_lane) const {
    const unsigned rows_before = of_lane / 8 * kLaneOutputs;
    return unsigned(warp) % kWarpsPerPanel * kFragsM * kMmaM + rows_before / 8 * 16 +
           of_lane / 4 % 2 * 8 + rows_before % 8;
  }
};

// For a lambda that uses the accumulators: a real call would move them to local memory.
#define TWINMOE_INLINED __attribute__((always_inline))

}  // namespace twinmoe::gemm
