// What the parts of the sm80 kernel share: its variant, its arguments and its shared memory.
#pragma once

#include "gemm/sm80/arguments.h"
#include "gemm/stream_k.cuh"
#include "ptx/sm90.cuh"

namespace twinmoe::gemm::sm80 {

template <class T, Variant V>
struct Context : WarpTile<T, V> {
  using Base = WarpTile<T, V>;
  using typename Base::Codec;
  using typename Base::Vec;

  static constexpr int kThreads = Base::kWarps * kLanes;
  static constexpr bool kCompiled = ptx::kMayLackWgmma || V.compiled_for_hopper();

  // One k-tile of one panel.
  struct PanelStage {
    typename Base::AtomCodes codes;
    Vec scales[Codec::kScales == Scales::kNone ? 1 : kLanes];  // up to two groups of floats
    Vec zeros[Codec::kZeroPoints ? 8 : 1];
  };

  // One k-tile of every token, swizzled so that ldmatrix reads it without bank conflicts.
  struct Inputs {
    Vec vecs[Base::kTokens][8];

    __device__ Vec* at(unsigned token, unsigned vec) { return &vecs[token][vec ^ token % 8]; }
  };

  static constexpr int kInputsOffset = shared_bytes(V, 0);
  static_assert(kInputsOffset == kSchedulerBytes + kStages * Base::kPanels * sizeof(PanelStage));
  static_assert(shared_bytes(V, kStages) <= 99 << 10, "the limit on sm_89 and sm_120");

  const Arguments& arguments;

  __device__ explicit Context(const Arguments& given)
      : Base{given.projection, ptx::pinned_shared_memory(), uniform(threadIdx.x / kLanes)},
        arguments(given) {}

  __device__ PanelStage& weights(int stage, int panel_in_tile) const {
    PanelStage* stages = reinterpret_cast<PanelStage*>(this->shared + kSchedulerBytes);
    return stages[stage * Base::kPanels + panel_in_tile];
  }

  __device__ Inputs& inputs(int slot) const {
    return reinterpret_cast<Inputs*>(this->shared + kInputsOffset)[slot];
  }

  // The routing weights of a lane's two tokens, given those of an n8 fragment.
  __device__ Vector<float, 2> own_weights(const float* fragment) const {
    if (!this->projection.row_weights) return {1, 1};
    return {fragment[this->token(0)], fragment[this->token(0) + 1]};
  }
};

// Where a k-tile's weights and inputs lie in shared memory.
struct PipelineState {
  int stage = 0, slot = 0;

  __device__ void advance(const Arguments& arguments) {
    stage = stage + 1 == kStages ? 0 : stage + 1;
    slot = slot + 1 == arguments.input_slots ? 0 : slot + 1;
  }
};

}  // namespace twinmoe::gemm::sm80
