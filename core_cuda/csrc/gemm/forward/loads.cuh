// The loads of one k-tile into a stage. The producers compete with the consumers for the SM's issue
// slots, so whatever can be is worked out once for each tile.
#pragma once

#include "gemm/forward/act_order.cuh"
#include "gemm/forward/zero_points.cuh"

namespace twinmoe::gemm::forward {

// Pads a partial k-tile. Stale bytes could read as NaN, which even inputs of zero would pass on.
// It can lack three 4-bit atoms at most.
alignas(16) static __device__ const char kZeros[6 << 10] = {};

// Each producer warp loads one panel by TMA. A panel's k-tile is contiguous, so that needs no
// tensor map: one plain bulk copy for the codes, one for the scales and one for the zero points.
// Without TMA the warp's lanes copy them, and `cp_async_arrive` after the inputs covers that too.
template <class Ctx>
class WeightLoader {
 public:
  __device__ WeightLoader(const Ctx& context, RowBlock block, int tile_m) : context_(context) {
    const PackedMatrix& matrix = context.matrix();
    // Past the matrix's end it loads the last panel again, and the epilogue stores nothing.
    const int panel = min(tile_m * Ctx::kPanels + panel_in_tile(), matrix.panels() - 1);
    const unsigned before = matrix.matrix(block.expert) * matrix.panels() + panel;
    codes_ = matrix.codes.template as<char>() + uint64_t{before} * panel_bytes();
    line_ = before * matrix.groups;
    // A full block is the sign of an expert with many, which should find these weights in L2.
    // Decode gains nothing by that.
    read_again_ = !Ctx::kDecode && block.count == context.arguments.full_block_rows;
  }

  __device__ __forceinline__ void load(unsigned k_tile, int stage) const {
    if (!ptx::has_tma()) return load_by_lanes(k_tile, stage, false);
    if (!ptx::elect_one()) return;
    const Arguments& arguments = context_.arguments;
    ptx::Mbarrier& full = context_.full(stage);
    if (spare()) return ptx::arrive(full);
    ptx::arrive_expect_tx(full, arguments.panel_bytes);
    for_each_array(k_tile, stage, [&](char* target, const void* source, const LoadSize& size) {
      ptx::tma_load(target, source, size.bytes, full,
                    read_again_ ? kEvictNormally : arguments.cache_policy);
    });
  }

  // For the k-tile in which K ends.
  __device__ __forceinline__ void load_partial(unsigned k_tile, int stage) const {
    static_assert((Ctx::kAtoms - 1) * sizeof(typename Ctx::AtomCodes) <= sizeof kZeros);
    if (!ptx::has_tma()) return load_by_lanes(k_tile, stage, true);
    if (!ptx::elect_one()) return;
    ptx::Mbarrier& full = context_.full(stage);
    if (spare()) return ptx::arrive(full);
    ptx::arrive_expect_tx(full, context_.arguments.panel_bytes);
    for_each_array(k_tile, stage, [&](char* target, const void* source, const LoadSize& size) {
      ptx::tma_load(target, source, size.last_bytes, full, kEvictNormally);
      if (size.last_bytes == size.bytes) return;
      ptx::tma_load(target + size.last_bytes, kZeros, size.bytes - size.last_bytes, full,
                    kEvictNormally);
    });
  }

  // Brings the panel's start into L2, for a tile that has to wait for its inputs.
  __device__ __forceinline__ void prefetch() const {
    const unsigned bytes = panel_bytes();
    if (ptx::elect_one()) ptx::tma_prefetch(codes_, min(bytes, 32u << 10));
  }

 private:
  using Codec = typename Ctx::Codec;

  __device__ int panel_in_tile() const { return unsigned(context_.warp) % Ctx::kPanels; }
  // A producer warpgroup may have more warps than the tile has panels.
  __device__ bool spare() const {
    return Ctx::kProducerWarps > Ctx::kPanels && context_.warp >= Ctx::kWarps + Ctx::kPanels;
  }
  __device__ size_t panel_bytes() const {
    return context_.matrix().atoms() * sizeof(typename Ctx::AtomCodes);
  }

  __device__ __forceinline__ void load_by_lanes(unsigned k_tile, int stage, bool partial) const {
    constexpr unsigned kStride = 16 * kLanes;
    const unsigned own = 16 * context_.lane;
    if (context_.lane == 0) ptx::arrive(context_.full(stage));
    for_each_array(k_tile, stage, [&](char* target, const void* source, const LoadSize& size) {
      const char* const bytes = static_cast<const char*>(source);
      if (!partial && &size == &context_.arguments.codes) {
#pragma unroll
        for (unsigned at = 0; at < Ctx::kCodeBytes; at += kStride)
          ptx::cp_async(target + own + at, bytes + own + at);
        return;
      }
#pragma unroll 1
      for (unsigned at = own; at < size.bytes; at += kStride) {
        const bool present = !partial || at < size.last_bytes;
        ptx::cp_async_zfill_if(true, target + at, bytes + (present ? at : 0), present);
      }
    });
  }

