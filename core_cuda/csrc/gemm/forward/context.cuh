// What the parts of the kernel share: its variant, its arguments and its shared memory.
#pragma once

#include "gemm/forward/arguments.h"
#include "gemm/warp_tile.cuh"
#include "ptx/sm90.cuh"

namespace twinmoe::gemm::forward {

// For `ptx::named_barrier`; 0 is that of `__syncthreads`.
enum NamedBarrier { kAllSlices = 1, kConsumers, kProducers };

// A warp's place in the ring of stages.
struct PipelineState {
  int stage = 0;
  int phase = 0;  // flips each time `stage` wraps, as the mbarriers' own phases do

  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// How group scales reach the accumulators. To promote is to sum a group in spare accumulators, and
// then scale and add those. Tiles that use the same method give the same bits. Prefill with
// mma.sync does as four warpgroups do.
//
//                                        decode              four warpgroups   two warpgroups
//   NVFP4, MXFP4 in bfloat16, folded     in the weights      in the weights    in the weights
//   other groups of 32 or 64             promote             promote           rescale
//   groups of 128 or more                promote; rescale    rescale           rescale
//                                        if batch-invariant
enum class Scaling {
  kInWeights,  // or there are no scales
  kShortPromote,
  kShortRescale,  // see rescale.cuh
  kLongPromote,   // has less latency than rescaling
  kLongRescale,
};

// The k16 fragments that a method treats as sharing a scale and a zero point.
constexpr int frags_per_scale(Scaling how) {
  return (how < Scaling::kLongPromote ? 32 : kLongGroup) / kMmaK;
}

using OutputScales = Vector<float, 2>;  // for a lane's two outputs of an m16 fragment

// One for each pipeline. `warp` counts within the pipeline.
template <class T, Variant V>
struct Context : WarpTile<T, V> {
  using Base = WarpTile<T, V>;
  using typename Base::Codec;

  static constexpr Geometry kGeometry{V};
  static constexpr int kThreads = kGeometry.threads;
  static constexpr int kConsumerThreads = Base::kWarps * kLanes;
  static constexpr int kProducerWarps = kGeometry.producer_warps;
  static constexpr int kProducerThreads = kProducerWarps * kLanes;
  static constexpr int kAtoms = kGeometry.atoms;
  static constexpr int kKBlocks = V.tile.k_blocks, kKBlockAtoms = kAtoms / kKBlocks;
  static constexpr int kCodeBytes = kGeometry.code_bytes;
  static constexpr int kSwizzleAtoms = kGeometry.swizzle_atoms;
  static constexpr int kSwizzleAtomBytes = Geometry::kSwizzleAtomBytes;
  static constexpr int kFragNBytes = kGeometry.frag_n_bytes;
  static constexpr int kAccBytes = kGeometry.acc_bytes;

  static constexpr Groups kGroups = V.groups;
  static constexpr bool kWgmma = V.uses_wgmma();
  static constexpr bool kTwoWarpgroups = kWgmma && Base::kWarps == 8;  // of consumers
  // Each GPU's code holds only the kernels that its plans can name.
  static constexpr bool kCompiled =
      V.kernel != Kernel::kMma ? ptx::kHasWgmma
                               : ptx::kMayLackWgmma || Base::kDecode || !suits_wgmma(V.weights);
  static constexpr bool kTakesGroupSums = V.takes_group_sums();
  static constexpr bool kSortsSlots = V.tile == kTile64x8;
  static constexpr bool kMayGather = kSortsSlots && kIsInteger<Codec>;

  const Arguments& arguments;
  const SharedLayout& shared_layout;
  const int slice, split;  // the pipeline's number in its thread block, and in its cluster

  __device__ explicit Context(const Arguments& given)
      : Context(given, uniform(threadIdx.x / kLanes),
                Base::kDecode ? uniform(threadIdx.x / kThreads) : 0) {}

