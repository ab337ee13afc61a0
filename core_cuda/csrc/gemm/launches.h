// A planned launch of a GEMM kernel.
#pragma once

#include "common/device.h"
#include "gemm/forward/arguments.h"

namespace twinmoe::gemm {

template <class Arguments>
struct Launch {
  gpu::LaunchConfig config;
  int variant;  // its row in `kVariants`
  Dtype dtype;  // of the activations
  Arguments arguments;
};

using GemmLaunch = Launch<forward::Arguments>;

void launch(const gpu::Launcher& launcher, const GemmLaunch& gemm);

}  // namespace twinmoe::gemm
