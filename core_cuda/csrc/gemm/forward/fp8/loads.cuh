// The producer warps that fill the stages.
#pragma once

#include "gemm/forward/fp8/context.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx>
class Fp8Loader {
 public:
  __device__ explicit Fp8Loader(const Ctx& context)
      : context_(context), maps_(context.maps), cursor_{context.first_stage} {}

  __device__ __forceinline__ void run(int job) {
    if (job == 0) {
      context_.for_each_item([&](WorkItem& item, RowBlock block, int tile_m) TWINMOE_INLINED {
        if constexpr (Ctx::kTokensOnM) {
          load_both(block, tile_m, uniform(item.shares_weights));
        } else {
          load_weights(block, tile_m);
        }
      });
      // The thread block must outlive its partner's last arrivals on its barriers.
      for (int stage = 0; stage < context_.layout().stages; ++stage, context_.advance(cursor_))
        acquire();
      return;
    }
    context_.for_each_item([&](WorkItem&, RowBlock block, int tile_m) TWINMOE_INLINED {
      if constexpr (Ctx::kTokensOnM) {
        const Dtype dtype = context_.matrix().scales.dtype;
        dtype == Dtype::kFloat32   ? write_scales<float>(block, tile_m, job - 1)
        : dtype == Dtype::kFloat16 ? write_scales<Float16>(block, tile_m, job - 1)
                                   : write_scales<Bfloat16>(block, tile_m, job - 1);
      } else {
        load_tokens(block, job - 1);
      }
    });
  }

 private:
  static constexpr int kBoxBytes = Ctx::kBoxRows * kLongGroup;
  static constexpr int kCodeRows = Ctx::kCodeBytes / kCodeRowBytes;  // in a k-tile

  // The opposite phase passes at once while a stage has never been used.
  __device__ __forceinline__ void acquire() const {
    ptx::wait(context_.empty(cursor_), cursor_.phase ^ 1);
  }

