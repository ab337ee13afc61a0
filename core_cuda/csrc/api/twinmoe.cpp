// The C ABI: finds an op by name, and turns its exceptions into messages.
#include "api/ops.h"

namespace twinmoe::ops {
namespace {

constexpr std::pair<std::string_view, void (*)(const Call&, Runner&)> kOps[] = {
    {"moe", moe},
    {"linear", linear},
    {"route", route},
    {"quantize", quantize},
    {"pack_codes", pack_codes},
    {"pack_scales", pack_scales},
    {"dequantize", dequantize},
};

const char* dispatch(Runner& runner) {
  try {
    for (const auto& [name, op] : kOps) {
      if (name != runner.call.op) continue;
      op(Call(runner.call), runner);
      return nullptr;
    }
    return "unknown op";
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

}  // namespace
}  // namespace twinmoe::ops

const char* twinmoe_scratch_bytes(const TwinmoeCall* call, int64_t* bytes) {
  twinmoe::ops::Runner runner{*call, /*measuring=*/true};
  const char* error = twinmoe::ops::dispatch(runner);
  *bytes = runner.scratch_bytes;
  return error;
}

const char* twinmoe_run(const TwinmoeCall* call) {
  twinmoe::ops::Runner runner{*call, /*measuring=*/false};
  return twinmoe::ops::dispatch(runner);
}

const char* twinmoe_cuda_architectures() {
#ifdef TWINMOE_CUDA_ARCHITECTURES
  return TWINMOE_CUDA_ARCHITECTURES;
#else
  return "";
#endif
}
