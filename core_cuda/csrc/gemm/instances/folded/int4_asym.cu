#include "gemm/instances/instantiate.cuh"

namespace twinmoe::gemm {
template struct Instances<Weights::kInt4Asym, Math::kFolded>;
}  // namespace twinmoe::gemm
