// What the parts of the FP8 kernel share: its tensor maps, and its two rings in shared memory.
//
//   a stage   | tokens, swizzled | codes | scales | zero points |
//
// 4-bit codes lie there by panel and then atom, and FP8 codes by atom and then panel. The scales of
// those are `StageScales`.
#pragma once

#include "common/tensor_map.cuh"
#include "gemm/forward/context.cuh"
#include "tokens/fp8_operands.h"

namespace twinmoe::gemm::forward {

constexpr int kCodeRowBytes = 1024;  // the widest row of a box

struct Fp8Arguments : Arguments {
  gpu::TensorMap token_map, code_map, scale_map, zero_map;

  Fp8Arguments(const Arguments& planned, const Variant& variant) : Arguments(planned) {
    const PackedMatrix& matrix = projection.matrix;
    const auto tokens = Fp8Operands::of(projection.input, matrix.columns);
    token_map = gpu::map_tensor(
        projection.input, {tokens.columns / 4u, unsigned(projection.blocks.rows), 1, 1},
        tokens.rows.stride, {kLongGroup / 4, unsigned(Geometry(variant).box_rows), 1, 1}, true);
    const auto map = [&](const void* data, unsigned row_bytes, unsigned rows, unsigned box_bytes) {
      return gpu::map_tensor(
          data, {row_bytes / 4, rows, unsigned(matrix.panels()), unsigned(experts)}, row_bytes,
          {row_bytes / 4, box_bytes / row_bytes, unsigned(variant.tile.panels()), 1});
    };
    const unsigned atom_bytes = kAtom * kAtom * variant.bits() / 8;
    code_map = map(matrix.codes.data, kCodeRowBytes, matrix.atoms() * atom_bytes / kCodeRowBytes,
                   variant.tokens_on_m() ? atom_bytes : codes.bytes);
    if (!variant.tokens_on_m())
      scale_map = map(matrix.scales.data, line_bytes, matrix.groups, scales.bytes);
    if (variant.has_zero_points()) zero_map = map(matrix.zeros, kAtom, matrix.groups, zeros.bytes);
  }
};

// A place in the ring of stages, as offsets in shared memory. Main loops have no issue slots to
// spare for multiplying a stage's number.
struct StageCursor {
  unsigned stage, barrier = 0;
  int phase = 0;
};

template <class T, Variant V>
struct Fp8Context : Context<T, V> {
  using Base = Context<T, V>;

  static constexpr bool kTokensOnM = V.tokens_on_m();
  static constexpr int kBoxRows = Base::kGeometry.box_rows;
  static constexpr int kTileCodeBytes = Base::kPanels * Base::kCodeBytes;

  const Fp8Arguments& maps;
  const unsigned first_stage, stage_bytes, stages_end;
  const unsigned partner = ptx::fresh(blockIdx.y ^ 1);  // the cluster's other thread block

  __device__ explicit Fp8Context(const Fp8Arguments& given)
      : Base(given),
        maps(given),
        first_stage(uniform(given.layout.first_stage)),
        stage_bytes(uniform(given.layout.stage_bytes)),
        stages_end(
            uniform(given.layout.first_stage + given.layout.stages * given.layout.stage_bytes)) {}

  __device__ void advance(StageCursor& cursor) const {
    cursor.stage += stage_bytes, cursor.barrier += sizeof(ptx::Mbarrier);
    if (cursor.stage == stages_end) cursor = {first_stage, 0, cursor.phase ^ 1};
  }

  __device__ ptx::Mbarrier& full(StageCursor cursor) const {
    return *reinterpret_cast<ptx::Mbarrier*>(this->shared + cursor.barrier);
  }
  __device__ ptx::Mbarrier& empty(StageCursor cursor) const { return (&full(cursor))[kMaxStages]; }

  __device__ void await(StageCursor cursor) const { ptx::wait(full(cursor), cursor.phase); }

  // The cluster's other thread block also loads into this stage.
  __device__ void release(StageCursor cursor) const {
    ptx::arrive(empty(cursor));
    ptx::arrive_remotely_if(this->lane == 0, empty(cursor), partner);
  }

  __device__ char* at(StageCursor cursor, unsigned offset = 0) const {
    return this->shared + (cursor.stage + offset);
  }
  __device__ uint32_t descriptor(StageCursor cursor) const {
    return ptx::wgmma_descriptor(this->shared) + cursor.stage / 16;
  }

  // Offsets in a stage.
  __device__ unsigned codes() const {
    return kTokensOnM ? Base::kTokens * kLongGroup : this->layout().panels;
  }
  __device__ unsigned scales() const { return codes() + kTileCodeBytes; }
  __device__ unsigned zeros() const { return scales() + Base::kPanels * maps.scales.bytes; }

  // The work items have the barriers of the last stages, which the plan leaves free.
  __device__ ptx::Mbarrier& item_full(int index) const { return Base::full(kMaxFp8Stages + index); }
  __device__ ptx::Mbarrier& item_empty(int index) const {
    return Base::empty(kMaxFp8Stages + index);
  }

  // Calls `body` with each work item, and then releases it.
  template <class Body>
  __device__ __forceinline__ void for_each_item(Body body) const {
    for (PipelineState state;; state.advance(kFp8Items)) {
      ptx::wait(item_full(state.stage), state.phase);
      WorkItem& item = this->work_item(state.stage);
      const RowBlock block{uniform(item.block.expert), uniform(item.block.first),
                           uniform(item.block.count)};
      if (block.count == 0) return;
      body(item, block, uniform(item.tile_m));
      ptx::arrive(item_empty(state.stage));
    }
  }

  __device__ OutputTerms& output_terms(WorkItem& item) const {
    return *reinterpret_cast<OutputTerms*>(item.row_weights() + Base::kTokens);
  }

  // The first scale of one of the input rows.
  __device__ const float* token_scales(int row) const {
    return &Fp8Operands::of(this->projection.input, this->matrix().columns).scale(row, 0);
  }

  // For gemm/epilogue.cuh: two tokens' routing weights times their scales.
  __device__ Vector<float, 2> own_weights(const float* fragment) const {
    const auto weights = Base::own_weights(fragment),
               scales = Base::own_weights(fragment + Base::kTokens);
    return {weights[0] * scales[0], weights[1] * scales[1]};
  }
};

}  // namespace twinmoe::gemm::forward
