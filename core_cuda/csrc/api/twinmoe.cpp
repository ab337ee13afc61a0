// The C ABI: finds an op by name, and turns its exceptions into messages.
#include "api/ops.h"

namespace twinmoe::ops {
namespace {

constexpr std::pair<std::string_view, Op*> kOps[] = {
    {"moe", moe},
    {"moe_batched", moe_batched},
    {"linear", linear},
    {"grouped_matmul", grouped_matmul},
    {"route", route},
    {"quantize", quantize},
    {"pack_codes", pack_codes},
    {"pack_scales", pack_scales},
    {"dequantize", dequantize},
    {"nvfp4_quantize", nvfp4_quantize},
    {"nvfp4_dequantize", nvfp4_dequantize},
    {"masked_silu_mul", masked_silu_mul},
    {"masked_quantize", masked_quantize},
    {"group_tokens", group_tokens},
    {"sum_rows", sum_rows},
    {"pack_tokens", pack_tokens},
    {"unpack_tokens", unpack_tokens},
};

// Given `scratch_bytes`, only measures.
const char* dispatch(const TwinmoeCall& call, int64_t* scratch_bytes) {
  try {
    for (const auto& [name, op] : kOps) {
      if (name != call.op) continue;
      std::optional<TwinmoeNames> own;
      const Call named(call, call.parsed ? *call.parsed : own.emplace(call));
      Runner runner{call, named, /*measuring=*/scratch_bytes != nullptr};
      op(named, runner);
      if (scratch_bytes) *scratch_bytes = runner.scratch_bytes;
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
  return twinmoe::ops::dispatch(*call, bytes);
}

const char* twinmoe_run(const TwinmoeCall* call) { return twinmoe::ops::dispatch(*call, nullptr); }

const char* twinmoe_cuda_architectures() {
#ifdef TWINMOE_CUDA_ARCHITECTURES
  return TWINMOE_CUDA_ARCHITECTURES;
#else
  return "";
#endif
}
