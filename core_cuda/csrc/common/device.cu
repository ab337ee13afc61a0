#include "common/launch.cuh"

namespace twinmoe::gpu {
namespace {

Device query_device(int ordinal) {
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value;
    check(cudaDeviceGetAttribute(&value, attribute, ordinal));
    return value;
  };
  const int major = ask(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) throw std::runtime_error("twinmoe needs compute capability 8.0 or later");
  constexpr std::string_view kBuiltFor = TWINMOE_CUDA_ARCHITECTURES;
  if (kBuiltFor.ends_with("@90")) {  // a Hopper stands in for an older chip
    const int shared = (kBuiltFor.starts_with("80") ? 164 : 100) << 10;
    return {ask(cudaDevAttrMultiProcessorCount), 8, shared, shared - kReservedShared, false};
  }
  return {.sms = ask(cudaDevAttrMultiProcessorCount),
          .major = major,
          .shared_per_sm = ask(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          .shared_per_block = ask(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .has_wgmma = major == 9 && kBuiltFor.find("90a") != kBuiltFor.npos};
}

}  // namespace

const Device& device_facts(int ordinal) {
  if (ordinal >= kMaxDevices) throw std::runtime_error("the CUDA device ordinal is too large");
  thread_local std::array<Device, kMaxDevices> known{};
  if (!known[ordinal].sms) known[ordinal] = query_device(ordinal);
  return known[ordinal];
}

void with_launcher(Stream stream, const std::function<void(const Launcher&)>& body) {
  body(Launcher(stream));
}

}  // namespace twinmoe::gpu
