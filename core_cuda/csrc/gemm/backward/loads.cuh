// Fills a stage with cp.async, for both kernels. Unlike a bulk copy, that can swizzle the codes.
#pragma once

#include "gemm/backward/problem.h"
#include "ptx/memory.cuh"

namespace twinmoe::gemm::backward {

// Where a stage keeps one of an atom's 16-byte vectors. A warp reads the same lanes' vectors in all
// four m16 fragments at once, or with 8 bits the same rows in two 16 columns. Those would otherwise
// share their banks.
template <int Bits>
__device__ __forceinline__ unsigned swizzle(unsigned vector) {
  return vector ^ (Bits == 8 ? vector / 8 % 2 * 4 : vector / (Bits / 4 * kLanes) * 2);
}

// Walks down the panels of one tile. `thread` is one of `kLoadingThreads`.
//
// Rows and atoms past the end keep stale values, which reach only sums that are never stored.
template <class Codec, Geometry G>
class Loader {
  static constexpr int kThreads = Geometry::kLoadingThreads, kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = G.tokens / kRowsPerPass;
  static constexpr int kAtomPasses = G.atom_bytes() / 16 / kThreads;

 public:
  __device__ __forceinline__ Loader(const BackwardGemm& gemm, RowBlock block, int tile,
                                    unsigned thread)
      : gemm_(gemm), thread_(thread), count_(block.count) {
    const PackedMatrix& matrix = gemm.matrix;
    const int* const places = gemm.input.places;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = block.first + min(int(thread / 8) + i * kRowsPerPass, block.count - 1);
      rows_[i] = places ? places[row] : row;
    }
    const int first = tile * G.columns(), group = first >> matrix.group_shift;
    codes_ = reinterpret_cast<const char*>(matrix.atom<G.bits>(block.expert, 0, tile * G.atoms)) +
             thread * 16;
    atoms_ = matrix.atoms() - tile * G.atoms;
    line_ = matrix.matrix(block.expert) * matrix.panels() * matrix.groups + group;
    lines_ = min(max(G.columns() >> matrix.group_shift, 1), matrix.groups - group);
  }

  __device__ __forceinline__ void load(char* stage, unsigned panel) {
    const PackedMatrix& matrix = gemm_.matrix;
#pragma unroll
    for (int i = 0; i < G.atoms * kAtomPasses; ++i) {
      const unsigned own = i % kAtomPasses * kThreads + thread_;
      const unsigned vector = swizzle<G.bits>(own);
      ptx::cp_async_if(i / kAtomPasses < atoms_,
                       stage + G.codes() + i / kAtomPasses * G.atom_bytes() + vector * 16,
                       codes_ + i * kThreads * 16);
    }
    if constexpr (Codec::kScales != Scales::kNone)
      load_lines(stage + G.scales(), matrix.scales.data, kAtom * matrix.scales.element_bytes());
    if constexpr (Codec::kZeroPoints) load_lines(stage + G.zeros(), matrix.zeros, kAtom);
    codes_ += unsigned(matrix.atoms() * G.atom_bytes());
    line_ += matrix.groups;
    load_inputs(stage, panel);
  }

 private:
  __device__ __forceinline__ void load_lines(char* target, const void* lines,
                                             unsigned bytes) const {
    ptx::cp_async_if(thread_ * 16 < lines_ * bytes, target + thread_ * 16,
                     static_cast<const char*>(lines) + uint64_t{line_} * bytes + thread_ * 16);
  }

  // Inputs past the matrix's last row become zeros.
  __device__ __forceinline__ void load_inputs(char* stage, unsigned panel) const {
    const unsigned token = thread_ / 8, vector = thread_ % 8, first = panel * kAtom + vector * 8;
    const char* const source = gemm_.input.values.as<char>() + 2 * first;
    const unsigned stride = ptx::fresh(2 * gemm_.input.stride);  // or each row would take a pointer
    char* const target = stage + token * G.kRowBytes + (vector ^ token % 8) * 16;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (i % 2 == 0 && i * kRowsPerPass >= count_) break;
      ptx::cp_async_zfill_if(
          int(token) + i * kRowsPerPass < count_, target + i * kRowsPerPass * G.kRowBytes,
          source + uint64_t{rows_[i]} * stride, first < unsigned(gemm_.matrix.rows));
    }
  }

  const BackwardGemm& gemm_;
  unsigned thread_;
  int count_, atoms_;
  const char* codes_;
  unsigned line_, lines_;  // the first line of scales, and how many the tile has
  unsigned rows_[kPasses];
};

}  // namespace twinmoe::gemm::backward
