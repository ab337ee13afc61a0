// For a lone token, down's GEMM also does the combine, which saves a launch. A cluster takes one
// panel, and its thread blocks take the token's experts in turn. They send their rows to the first,
// through distributed shared memory. That sums them as tokens/combine.cuh does, to the bit.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/forward/context.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx>
class ClusterCombine {
 public:
  __device__ explicit ClusterCombine(const Ctx& context)
      : context_(context), sum_(context.arguments.sum) {}

  // Once the previous kernel has finished. The main loop hides these loads.
  __device__ __forceinline__ void read_ahead() {
    if (context_.lane < sum_.top_k) own_row_ = sum_.slot_rows[context_.lane];
    if (sum_.addend && column() < sum_.hidden)
      addend_ = static_cast<const Pair*>(sum_.addend)[column() / 2];
  }

  // In place of the epilogue.
  __device__ __forceinline__ void send(RowBlock block, EpilogueInputs inputs,
                                       const typename Ctx::Acc& acc,
                                       typename Ctx::AccScales acc_scales) const {
    const unsigned output = context_.output_in_panel();
    const int first = blockIdx.x * kAtom + output;
    if (first < sum_.hidden && context_.token(0) == 0) {
      const Epilogue<Ctx> epilogue(context_, block, first, inputs, acc, acc_scales);
      ptx::send_to_first_block(&rows()[block.first][output / 2], epilogue.first_token(),
                               context_.cluster_barrier());
    }
    __syncwarp();  // or ptxas no longer knows that warps stay converged
  }

  // After the last `send`. Slots without an expert have no row, and the others' are in slot order.
  __device__ __forceinline__ void sum() const {
    if (blockIdx.y > 0) return;
    const int count = __popc(__ballot_sync(kWholeWarp, own_row_ >= 0));
    const int row_bytes = min(kAtom, sum_.hidden - int(blockIdx.x) * kAtom) * sizeof(T);
    ptx::receive(context_.cluster_barrier(), threadIdx.x == 0 ? count * row_bytes : 0);
    if (context_.warp > 0 || column() >= sum_.hidden) return;
    float sums[2] = {};
    const auto add = [&](Pair pair) {
      sums[0] += widen_from<T>(&pair, 0), sums[1] += widen_from<T>(&pair, 1);
    };
#pragma unroll 1
    for (int first = 0; first < count; first += kRowsAtOnce) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i)
        add(i < count - first ? rows()[first + i][context_.lane] : 0);
    }
    add(addend_);
    store_narrowed(static_cast<T*>(sum_.y) + column(), sums);
  }

 private:
  using T = typename Ctx::T;
  using Pair = uint32_t;  // of outputs
  using Row = Pair[kAtom / 2];
  static constexpr int kRowsAtOnce = 8;

  __device__ int column() const { return blockIdx.x * kAtom + 2 * context_.lane; }

  __device__ Row* rows() const {
    return reinterpret_cast<Row*>(context_.shared + context_.layout().partials);
  }

  const Ctx& context_;
  const TokenSum& sum_;
  int own_row_ = -1;  // of the lane's slot
  Pair addend_ = 0;
};

}  // namespace twinmoe::gemm::forward
