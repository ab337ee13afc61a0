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

// Walks down the panels of one tile. `thread` is one of `kLoadingThreads`. On Hopper these compete
// with the consumers for issue slots, so whatever can be is worked out once.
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
    inputs_ = gemm.input.values.as<char>() + thread % 8 * 16;
    inputs_left_ = matrix.rows - thread % 8 * 8;
    codes_ = reinterpret_cast<const char*>(matrix.atom<G.bits>(block.expert, 0, tile * G.atoms)) +
             thread * 16;
    atoms_ = matrix.atoms() - tile * G.atoms;

    const int group = tile * G.columns() >> matrix.group_shift;
    const int64_t line = matrix.matrix(block.expert) * matrix.panels() * matrix.groups + group;
    const int lines = min(max(G.columns() >> matrix.group_shift, 1), matrix.groups - group);
    const auto find = [&](const void* array, unsigned line_bytes) -> Lines {
      return {static_cast<const char*>(array) + line * line_bytes + thread * 16,
              matrix.groups * line_bytes, thread * 16 < lines * line_bytes};
    };
    scales_ = find(matrix.scales.data, kAtom * matrix.scales.element_bytes());
    zeros_ = find(matrix.zeros, kAtom);
  }

  // The next panel.
  __device__ __forceinline__ void load(char* stage) {
    if (atoms_ >= G.atoms) [[likely]] {
#pragma unroll
      for (int atom = 0; atom < G.atoms; ++atom) load_atom(stage, atom);
    } else {
#pragma unroll 1
      for (int atom = 0; atom < atoms_; ++atom) load_atom(stage, atom);
    }
    codes_ += unsigned(gemm_.matrix.atoms() * G.atom_bytes());
    if constexpr (Codec::kScales != Scales::kNone) load_lines(stage + G.scales(), scales_);
    if constexpr (Codec::kZeroPoints) load_lines(stage + G.zeros(), zeros_);
    load_inputs<1, kPasses>(stage);
    inputs_ += G.kRowBytes, inputs_left_ -= kAtom;
  }

 private:
  // The thread's 16 bytes of the tile's lines of scales or zero points.
  struct Lines {
    const char* source;
    unsigned panel_bytes;
    bool wanted;
  };

  __device__ __forceinline__ void load_atom(char* stage, int atom) const {
#pragma unroll
    for (int i = 0; i < kAtomPasses; ++i) {
      ptx::cp_async(
          stage + G.codes() + atom * G.atom_bytes() + swizzle<G.bits>(i * kThreads + thread_) * 16,
          codes_ + atom * G.atom_bytes() + i * kThreads * 16);
    }
  }

  __device__ __forceinline__ void load_lines(char* target, Lines& lines) const {
    ptx::cp_async_if(lines.wanted, target + thread_ * 16, lines.source);
    lines.source += lines.panel_bytes;
  }

  // Takes the fewest passes that cover the block, which repeat its last row. Inputs past the
  // matrix's last row become zeros.
  template <int Fewest, int Most>
  __device__ __forceinline__ void load_inputs(char* stage) const {
    if constexpr (constexpr int kMiddle = (Fewest + Most) / 2; Fewest < Most) {
      count_ <= kMiddle* kRowsPerPass ? load_inputs<Fewest, kMiddle>(stage)
                                      : load_inputs<kMiddle + 1, Most>(stage);
    } else {
      const unsigned token = thread_ / 8, vector = thread_ % 8;
      const unsigned stride = ptx::fresh(2 * gemm_.input.stride);  // or each row keeps a pointer
      char* const target = stage + token * G.kRowBytes + (vector ^ token % 8) * 16;
#pragma unroll
      for (int i = 0; i < Most; ++i) {
        ptx::cp_async_zfill_if(true, target + i * kRowsPerPass * G.kRowBytes,
                               inputs_ + uint64_t{rows_[i]} * stride, inputs_left_ > 0);
      }
    }
  }

  const BackwardGemm& gemm_;
  unsigned thread_;
  int count_, atoms_, inputs_left_;
  const char *inputs_, *codes_;
  Lines scales_, zeros_;
  unsigned rows_[kPasses];
};

// Fills the stage for LoRA's 16 ranks from `first` on.
template <Geometry G>
__device__ __forceinline__ void load_ranks(const BackwardGemm& gemm, RowBlock block, int tile,
                                           int first, unsigned thread, char* stage) {
  constexpr int kThreads = G.kLoadingThreads, kOctets = G.columns() / kOctet;
  static_assert(kMmaK * kOctets * 16 <= G.scales() - G.codes());
  const int column = first + thread % 2 * kOctet;
#pragma unroll 1
  for (unsigned token = thread / 2; token < block.count; token += kThreads / 2) {
    const uint64_t row = uint64_t{block.first + token} * unsigned(gemm.ranked.stride);
    ptx::cp_async_zfill_if(true, stage + token * G.kRowBytes + (thread % 2 ^ token % 8) * 16,
                           gemm.ranked.values.as<Bfloat16>() + row + column,
                           column < gemm.ranked.width);
  }
#pragma unroll 1
  for (unsigned index = thread; index < kMmaK * kOctets; index += kThreads) {
    const unsigned rank = index / kOctets, octet = index % kOctets;
    const char* const source =
        gemm.a.find<false>(block.expert, first + rank, (tile * kOctets + octet) * kOctet);
    ptx::cp_async_zfill_if(true, stage + G.codes() + (rank * kOctets + (octet ^ rank % 8)) * 16,
                           source, source);
  }
}

}  // namespace twinmoe::gemm::backward
