// As gemm/instances/instantiate.cuh, for the fused kernel.
#pragma once

#include "expert_parallel/fused/instances/instances.cuh"
#include "expert_parallel/fused/kernel.cuh"

namespace twinmoe::fused {

using gemm::Math;
using gemm::Weights;

template <Weights W, Math M>
void Instances<W, M>::launch(const gpu::Launcher& launcher, const Launch& fused) {
  gemm::with_instance</*Fused=*/true, W, M>(fused, [&]<class T, gemm::Variant V>() {
    launcher.launch<fused_kernel<Context<T, V>>>(fused.config, fused.arguments);
  });
}

}  // namespace twinmoe::fused
