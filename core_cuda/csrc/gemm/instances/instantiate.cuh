// Each kind of weights has files of its own here, named for its format, so that they compile in
// parallel and TWINMOE_FORMATS can leave them out.
#pragma once

#include "gemm/dispatch.cuh"
#include "gemm/forward/fp8/kernel.cuh"
#include "gemm/forward/kernel.cuh"

namespace twinmoe::gemm {

template <Weights W, Math M>
void Instances<W, M>::launch(const gpu::Launcher& launcher, const GemmLaunch& gemm) {
  with_instance</*Fused=*/false, W, M>(gemm, [&]<class T, Variant V>() {
    if constexpr (M == Math::kFp8Cores) {
      launcher.launch<forward::fp8_gemm_kernel<forward::Fp8Context<T, V>>>(
          gemm.config, forward::Fp8Arguments(gemm.arguments, V));
    } else {
      launcher.launch<forward::gemm_kernel<forward::Context<T, V>>>(gemm.config, gemm.arguments);
    }
  });
}

}  // namespace twinmoe::gemm
