// From a row of the table of variants to its kernel.
//
// The kernels for one kind of weights and math are compiled together, in a file of instances/. So
// a launch first finds that file's function, and there its own kernel.
#pragma once

#include <utility>

#include "common/launch.cuh"
#include "gemm/launches.h"

namespace twinmoe::gemm {

// Each file of instances/ defines one of these.
template <Weights W, Math M>
struct Instances {
  static void launch(const gpu::Launcher& launcher, const GemmLaunch& gemm);
};

// Calls `body<V>()` with row `index` of the table as a constant.
template <class Body>
void with_variant(int index, Body body) {
  [&]<int... Row>(std::integer_sequence<int, Row...>) {
    (void)((index == Row && (body.template operator()<kVariants[Row]>(), true)) || ...);
  }(std::make_integer_sequence<int, kVariantCount>());
}

// Calls `body<T, V>()` for a launch's activation type and variant, and instantiates it for every
// row with these weights and math that is, or is not, `Fused`.
template <bool Fused, Weights W, Math M, class Arguments, class Body>
void with_instance(const Launch<Arguments>& launch, Body body) {
#ifdef TWINMOE_FILTERED_OUT
  throw std::runtime_error(kFormatNotBuilt);
#else
  with_variant(launch.variant, [&]<Variant V>() {
    if constexpr ((V.kernel == Kernel::kFused) == Fused && V.weights == W && V.math == M) {
      if (launch.dtype == Dtype::kBfloat16) return body.template operator()<Bfloat16, V>();
      if constexpr (V.takes(Dtype::kFloat16)) return body.template operator()<Float16, V>();
    }
    throw std::logic_error("planned a kernel that is not compiled");
  });
#endif
}

}  // namespace twinmoe::gemm
