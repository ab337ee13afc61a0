// The grouped GEMM, for callers that need not compile it.
#pragma once

#include "api/launch.cuh"
#include "marlin/stages.h"
#include "routing/token_sum.cuh"

namespace twinmoe::marlin {

// Lets the last GEMM sum each token's rows too, which saves a small batch a launch.
struct FusedSum {
  TokenSum sum;
  const int* row_tokens;
  int* arrivals;  // [tokens][panels]; null where the sum has a launch of its own
};

struct Gemm {
  const Workspace& workspace;
  const Projection& projection;
  FusedSum fused_sum;
  int* arrivals;
  bool batch_invariant;
  bool early;  // see Arguments
};

// Defined in gemm.cuh, and instantiated for each format in variants/.
template <class T, class Codec>
void launch_gemm(const gpu::Launcher& launcher, const Gemm& gemm);

}  // namespace twinmoe::marlin
