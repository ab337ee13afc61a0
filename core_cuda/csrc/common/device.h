// A GPU and a launch on it, described without CUDA's headers, so that plans are plain C++.
#pragma once

#include <functional>

#include "common/scalars.h"

namespace twinmoe::gpu {

struct Stream {
  int device;
  void* handle;
};

// All that a plan knows of a GPU.
struct Device {
  int sms;
  int major;                            // of the compute capability
  int shared_per_sm, shared_per_block;  // bytes; the latter for one thread block
  bool has_wgmma;                       // it is a Hopper, and the library was built for sm_90a

  // It has clusters, and as much shared memory.
  bool like_hopper() const { return major == 9 || major == 10; }
};

// Asks CUDA, once for each thread and device.
const Device& device_facts(int ordinal);

constexpr int kReservedShared = 1024;  // shared memory that the driver adds to each thread block

struct Grid {
  int x = 1, y = 1, z = 1;

  int64_t size() const { return int64_t{x} * y * z; }
};

struct LaunchConfig {
  Grid grid;
  int threads;
  int shared_bytes = 0;
  bool clustered = false;  // the thread blocks along y form one cluster
};

class Launcher;  // in launch.cuh

// Calls `body` while the stream's device is current.
void with_launcher(Stream stream, const std::function<void(const Launcher&)>& body);

}  // namespace twinmoe::gpu
