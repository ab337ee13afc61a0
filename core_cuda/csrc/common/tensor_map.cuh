// Describes arrays to TMA, which then loads boxes of them. What lies outside an array reads as
// zero.
#pragma once

#include <cuda.h>

#include "common/launch.cuh"

namespace twinmoe::gpu {

using TensorMap = CUtensorMap;

// Of 32-bit words, with the innermost axis first. `row_bytes` is the stride of the second axis, and
// the others are dense. A `swizzled` box has rows of 128 bytes, and lands as wgmma reads them.
inline TensorMap map_tensor(const void* data, std::array<uint64_t, 4> sizes, uint64_t row_bytes,
                            std::array<uint32_t, 4> box, bool swizzled = false) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const uint64_t strides[] = {row_bytes, row_bytes * sizes[1], row_bytes * sizes[1] * sizes[2]};
  const uint32_t steps[] = {1, 1, 1, 1};
  TensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 4, const_cast<void*>(data), sizes.data(),
             strides, box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("CUDA: cuTensorMapEncodeTiled failed");
  }
  return map;
}

}  // namespace twinmoe::gpu