  template <class Load>
  __device__ __forceinline__ void for_each_array(unsigned k_tile, int stage, Load load) const {
    const Arguments& arguments = context_.arguments;
    const PackedMatrix& matrix = context_.matrix();
    char* const target = context_.weights(stage, panel_in_tile());
    const unsigned line = line_ + (k_tile * Ctx::kAtoms * kAtom >> matrix.group_shift);
    load(target, codes_ + uint64_t{k_tile} * Ctx::kCodeBytes, arguments.codes);
    if constexpr (Codec::kScales != Scales::kNone) {
      load(target + Ctx::kCodeBytes,
           matrix.scales.template as<char>() + uint64_t{line} * arguments.line_bytes,
           arguments.scales);
    }
    if constexpr (Codec::kZeroPoints)
      load(target + arguments.zero_lines[0], matrix.zeros + uint64_t{line} * kAtom,
           arguments.zeros);
  }

  const Ctx& context_;
  const char* codes_;
  unsigned line_;  // the panel's first line of scales; 32 bits reach past any GPU's memory
  bool read_again_;
};

// Gathers a block's tokens with cp.async, which TMA cannot do for scattered rows. Eight threads
// take 128 bytes of a row, so the producers cover `kRowsPerPass` rows in one pass. The rows'
// indices stay in registers for a whole run of tiles.
template <class Ctx>
class InputLoader {
 public:
  static constexpr int kRowsPerPass = Ctx::kProducerThreads / 8,
                       kMaxPasses = Ctx::kTokens / kRowsPerPass;

  template <class Blocks>
  __device__ __forceinline__ InputLoader(const Ctx& context, const Blocks& blocks, RowBlock block)
      : context_(context), expert_(block.expert), sums_(blocks, block) {
#pragma unroll
    for (int i = 0; i < kMaxPasses; ++i)
      rows_[i] = token(i) < unsigned(block.count) ? blocks.input_row(block, token(i)) : -1;
  }

  // Takes the fewest passes that cover the block's `count` rows. Later rows keep stale values,
  // which reach only accumulators that are never stored.
  __device__ __forceinline__ void load(unsigned k_tile, int stage, int count) const {
    if (context_.gathers()) return load_act_order(context_, expert_, k_tile, stage);
    load_passes<kMaxPasses>(k_tile, stage, count);
    sums_.load(context_, k_tile, stage);
  }

 private:
  // With their number as a constant, only the last pass has to test its rows.
  template <int Passes>
  __device__ __forceinline__ void load_passes(unsigned k_tile, int stage, int count) const {
    if constexpr (Passes > 1) {
      if (count <= (Passes - 1) * kRowsPerPass)
        return load_passes<Passes - 1>(k_tile, stage, count);
    }
    const unsigned vec = threadIdx.x % 8, columns = context_.matrix().columns;
    const unsigned first = k_tile * Ctx::kAtoms * kAtom;
    const unsigned column = first + vec * 8;
    const char* const input = static_cast<const char*>(context_.projection.input);
    const char* const source = input + 2 * column;
    const unsigned stride = ptx::fresh(2 * columns);
    const auto swizzled = [&](unsigned token) {
      return ptx::pinned_shared(context_.inputs(stage) + token / kMmaN * Ctx::kFragNBytes +
                                token % kMmaN * 128 + (vec ^ token % kMmaN) * 16);
    };
#pragma unroll
    for (int i = 0; i < Passes; ++i) {
      // Rows that are whole n8 fragments apart differ by a constant, which needs no register.
      char* const target = swizzled(token(i % ceil_div(kMmaN, kRowsPerPass))) +
                           i * kRowsPerPass / kMmaN * Ctx::kFragNBytes;
      const char* const row = source + uint64_t{unsigned(rows_[i])} * stride;
      const bool present = i < Passes - 1 || rows_[i] >= 0;
      // Only the 256x96 tile has stages whose rows, 72, end inside a pass.
      const bool in_stage = !(Ctx::kKBlocks > 1 && Ctx::kFolded) || i < Passes - 1 ||
                            token(i) < unsigned(context_.projection.blocks.shape.capacity);
#pragma unroll
      for (int atom = 0; atom < Ctx::kSwizzleAtoms; ++atom) {
        ptx::cp_async_zfill_if(in_stage, target + atom * Ctx::kSwizzleAtomBytes,
                               row + 2 * atom * kAtom, present && column + atom * kAtom < columns);
      }
    }
  }

  static __device__ unsigned token(int pass) {
    return Ctx::producer_thread() / 8 + pass * kRowsPerPass;
  }

  const Ctx& context_;
  int expert_;
  SumLoader<Ctx> sums_;
  int rows_[kMaxPasses];
};

}  // namespace twinmoe::gemm::forward
