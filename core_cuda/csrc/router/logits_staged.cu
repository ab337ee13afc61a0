// The router's logits for many tokens: a GEMM whose warps share their operands through shared
// memory. It sums in the order of chains.cuh.
#include "common/launch.cuh"
#include "router/mainloops.cuh"

namespace twinmoe::gpu {
namespace {

using namespace router;
using Staged = StagedLogitsLaunch;

// `Loop` is one of the classes in mainloops.cuh.
template <class Loop>
class TileOfLogits {
 public:
  __device__ TileOfLogits(const RouteProblem& problem, TilePlace place)
      : problem_(problem), place_(place), loop_(problem, place) {}

  __device__ __forceinline__ void run() {
    loop_.start();
    auto* const totals = reinterpret_cast<Experts*>(loop_.end()) + threadIdx.x;
    Experts sums[kTokens];
#pragma unroll 1
    for (int part = 0; part < place_.parts; ++part) {
      sum_part(sums);
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        const Experts total = part ? totals[token * Loop::kThreads] : Experts{};
#pragma unroll
        for (int i = 0; i < kExperts; ++i) sums[token][i] += total[i];
        if (part + 1 < place_.parts) totals[token * Loop::kThreads] = sums[token];
      }
    }
    store(sums);
  }

 private:
  static constexpr int kExperts = 2 * Loop::kFragsM, kTokens = 2 * Loop::kFragsN;  // of a lane

  using Experts = Vector<float, kExperts>;

  __device__ __forceinline__ void sum_part(Experts (&sums)[kTokens]) {
#pragma unroll
    for (Experts& each : sums) each = {};
    const int chain = problem_.chain_length();
    int in_chain = 0;
#pragma unroll 1
    for (int done = 0; done < kChains * chain; done += kStageInputs) {
#pragma unroll
      for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
        loop_.multiply(acc_, k_tile, in_chain);
        if ((in_chain += kKTile) < chain) continue;
        in_chain = 0;
#pragma unroll
        for (int i = 0; i < kTokens * kExperts; ++i) {
          const int token = i / kExperts, expert = i % kExperts;
          sums[token][expert] += acc_[expert / 2][token / 2].at(expert % 2, token % 2);
        }
      }
    }
  }

  __device__ __forceinline__ void store(const Experts (&sums)[kTokens]) const {
    const int expert = place_.expert + loop_.expert(), experts_left = problem_.experts - expert;
    const int token = place_.token + loop_.token(), stride = problem_.parts() * problem_.experts;
    float* const first = problem_.logits_of(token, place_.part) + expert;
    const auto for_each_token = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const int offset = i / 2 * kMmaN + i % 2;
        body(first + offset * stride, bit_cast<Vector<uint32_t, kExperts>>(sums[i]),
             token + offset < problem_.tokens ? experts_left : 0);
      }
    };
    if (problem_.experts % kExperts == 0) {
      return for_each_token([](float* target, auto words, int wanted) {
        ptx::store_if<sizeof(Experts)>(wanted > 0, target, words.at);
      });
    }
    for_each_token([](float* target, auto words, int wanted) {
#pragma unroll
      for (int i = 0; i < kExperts; ++i) ptx::store_if<4>(wanted > i, target + i, &words[i]);
    });
  }

  const RouteProblem& problem_;
  const TilePlace place_;
  Loop loop_;
  AccFragment acc_[Loop::kFragsM][Loop::kFragsN] = {};
};

// Thread blocks that read the same tokens are neighbours in the grid, so that L2 serves them.
template <class T, class Weight, int Experts, int Tokens, int Warps, bool Wgmma>
__global__ void __launch_bounds__(Warps* kLanes, 1) staged_logits_kernel(const RouteProblem given) {
  if constexpr (Wgmma ? ptx::kHasWgmma : ptx::kMayLackWgmma) {
    const int parts = given.parts(), tiles = gridDim.x / parts;
    TilePlace place{int(blockIdx.x % tiles * Experts), int(blockIdx.y * Tokens),
                    int(blockIdx.x / tiles), kParts / parts};
    const RouteProblem problem = given.of_tile(place.expert);
    TileOfLogits<std::conditional_t<Wgmma, WgmmaLoop<T, Weight, Experts, Tokens, Warps>,
                                    MmaLoop<T, Weight, Experts, Tokens, Warps>>>
        tile(problem, place);
    ptx::pdl_wait_and_trigger();
    tile.run();
  }
}

}  // namespace

void launch(const Launcher& launcher, const StagedLogitsLaunch& logits) {
  with_half_type(logits.problem.x.dtype, [&]<class T>(T) {
    with_float_type(logits.problem.weight.dtype, [&]<class Weight>(Weight) {
      const auto with = [&]<LogitsTile Tile>() {
        if (logits.tile != Tile) return;
        const auto by = [&]<bool Wgmma>() {
          launcher.launch<
              staged_logits_kernel<T, Weight, Tile.experts, Tile.tokens, Tile.warps, Wgmma>>(
              logits.config, logits.problem);
        };
        launcher.device().has_wgmma ? by.template operator()<true>()
                                    : by.template operator()<false>();
      };
      with.template operator()<Staged::k64x64>();
      with.template operator()<Staged::k128x64>();
      if constexpr (std::is_same_v<Weight, T>) with.template operator()<Staged::k128x128>();
    });
  });
}

}  // namespace twinmoe::gpu
