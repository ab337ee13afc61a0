// Packing, unpacking and dequantizing on the GPU.
#include "formats/elementwise.h"

#include "common/launch.cuh"
#include "ptx/memory.cuh"

namespace twinmoe::gpu {
namespace {

template <class Element>
__global__ void __launch_bounds__(ElementwiseLaunch::kMaxThreads, 1)
    elementwise_kernel(const Element element, int64_t count) {
  ptx::pdl_wait_and_trigger();
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride)
    element(i);
}

}  // namespace

void launch(const Launcher& launcher, const ElementwiseLaunch& elementwise) {
  std::visit(
      [&]<class Element>(const Element& element) {
        launcher.launch<elementwise_kernel<Element>>(elementwise.config, element,
                                                     elementwise.problem.count);
      },
      elementwise.problem.element);
}

}  // namespace twinmoe::gpu
