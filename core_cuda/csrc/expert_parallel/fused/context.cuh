// What the parts of the fused kernel share.
#pragma once

#include "expert_parallel/fused/arguments.h"
#include "expert_parallel/handshake.h"
#include "expert_parallel/machines.cuh"
#include "gemm/forward/context.cuh"
#include "ptx/system.cuh"

namespace twinmoe::fused {

// A worker is one pipeline of the GEMM, here without split-K.
template <class T, gemm::Variant V>
struct Context : forward::Context<T, V> {
  using Gemm = forward::Context<T, V>;
  using Item = TaskItem<V.tile.tokens>;
  static_assert(sizeof(Item) == task_item_bytes(V.tile.tokens));

  static constexpr int kWorkersPerSm = V.tile.blocks_per_sm;
  static constexpr int kPrologueRows = prologue_rows(V.tile);

  const Arguments& fused;

  __device__ explicit Context(const Arguments& given)
      : Context(given, uniform(threadIdx.x / kLanes),
                Gemm::kDecode ? uniform(threadIdx.x / Gemm::kThreads) : 0) {}

  // The same worker, at one of the GEMMs.
  __device__ Context(const Context& worker, int gemm)
      : Gemm(worker.fused.gemms[gemm], worker.layout(), worker.shared, worker.warp, 0),
        fused(worker.fused) {}

  static constexpr int split = 0;
  __device__ int splits() const { return 1; }
  __device__ const FusedProblem& problem() const { return fused.problem; }
  __device__ Item& task(int index) const { return reinterpret_cast<Item&>(this->work_item(index)); }

 private:
  __device__ Context(const Arguments& given, int warp_in_block, int worker)
      : Gemm(given.gemms[0], given.layout,
             ptx::pinned_shared_memory() + worker * given.layout.pipeline_bytes,
             warp_in_block - worker * (Gemm::kThreads / kLanes), 0),
        fused(given) {}
};

}  // namespace twinmoe::fused
