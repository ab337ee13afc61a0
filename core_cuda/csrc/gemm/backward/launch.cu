// The backward GEMM's kernels. They go by the format, and not by the activations' dtype.
#include "common/launch.cuh"
#include "gemm/backward/sm80.cuh"
#include "gemm/backward/sm90.cuh"

namespace twinmoe::gemm {
namespace {

template <class Codec, bool Bfloat16Scales>
void launch_sm90(const gpu::Launcher& launcher, const BackwardLaunch& planned) {
  using backward::sm90_kernel;
  if constexpr (Codec::kBits == 4) {
    if (planned.few_rows)
      return launcher.launch<sm90_kernel<Codec, Bfloat16Scales, true>>(planned.config,
                                                                       planned.gemm);
  }
  launcher.launch<sm90_kernel<Codec, Bfloat16Scales, false>>(planned.config, planned.gemm);
}

}  // namespace

void launch(const gpu::Launcher& launcher, const BackwardLaunch& planned) {
  const PackedMatrix& matrix = planned.gemm.matrix;
  with_codec(matrix.format, matrix.codes.dtype, [&]<class Codec>(Codec) {
    if constexpr (kIsInteger<Codec> && Codec::kBits == 4) {
      if (planned.wgmma && matrix.scales.dtype == Dtype::kBfloat16)
        return launch_sm90<Codec, true>(launcher, planned);
    }
    if constexpr (Codec::kBits <= backward::kMaxWgmmaBits) {
      if (planned.wgmma) return launch_sm90<Codec, false>(launcher, planned);
    }
    launcher.launch<backward::sm80_kernel<Codec>>(planned.config, planned.gemm);
  });
}

}  // namespace twinmoe::gemm
