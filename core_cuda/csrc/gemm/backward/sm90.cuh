// The backward GEMM for Hopper: persistent and warp-specialized, like the forward one. A producer
// warpgroup fills a ring of stages, straight on across tiles. Two or three consumer warpgroups
// dequantize into registers, which wgmma takes as its A operand.
#pragma once

#include "gemm/backward/warp_tile.cuh"
#include "ptx/sm90.cuh"

namespace twinmoe::gemm::backward {

template <class Codec, bool Bfloat16Scales, bool FewRows>
class Sm90Pipeline {
  static constexpr Geometry G = sm90_geometry(Codec::kBits, FewRows);
  static constexpr int kStages = sm90_stages(G);

  using Own = WarpTile<Codec, G, Bfloat16Scales>;

 public:
  static constexpr int kConsumerThreads = G.warps() * kLanes;
  static constexpr int kThreads = kConsumerThreads + G.kLoadingThreads;

  __device__ explicit Sm90Pipeline(const BackwardGemm& gemm) : gemm_(gemm) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kStages) {
      ptx::mbarrier_init(full(threadIdx.x), G.kLoadingThreads);
      ptx::mbarrier_init(empty(threadIdx.x), kConsumerThreads);
    }
    __syncthreads();
    ptx::pdl_wait_and_trigger();
    const int warp = uniform(threadIdx.x / kLanes);
    // Of 384 x 168 registers, or of 512 x 128.
    if (warp < G.warps()) {
      ptx::setmaxnreg_inc<FewRows ? 160 : 232>();
      for_each_tile</*Consumes=*/true>(warp);
    } else {
      ptx::setmaxnreg_dec<FewRows ? 32 : 40>();
      for_each_tile</*Consumes=*/false>(warp);
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
    }
  }

 private:
  __device__ ptx::Mbarrier& full(int stage) const {
    return reinterpret_cast<ptx::Mbarrier*>(shared_)[stage];
  }
  __device__ ptx::Mbarrier& empty(int stage) const { return full(kStages + stage); }
  __device__ char* stage() const { return shared_ + kBarrierBytes + stage_ * G.stage_bytes(); }

  __device__ void advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

  // Blocks come with the most rows first, so waves go back and forth to even out the loads.
  template <bool Consumes>
  __device__ __forceinline__ void for_each_tile(int warp) {
    const unsigned tiles = ceil_div(gemm_.matrix.columns, G.columns());
    const unsigned all = uniform(gemm_.blocks.count()) * tiles;
    const auto index_in = [](unsigned wave) {
      return wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    };
#pragma unroll 1
    for (unsigned wave = 0; index_in(wave) < all; ++wave) {
      RowBlock block = gemm_.blocks[index_in(wave) / tiles];
      if (gemm_.blocks.table && index_in(wave + 1) < all)
        ptx::prefetch(gemm_.blocks.table + index_in(wave + 1) / tiles);
      block.count = uniform(block.count);
      const int tile = index_in(wave) % tiles;
      Consumes ? consume(warp, block, tile) : produce(block, tile);
    }
  }

  __device__ __forceinline__ void produce(RowBlock block, int tile) {
    const unsigned thread = threadIdx.x - kConsumerThreads;
    const auto fill = [&](auto load) {
      ptx::wait(empty(stage_), phase_ ^ 1);  // which passes at once for a stage not yet used
      load();
      ptx::cp_async_arrive(full(stage_));
      advance();
    };
    Loader<Codec, G> loader(gemm_, block, tile, thread);
#pragma unroll 1
    for (int panel = 0; panel < gemm_.matrix.panels(); ++panel) fill([&] { loader.load(stage()); });
#pragma unroll 1
    for (int rank = 0; rank < gemm_.ranked.width; rank += kMmaK)
      fill([&] { load_ranks<G>(gemm_, block, tile, rank, ptx::fresh(thread), stage()); });
  }

  __device__ __forceinline__ void consume(int warp, RowBlock block, int tile) {
    const Own own(gemm_, warp, ptx::read_lane(), block.expert);
    typename Own::Acc acc = {};
    multiply_narrowest<G.tokens>(own, block.count, acc);
    own.scale(acc, block.count);
#pragma unroll 1
    for (int rank = 0; rank < gemm_.ranked.width; rank += kMmaK) {
      ptx::wait(full(stage_), phase_);
      own.add_ranks(stage(), block.count, acc);
      ptx::arrive(empty(stage_));
      advance();
    }
    own.store(acc, block, tile);
  }

  // A wgmma's N is part of the instruction, so each width has a loop of its own.
  template <int Tokens>
  __device__ __forceinline__ void multiply_narrowest(const Own& own, int count,
                                                     typename Own::Acc& acc) {
    if constexpr (constexpr int kNext = Tokens - kBlockShape.step; kNext > 0) {
      if (count <= kNext) return multiply_narrowest<kNext>(own, count, acc);
    }
    multiply<Tokens>(own, acc);
  }

  // Fragments go in batches, with two sets of registers. One batch is dequantized while the tensor
  // cores work on the one before. Few tokens make short wgmmas, and leave the registers for longer
  // batches.
  //
  // ptxas serializes all wgmmas if one still runs when a loop turns. So a turn ends by dequantizing
  // the next stage's first batch, and only then waits for its own last.
  template <int Tokens>
  __device__ __forceinline__ void multiply(const Own& own, typename Own::Acc& acc) {
    constexpr int kBatch = Tokens <= 128 ? 2 : 1, kBatches = kFragsK / kBatch;
    Fragments fragments[2][kBatch];
    const auto dequantize = [&](int batch) {
      if (batch == 0) {
        ptx::wait(full(stage_), phase_);
        // cp.async wrote the inputs, and wgmma reads them as the async proxy.
        ptx::fence_proxy_async();
      }
      typename Own::Stored stored[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) stored[i] = own.read(stage(), batch * kBatch + i);
      if (batch != 1) ptx::wgmma_wait<1>();  // for the batch before the last, which had this set
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Fragments& both = fragments[batch % 2][i];
        own.dequantize(stored[i], both);
        ptx::pin(both[0].words), ptx::pin(both[1].words);
      }
    };

    dequantize(0);
    int panels = gemm_.matrix.panels();
