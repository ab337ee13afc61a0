// The backward GEMM's kernels. They go by the format, and not by the activations' dtype.
#include "common/launch.cuh"
#include "gemm/backward/sm80.cuh"
#include "gemm/backward/sm90.cuh"

namespace twinmoe::gemm {

void launch(const gpu::Launcher& launcher, const BackwardLaunch& planned) {
  const PackedMatrix& matrix = planned.gemm.matrix;
  with_codec(matrix.format, matrix.codes.dtype, [&]<class Codec>(Codec) {
    if constexpr (kIsInteger<Codec> && Codec::kBits == 4) {
      if (planned.wgmma && matrix.scales.dtype == Dtype::kBfloat16)
        return launcher.launch<backward::sm90_kernel<Codec, true>>(planned.config, planned.gemm);
    }
    if constexpr (Codec::kBits <= backward::kMaxWgmmaBits) {
      if (planned.wgmma)
        return launcher.launch<backward::sm90_kernel<Codec, false>>(planned.config, planned.gemm);
    }
    launcher.launch<backward::sm80_kernel<Codec>>(planned.config, planned.gemm);
  });
}

}  // namespace twinmoe::gemm