  __device__ Context(const Arguments& given, int warp_in_block, int own_slice)
      : Context(given, given.layout,
                ptx::pinned_shared_memory() + own_slice * given.layout.pipeline_bytes,
                warp_in_block - own_slice * (kThreads / kLanes), own_slice) {}

  __device__ Context(const Arguments& given, const SharedLayout& layout, char* own_shared,
                     int own_warp, int own_slice)
      : Base{given.projection, own_shared, own_warp},
        arguments(given),
        shared_layout(layout),
        slice(own_slice),
        split(Base::kDecode && !combines() ? blockIdx.y * given.slices + own_slice : 0) {}

  __device__ bool gathers() const { return kMayGather && arguments.projection.gathers; }
  __device__ bool combines() const {
    return kSortsSlots && ptx::has_clusters() && arguments.combines;
  }
  __device__ const SharedLayout& layout() const { return shared_layout; }

  static __device__ bool clustered() {
    return Base::kDecode && ptx::has_clusters() && gridDim.y > 1;
  }
  __device__ int slices() const { return Base::kDecode ? arguments.slices : 1; }
  __device__ int splits() const { return Base::kDecode ? arguments.splits : 1; }
  static __device__ unsigned producer_thread() { return threadIdx.x % kProducerThreads; }

  // A phase of `full` ends when a stage's loads have landed, and one of `empty` when every consumer
  // has released it.
  __device__ ptx::Mbarrier& full(int stage) const {
    return reinterpret_cast<ptx::Mbarrier*>(this->shared)[stage];
  }
  __device__ ptx::Mbarrier& empty(int stage) const { return full(kMaxStages + stage); }

  __device__ void release_stage(int stage) const { ptx::arrive(empty(stage)); }

  // Ends its phase when the cluster's other thread blocks have sent their parts.
  __device__ ptx::Mbarrier& cluster_barrier() const {
    return *reinterpret_cast<ptx::Mbarrier*>(this->shared + layout().cluster_barrier);
  }

  // The producer leads by at most one tile for each stage, and the consumers still read the item of
  // the tile in their epilogue. So the ring has one item more than there are stages.
  __device__ WorkItem& work_item(int index) const {
    return *reinterpret_cast<WorkItem*>(this->shared + SharedLayout::kWorkItems +
                                        index * layout().work_item_bytes);
  }
  __device__ int next_item(int index) const { return index == layout().stages ? 0 : index + 1; }

  // The routing weights of a lane's two tokens, given those of an n8 fragment.
  __device__ Vector<float, 2> own_weights(const float* fragment) const {
    return *reinterpret_cast<const Vector<float, 2>*>(fragment + this->token(0));
  }

  __device__ char* inputs(int stage) const {
    return this->shared + layout().first_stage + stage * layout().stage_bytes;
  }
  __device__ char* weights(int stage, int panel_in_tile) const {
    return inputs(stage) + layout().panels + panel_in_tile * int(arguments.panel_bytes);
  }
};

// NVFP4's, by the first four of a producer's threads.
template <class Ctx>
__device__ __forceinline__ void copy_global_scales(const Ctx& context, WorkItem& item, int expert,
                                                   unsigned thread) {
  if (std::is_same_v<typename Ctx::Codec, Nvfp4> && thread < 4) {
    const float* scales = context.matrix().global_scales_of(expert);
    ptx::cp_async_value(&item.global_scales[thread / 2][thread % 2],
                        scales + thread / 2 * kAtom + thread % 2);
  }
}

// Whether the kernel belongs to a pass without blocks, and must then return.
__device__ __forceinline__ bool leaves_idle(const Arguments& arguments) {
  if (!arguments.may_be_idle || arguments.projection.blocks.count() > 0) return false;
  ptx::pdl_trigger();
  if (blockIdx.x == 0) ptx::pdl_wait();  // every kernel must; see common/pdl.h
  return true;
}

}  // namespace twinmoe::gemm::forward
