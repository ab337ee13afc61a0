#include "gemm/dispatch.cuh"

namespace twinmoe::gemm {

void launch(const gpu::Launcher& launcher, const GemmLaunch& gemm) {
  with_variant(gemm.variant,
               [&]<Variant V>() { Instances<V.weights, V.math>::launch(launcher, gemm); });
}

}  // namespace twinmoe::gemm
