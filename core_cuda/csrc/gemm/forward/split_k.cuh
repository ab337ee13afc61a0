// Split-K for decode. Where tiles are few and K is long, one pipeline cannot draw an SM's share of
// the memory's bandwidth. So several take a tile's k-tiles in turn: the slices of a thread block,
// and then the thread blocks of a cluster. The first adds the others' accumulators, in a fixed
// order.
#pragma once

#include "gemm/forward/stage_weights.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx>
class SplitK {
 public:
  __device__ SplitK(const Ctx& context, typename Ctx::Acc& acc) : context_(context), acc_(acc) {}

  // Returns whether this pipeline now holds the tile's complete accumulators.
  __device__ __forceinline__ bool reduce(typename Ctx::AccScales& acc_scales) {
    if (context_.splits() == 1) return true;
#pragma unroll
    for (auto& frag_n : acc_) scale(frag_n[0], acc_scales);
    acc_scales = Ctx::ones();

    const int pipeline_bytes = context_.layout().pipeline_bytes;
    const int threads = context_.slices() * Ctx::kConsumerThreads;
    char* const partials = context_.shared + context_.layout().partials;
    if (context_.slice > 0) store(partials);
    ptx::named_barrier<kAllSlices>(threads);
#pragma unroll 1
    for (int slice = 1; context_.slice == 0 && slice < context_.slices(); ++slice)
      add(partials + slice * pipeline_bytes);
    ptx::named_barrier<kAllSlices>(threads);
    if (context_.slice == 0 && context_.clustered()) reduce_cluster(partials);
    return context_.split == 0;
  }

 private:
  using Fragment = Vector<float, 4>;

  // Through distributed shared memory. A cluster has only one tile, so its barrier serves once.
  __device__ __forceinline__ void reduce_cluster(char* partials) {
    const auto part_of = [&](int block) { return partials + (block - 1) * Ctx::kAccBytes; };
    if (blockIdx.y == 0) {
      ptx::receive(context_.cluster_barrier(), (gridDim.y - 1) * sizeof acc_);
#pragma unroll 1
      for (int block = 1; block < int(gridDim.y); ++block) add(part_of(block));
      return;
    }
#pragma unroll
    for (int frag_n = 0; frag_n < Ctx::kFragsN; ++frag_n) {
      ptx::send_to_first_block(&own(part_of(blockIdx.y), frag_n), acc_[frag_n][0].values,
                               context_.cluster_barrier());
    }
  }

  __device__ Fragment& own(char* part, int frag_n) const {
    return reinterpret_cast<Fragment*>(
        part)[frag_n * Ctx::kConsumerThreads + context_.warp * kLanes + context_.lane];
  }

  __device__ __forceinline__ void store(char* part) const {
#pragma unroll
    for (int frag_n = 0; frag_n < Ctx::kFragsN; ++frag_n)
      own(part, frag_n) = bit_cast<Fragment>(acc_[frag_n][0]);
  }

  __device__ __forceinline__ void add(char* part) {
#pragma unroll
    for (int frag_n = 0; frag_n < Ctx::kFragsN; ++frag_n) {
      const Fragment values = own(part, frag_n);
#pragma unroll
      for (int i = 0; i < 4; ++i) acc_[frag_n][0].values[i] += values[i];
    }
  }

  const Ctx& context_;
  typename Ctx::Acc& acc_;
};

}  // namespace twinmoe::gemm::forward
