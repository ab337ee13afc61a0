// Launches kernels on the caller's device and stream.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <stdexcept>
#include <string>

#include "common/device.h"
#include "common/errors.h"

namespace twinmoe::gpu {

constexpr int kMaxDevices = 128;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Found through the runtime, so that the library loads on machines without a driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return reinterpret_cast<Function*>(function);
}

// Makes a device current for as long as it lives. It restores the thread's context and not its
// device: a thread without a context reports device 0, and cudaSetDevice(0) would create one there,
// which takes hundreds of megabytes of a GPU that may belong to another process.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    int current;
    check(cudaGetDevice(&current));
    if (current == device) return;
    static const auto get_context = driver_function<int(void**)>("cuCtxGetCurrent");
    static const auto set_context = driver_function<int(void*)>("cuCtxSetCurrent");
    if (get_context(&previous_)) throw std::runtime_error("CUDA: cuCtxGetCurrent failed");
    check(cudaSetDevice(device));
    restore_ = set_context;
  }

  DeviceGuard(const DeviceGuard&) = delete;

  ~DeviceGuard() {
    if (restore_) restore_(previous_);
  }

 private:
  void* previous_ = nullptr;
  int (*restore_)(void*) = nullptr;
};

// Launches on a stream, whose device is current for as long as the launcher lives.
class Launcher {
 public:
  explicit Launcher(Stream stream)
      : stream_(stream), device_(device_facts(stream.device)), guard_(stream.device) {}

  const Device& device() const { return device_; }

  // Every launch uses PDL where the GPU has it, so `Kernel` must call ptx::pdl_wait.
  template <auto Kernel, class... Arguments>
  void launch(const LaunchConfig& planned, const Arguments&... arguments) const {
    static std::array<std::atomic<bool>, kMaxDevices> prepared;
    if (!prepared[stream_.device]) {
      cudaFuncAttributes compiled;
      check(cudaFuncGetAttributes(&compiled, Kernel));
      // Code compiled for an older chip lacks the wait that makes an early start safe.
      if ((compiled.ptxVersion >= 90) != has_pdl()) {
        throw std::runtime_error("twinmoe was not built for this GPU; see TWINMOE_ARCHS");
      }
      check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 device_.shared_per_block));
      // An SM must drain to change its split of L1 and shared memory, so all ask for the same.
      check(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared));
      prepared[stream_.device] = true;
    }
    cudaLaunchAttribute attributes[2]{};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    const dim3 grid(planned.grid.x, planned.grid.y, planned.grid.z);
    attributes[1].val.clusterDim = {1, grid.y, 1};
    const cudaLaunchConfig_t config{.gridDim = grid,
                                    .blockDim = dim3(planned.threads),
                                    .dynamicSmemBytes = static_cast<size_t>(planned.shared_bytes),
                                    .stream = static_cast<cudaStream_t>(stream_.handle),
                                    .attrs = attributes,
                                    .numAttrs = unsigned(has_pdl() + planned.clustered)};
    check(cudaLaunchKernelEx(&config, Kernel, arguments...));
  }

 private:
  bool has_pdl() const { return device_.major >= 9; }

  Stream stream_;
  Device device_;
  DeviceGuard guard_;
};

}  // namespace twinmoe::gpu
