// Stands in for csrc/common/tensor_map.cuh.
#pragma once

#include "common/launch.cuh"

namespace twinmoe::gpu {

using TensorMap = emulator::TensorMap;

inline TensorMap map_tensor(const void* data, std::array<uint64_t, 4> sizes, uint64_t row_bytes,
                            std::array<uint32_t, 4> box, bool swizzled = false) {
  emulator::require((uintptr_t(data) | row_bytes | 4 * box[0]) % 16 == 0,
                    "a misaligned tensor map");
  emulator::require(std::ranges::min(sizes) > 0 && std::ranges::max(box) <= 256,
                    "a bad tensor map");
  return {static_cast<const char*>(data), sizes, row_bytes, box, swizzled};
}

}  // namespace twinmoe::gpu
