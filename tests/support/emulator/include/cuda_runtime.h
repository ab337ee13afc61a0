// Stands in for CUDA, so that the kernels' own source runs on the CPU. Every thread of a block is a
// fiber that runs until it has to wait, which exposes missing barriers at once.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string_view>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline int sm_count = 3;
inline int major = 8;
inline int shared_per_sm = 228 << 10;

void run_grid(dim3 grid, bool clustered, int threads, size_t shared_bytes,
              const std::function<void()>& kernel);
void require(bool condition, const char* fault);
void sync_block();
void sync_threads(int barrier, int threads);

struct Barrier {
  uint16_t participants, arrived, generation;

  void arrive() {
    if (++arrived == participants) arrived = 0, ++generation;
  }
};

struct TensorMap {
  const char* data;
  std::array<uint64_t, 4> sizes;
  uint64_t row_bytes;
  std::array<uint32_t, 4> box;
  bool swizzled;
};

// Runs other threads until the barrier's present generation ends.
void wait_for_next_generation(const Barrier& barrier);

// For a thread that polls: lets all the others run.
void pause();

char* shared_memory();
char* first_shared_memory();  // of the cluster

// Copies land as late as a wait allows. Until then their targets hold poison.
void start_copy(void* shared, const void* global);
void cp_async_commit();
void finish_copies(size_t pending_groups);

// Waits for the warp, and returns every lane's value, kMessageBytes apart. The last lane to arrive
// first hands them to any `finish`.
constexpr size_t kMessageBytes = 32;
const char* exchange(const void* value, size_t bytes, void (*finish)(const char*) = nullptr);

template <class T>
std::array<T, 32> unpack(const char* messages) {
  static_assert(sizeof(T) <= kMessageBytes);
  std::array<T, 32> all;
  for (int i = 0; i < 32; ++i) memcpy(&all[i], messages + i * kMessageBytes, sizeof(T));
  return all;
}

template <class T>
std::array<T, 32> gather(const T& value) {
  return unpack<T>(exchange(&value, sizeof value));
}

inline int lane() { return threadIdx.x % 32; }

template <class T, class Combine>
T reduce(T value, Combine combine) {
  const auto all = gather(value);
  value = all[0];
  for (int i = 1; i < 32; ++i) value = combine(value, all[i]);
  return value;
}

}  // namespace emulator

using std::max;
using std::min;

inline void __syncthreads() { emulator::sync_block(); }
inline void __threadfence() {}
inline void __syncwarp() { emulator::gather(0); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff);
}

inline unsigned __vminu2(unsigned a, unsigned b) { return ~__vmaxu2(~a, ~b); }

inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int atomicAdd(int* target, int value) { return (*target += value) - value; }

inline unsigned atomicExch(unsigned* target, unsigned value) {
  return std::exchange(*target, value);
}

inline void atomicMax(int* target, int value) { *target = max(*target, value); }

auto __shfl_sync(unsigned, auto value, int source, int width = 32) {
  return emulator::gather(value)[emulator::lane() / width * width + source];
}

auto __shfl_xor_sync(unsigned, auto value, int mask) {
  return emulator::gather(value)[emulator::lane() ^ mask];
}

auto __shfl_up_sync(unsigned, auto value, int distance) {
  const int lane = emulator::lane();
  return emulator::gather(value)[lane < distance ? lane : lane - distance];
}

auto __reduce_add_sync(unsigned, auto value) { return emulator::reduce(value, std::plus()); }
auto __reduce_max_sync(unsigned, auto value) { return emulator::reduce(value, std::ranges::max); }
auto __reduce_min_sync(unsigned, auto value) { return emulator::reduce(value, std::ranges::min); }

inline unsigned __match_any_sync(unsigned, int value) {
  const auto all = emulator::gather(value);
  unsigned peers = 0;
  for (int i = 0; i < 32; ++i) peers |= unsigned{all[i] == value} << i;
  return peers;
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  return emulator::reduce(unsigned{vote} << emulator::lane(), std::bit_or());
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorPeerAccessAlreadyEnabled };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};
enum {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
  cudaSharedmemCarveoutMaxShared,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension,
  cudaIpcMemLazyEnablePeerAccess,
  cudaHostAllocPortable,
  cudaHostAllocMapped,
  cudaMemcpyDefault,
  cudaEnableDefault,
};

using cudaStream_t = void*;

struct cudaFuncAttributes {
  int ptxVersion = 10 * emulator::major;
};

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch configuration"; }

// As in CUDA, setting a device creates its context, and a thread without one reports device 0.
namespace emulator {
inline std::array<bool, 128> has_context{};
inline thread_local bool* context = nullptr;
inline int get_context(void** current) { return *current = context, 0; }
inline int set_context(void* current) { return context = static_cast<bool*>(current), 0; }
}  // namespace emulator

inline cudaError_t cudaGetDevice(int* device) {
  using namespace emulator;
  return *device = context ? context - has_context.data() : 0, cudaSuccess;
}
inline cudaError_t cudaSetDevice(int device) {
  using namespace emulator;
  context = &has_context[device];
  return *context = true, cudaSuccess;
}
inline cudaError_t cudaGetDriverEntryPointByVersion(std::string_view name, void** function, int,
                                                    int) {
  *function = name == "cuCtxGetCurrent"   ? reinterpret_cast<void*>(emulator::get_context)
              : name == "cuCtxSetCurrent" ? reinterpret_cast<void*>(emulator::set_context)
                                          : nullptr;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, auto) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(auto, int, int) { return cudaSuccess; }

// All memory is the host's, and there is one process.
using cudaIpcMemHandle_t = std::array<char, 64>;
inline cudaError_t cudaMalloc(void** address, size_t bytes) {
  return *address = operator new(bytes), cudaSuccess;
}
inline cudaError_t cudaHostAlloc(void** address, size_t bytes, int) {
  return cudaMalloc(address, bytes);
}
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) {
  return memcpy(to, from, bytes), cudaSuccess;
}
cudaError_t cudaIpcGetMemHandle(auto...) { return cudaErrorInvalidValue; }
cudaError_t cudaIpcOpenMemHandle(auto...) { return cudaErrorInvalidValue; }
cudaError_t cudaDeviceEnablePeerAccess(auto...) { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(auto) { return cudaSuccess; }
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
cudaError_t cudaStreamIsCapturing(auto, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  using namespace emulator;
  *value = std::array{sm_count, major, shared_per_sm, shared_per_sm - 1024}[attribute];
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, auto kernel,
                               const auto&... arguments) {
  const dim3 grid = config->gridDim;
  if (grid.x * grid.y == 0 || config->dynamicSmemBytes + 1024 > size_t(emulator::shared_per_sm)) {
    return cudaErrorInvalidValue;
  }
  emulator::run_grid(grid, config->numAttrs > 1, config->blockDim.x, config->dynamicSmemBytes,
                     [&] { kernel(arguments...); });
  return cudaSuccess;
}
