// The router's float32 logits, from its weight as the checkpoint stores it.
//
// A dot product may take its inputs in any order, so each lane loads 8 consecutive ones of both
// operands straight from global memory. The warps split the inputs the same way for every tile
// shape, so a token's logits do not depend on the batch.
#include "marlin/fragments.cuh"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpStep = 32;  // inputs

// 8 values of one row. Rows past the end repeat the last; inputs past the end are zero.
template <class T>
__device__ __forceinline__ auto load_eight(Values matrix, int row, int rows, int column,
                                           int columns) {
  using Words = Vector<uint32_t, 2 * sizeof(T)>;
  const T* source = matrix.as<T>() + int64_t{min(row, rows - 1)} * columns + column;
  return column < columns ? *reinterpret_cast<const Words*>(source) : Words{};
}

template <class T, class Weight, int Strips, int Octets>
__global__ void __launch_bounds__(kWarps* kLanes) logits_kernel(const RouteProblem problem) {
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  const int first_token = blockIdx.x * Octets * kOctet,
            first_expert = blockIdx.y * Strips * kFragment;
  ptx::follow_previous_kernel();

  SumFragment sums[Strips][Octets] = {};
  constexpr int kAtOnce = Strips == 1 ? 4 : 1;  // small tiles need more loads in flight
  for (int start = warp * kWarpStep; start < problem.hidden;
       start += kAtOnce * kWarps * kWarpStep) {
#pragma unroll
    for (int turn = 0; turn < kAtOnce; ++turn) {
      const int column = start + turn * kWarps * kWarpStep + lane % 4 * 8;
      Vector<uint32_t, 4> inputs[Octets];
#pragma unroll
      for (int octet = 0; octet < Octets; ++octet) {
        const int token = first_token + octet * kOctet + lane / 4;
        inputs[octet] = load_eight<T>(problem.x, token, problem.tokens, column, problem.hidden);
      }
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip) {
        constexpr int kPairWords = sizeof(Weight) / 2;
        WeightFragment<Weight> fragments[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const int expert = first_expert + strip * kFragment + row * 8 + lane / 4;
          const auto words =
              load_eight<Weight>(problem.weight, expert, problem.experts, column, problem.hidden);
#pragma unroll
          for (int pair = 0; pair < 4; ++pair) {
            memcpy(&fragments[pair / 2].words[(pair % 2 * 2 + row) * kPairWords],
                   &words[pair * kPairWords], 4 * kPairWords);
          }
        }
#pragma unroll
        for (int octet = 0; octet < Octets; ++octet) {
          multiply<T>(sums[strip][octet], fragments[0], &inputs[octet][0]);
          multiply<T>(sums[strip][octet], fragments[1], &inputs[octet][2]);
        }
      }
    }
  }

  constexpr int kExperts = Strips * kFragment, kTokens = Octets * kOctet;
  auto* parts = reinterpret_cast<float (*)[kTokens][kExperts]>(ptx::shared_memory());
#pragma unroll
  for (int i = 0; i < Strips * Octets * 4; ++i) {
    const int strip = i / 4 / Octets, octet = i / 4 % Octets, row = i / 2 % 2, second = i % 2;
    parts[warp][octet * kOctet + lane % 4 * 2 + second][strip * kFragment + row * 8 + lane / 4] =
        sums[strip][octet].at(row, second);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kTokens * kExperts; i += kWarps * kLanes) {
    const int token = first_token + i / kExperts, expert = first_expert + i % kExperts;
    if (token >= problem.tokens || expert >= problem.experts) continue;
    float logit = 0;
    for (int part = 0; part < kWarps; ++part) logit += parts[part][i / kExperts][i % kExperts];
    problem.logits[token * problem.experts + expert] = logit;
  }
}

template <class T, class Weight, int Strips, int Octets>
void launch_tiles(const Launcher& launcher, const RouteProblem& problem) {
  constexpr int kExperts = Strips * kFragment, kTokens = Octets * kOctet;
  const dim3 grid(ceil_div(problem.tokens, kTokens), ceil_div(problem.experts, kExperts));
  launcher.launch<logits_kernel<T, Weight, Strips, Octets>>(
      grid, kWarps * kLanes, kWarps * kTokens * kExperts * sizeof(float), problem);
}

}  // namespace

void launch_logits(const Launcher& launcher, const RouteProblem& problem) {
  // Large tiles re-read less, once there are enough of them to occupy the GPU.
  const int large_tiles =
      ceil_div(problem.tokens, 4 * kOctet) * ceil_div(problem.experts, 4 * kFragment);
  const bool large = 2 * large_tiles >= launcher.device().sms;
  with_half_type(problem.x.dtype, [&]<class T>(T) {
    with_float_type(problem.weight.dtype, [&]<class Weight>(Weight) {
      (large ? launch_tiles<T, Weight, 4, 4> : launch_tiles<T, Weight, 1, 1>)(launcher, problem);
    });
  });
}

}  // namespace twinmoe::gpu
