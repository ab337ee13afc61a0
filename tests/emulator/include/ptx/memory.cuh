// Stands in for csrc/ptx/memory.cuh.
#pragma once

#include <cuda_runtime.h>

namespace twinmoe::ptx {

using emulator::commit_copies;
using emulator::shared_memory;
constexpr auto pinned_shared_memory = shared_memory;

inline void copy_async(void* shared, const void* global) { emulator::start_copy(shared, global); }

inline void copy_async_if(bool wanted, void* shared, const void* global) {
  if (wanted) copy_async(shared, global);
}

inline void copy_or_zero_async_if(bool wanted, void* shared, const void* global, bool present) {
  alignas(16) static const char zeros[16] = {};
  copy_async_if(wanted, shared, present ? global : zeros);
}

template <int Pending>
void wait_for_copies() {
  emulator::finish_copies(Pending);
}

inline int arrive(int* counter) { return (*counter)++; }
inline void follow_previous_kernel() {}

}  // namespace twinmoe::ptx
