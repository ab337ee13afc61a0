#include "gemm/instances/instantiate.cuh"

namespace twinmoe::gemm {
template struct Instances<Weights::kNvfp4, Math::kFp8Cores>;
}  // namespace twinmoe::gemm