#pragma unroll 1
    do {
      const uint32_t inputs = ptx::wgmma_descriptor(stage());
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        if (batch > 0) dequantize(batch);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBatch * kFragsM; ++i) {
          const int frag_k = batch * kBatch + i / kFragsM, frag_m = i % kFragsM;
          ptx::wgmma<Tokens, ptx::Operands::kBf16, kMmaN * G.kRowBytes>(
              [&](int index) -> float& { return acc[index / 4][frag_m].values[index % 4]; },
              fragments[batch % 2][i / kFragsM][frag_m].words, inputs + frag_k * kMmaK * 2 / 16,
              true);
        }
        ptx::wgmma_commit();
      }
      ptx::Mbarrier& used = empty(stage_);
      advance();
      if (--panels > 0) dequantize(0);
      ptx::wgmma_wait<0>();
      ptx::arrive(used);
    } while (panels > 0);
#pragma unroll
    for (int i = 0; i < Tokens / kMmaN * kFragsM; ++i)
      ptx::pin(acc[i / kFragsM][i % kFragsM].values);
  }

  const BackwardGemm& gemm_;
  char* const shared_ = ptx::pinned_shared_memory();
  int stage_ = 0, phase_ = 0;
};

template <class Codec, bool Bfloat16Scales, bool FewRows>
__global__ void __launch_bounds__(Sm90Pipeline<Codec, Bfloat16Scales, FewRows>::kThreads, 1)
    sm90_kernel(const __grid_constant__ BackwardGemm gemm) {
  if constexpr (ptx::kHasWgmma) Sm90Pipeline<Codec, Bfloat16Scales, FewRows>(gemm).run();
}

}  // namespace twinmoe::gemm::backward
