// The ops. Each reads its call into problems, and hands those to a runner.
#pragma once

#include <algorithm>

#include "api/call.h"
#include "api/problems.h"

namespace twinmoe::ops {

// Runs an op's problems, or only notes the scratch that they need.
struct Runner {
  const TwinmoeCall& call;
  const Call& named;
  bool measuring;
  int64_t scratch_bytes = 0;

  template <class Problem>
  void operator()(const Problem& problem, int64_t bytes = 0) {
    scratch_bytes = std::max(scratch_bytes, bytes);
    if (measuring) return;
    if (bytes > named.array("scratch").shape[0]) {
      throw std::invalid_argument("the scratch is too small; was this traced by another release?");
    }
    if (call.device == TWINMOE_CPU) return cpu::run(problem);
#ifdef TWINMOE_CUDA_ARCHITECTURES
    gpu::run(problem, {static_cast<int>(call.device), call.stream});
#else
    throw std::runtime_error(
        "twinmoe was built without CUDA and cannot take GPU arrays; reinstall it with nvcc on "
        "PATH");
#endif
  }
};

Format read_format(const Call& call);

// The arrays and group size whose names start with `prefix`: `parts` matrices of `rows` each.
PackedMatrix read_matrix(const Call& call, std::string_view prefix, int parts, int rows,
                         int columns);

void moe(const Call& call, Runner& run);
void linear(const Call& call, Runner& run);
void route(const Call& call, Runner& run);
void quantize(const Call& call, Runner& run);
void pack_codes(const Call& call, Runner& run);
void pack_scales(const Call& call, Runner& run);
void dequantize(const Call& call, Runner& run);

}  // namespace twinmoe::ops