  // Calls `load` in one lane, once the k-tile's stage is free.
  template <class Load>
  __device__ __forceinline__ void for_each_k_tile(Load load, bool fence = false) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < maps_.k_tiles; ++k_tile, context_.advance(cursor_)) {
      acquire();
      if (fence) ptx::fence_proxy_async();
      if (ptx::elect_one()) load(k_tile);
    }
  }

  // Rows past the block's end reach only accumulators that are never stored.
  __device__ __forceinline__ void load_token_box(RowBlock block, int box, int k_tile,
                                                 bool shared) const {
    ptx::tma_load_box(context_.at(cursor_, box * kBoxBytes), &maps_.token_map,
                      {k_tile * kLongGroup / 4, block.first + box * Ctx::kBoxRows, 0, 0},
                      context_.full(cursor_), kEvictNormally, shared);
  }

  __device__ __forceinline__ void load_weight_box(RowBlock block, int tile_m,
                                                  const gpu::TensorMap& map, int row,
                                                  unsigned offset, bool shared = false) const {
    // A full block is the sign of an expert with many, which should find these weights in L2.
    const uint64_t policy =
        block.count == maps_.full_block_rows ? kEvictNormally : maps_.cache_policy;
    ptx::tma_load_box(context_.at(cursor_, offset), &map,
                      {0, row, context_.first_panel(tile_m), block.expert}, context_.full(cursor_),
                      policy, shared);
  }

  // For FP8 weights. They and the tokens are two boxes each. Of those that the cluster shares, each
  // thread block loads one.
  __device__ __forceinline__ void load_both(RowBlock block, int tile_m, bool shares_weights) {
    const int boxes = ceil_div(unsigned(block.count), Ctx::kBoxRows);
    for_each_k_tile([&](int k_tile) TWINMOE_INLINED {
      ptx::arrive_expect_tx(context_.full(cursor_), Ctx::kTileCodeBytes + boxes * kBoxBytes);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const bool own = !ptx::kClustersCooperate || box == int(blockIdx.y);
        if (box < boxes && (own || shares_weights))
          load_token_box(block, box, k_tile, !shares_weights);
        if (own || !shares_weights) {
          load_weight_box(block, tile_m, maps_.code_map, k_tile * kCodeRows + box * kCodeRows / 2,
                          context_.codes() + box * Ctx::kTileCodeBytes / 2, shares_weights);
        }
      }
    });
  }

  // For 4-bit weights, as is the next.
  __device__ __forceinline__ void load_weights(RowBlock block, int tile_m) {
    const auto load = [&](int k_tile) TWINMOE_INLINED {
      const int line = k_tile * kLongGroup >> context_.matrix().group_shift;
      ptx::arrive_expect_tx(context_.full(cursor_), Ctx::kPanels * maps_.panel_bytes);
      load_weight_box(block, tile_m, maps_.code_map, k_tile * kCodeRows, context_.codes());
      load_weight_box(block, tile_m, maps_.scale_map, line, context_.scales());
      if (Ctx::Codec::kZeroPoints)
        load_weight_box(block, tile_m, maps_.zero_map, line, context_.zeros());
    };
    // Consumers read these with ordinary loads; see `PipelineWriter::acquire_stage`.
    for_each_k_tile(load, /*fence=*/true);
  }

  // The boxes are dealt out to the cluster's thread blocks, and then to their two warps.
  __device__ __forceinline__ void load_tokens(RowBlock block, int warp) {
    constexpr int kSharers = ptx::kClustersCooperate ? kFp8Cluster : 1, kStep = 2 * kSharers;
    const int first = warp * kSharers + blockIdx.y % kSharers,
              boxes = ceil_div(unsigned(block.count), Ctx::kBoxRows);
    unsigned bytes = 0;  // that this warp and its partner load
#pragma unroll
    for (int i = 0; i < kSharers; ++i)
      bytes += unsigned(boxes + kStep - 1 - warp * kSharers - i) / kStep * kBoxBytes;
    for_each_k_tile([&](int k_tile) TWINMOE_INLINED {
      ptx::arrive_expect_tx(context_.full(cursor_), bytes);
#pragma unroll
      for (int i = 0; i < Ctx::kTokens / Ctx::kBoxRows; i += kStep) {
        if (first + i >= boxes) break;
        load_token_box(block, first + i, k_tile, true);
      }
    });
  }

  // For one half of the tile. A lane takes four outputs and two tokens, a k-tile ahead.
  template <class Scale>
  __device__ __forceinline__ void write_scales(RowBlock block, int tile_m, int half) {
    using Words = Vector<uint32_t, sizeof(Scale)>;
    const PackedMatrix& matrix = context_.matrix();
    const unsigned lane = context_.lane;
    const int panel =
        min(context_.first_panel(tile_m) + 2 * half + int(lane / 16), matrix.panels() - 1);
    const Scale* const first = matrix.scales.template as<Scale>() +
                               matrix.scale_index(block.expert, panel * kAtom + lane % 16 * 4, 0);
    // The epilogue applies the scale of a whole row.
    const bool by_block = matrix.groups > 1;
    if (lane % 16 == 0) ptx::tma_prefetch(first, matrix.groups * kAtom * sizeof(Scale));
    Words next = *reinterpret_cast<const Words*>(first);
    const auto token_scales = [&](int which) {
      const int token = (half * 4 + lane / 8) * kMmaM + lane % 8 + 8 * which;
      return context_.token_scales(block.first + min(token, block.count - 1));
    };
    const float* const tokens[] = {token_scales(0), token_scales(1)};
    Vector<float, 2> next_by_token{*tokens[0], *tokens[1]};
#pragma unroll 1
    for (int k_tile = 1; k_tile <= maps_.k_tiles; ++k_tile, context_.advance(cursor_)) {
      Vector<float, 4> own;
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] = by_block ? widen_from<Scale>(next.at, i) : 1;
      const Vector<float, 2> by_token = next_by_token;
      if (k_tile < maps_.k_tiles) {
        next = *reinterpret_cast<const Words*>(
            first + unsigned(k_tile * kLongGroup >> matrix.group_shift) * kAtom);
        if (context_.projection.span_scales) next_by_token = {tokens[0][k_tile], tokens[1][k_tile]};
      }
      const float even = __shfl_sync(kWholeWarp, own[0], 0),
                  odd = __shfl_sync(kWholeWarp, own[1], 0);
      const bool vary = __ballot_sync(
          kWholeWarp, (own[0] != even) | (own[1] != odd) | (own[2] != even) | (own[3] != odd));
      acquire();
      StageScales& scales =
          reinterpret_cast<StageScales*>(context_.at(cursor_, context_.scales()))[half];
      scales.by_token[lane] = by_token;
      if (vary) scales.by_output[lane] = own;
      if (lane == 0) scales.shared = {{vary ? 1 : even, vary ? 1 : odd}, vary};
      ptx::arrive(context_.full(cursor_));
    }
  }

  const Ctx& context_;
  const Fp8Arguments& maps_;
  StageCursor cursor_;
};

}  // namespace twinmoe::gemm::forward
