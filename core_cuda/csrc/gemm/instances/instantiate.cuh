// Each kind of weights has files of its own here, named for its format, so that they compile in
// parallel and TWINMOE_FORMATS can leave them out.
#pragma once

#include "gemm/dispatch.cuh"
#include "gemm/sm80/kernel.cuh"
#include "gemm/sm90/fp8/kernel.cuh"
#include "gemm/sm90/kernel.cuh"

namespace twinmoe::gemm {

template <Weights W, Math M>
void Instances<W, M>::launch(const gpu::Launcher& launcher, const Sm80Launch& gemm) {
  with_instance<Kernel::kSm80, W, M>(gemm, [&]<class T, Variant V>() {
    launcher.launch<sm80::gemm_kernel<sm80::Context<T, V>>>(gemm.config, gemm.arguments);
  });
}

template <Weights W, Math M>
void Instances<W, M>::launch(const gpu::Launcher& launcher, const Sm90Launch& gemm) {
  with_instance<Kernel::kSm90, W, M>(gemm, [&]<class T, Variant V>() {
    if constexpr (M == Math::kFp8Cores) {
      launcher.launch<sm90::fp8_gemm_kernel<sm90::Fp8Context<T, V>>>(
          gemm.config, sm90::Fp8Arguments(gemm.arguments, V));
    } else {
      launcher.launch<sm90::gemm_kernel<sm90::Context<T, V>>>(gemm.config, gemm.arguments);
    }
  });
}

}  // namespace twinmoe::gemm
