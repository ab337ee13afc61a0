// Plans and variants as JSON, for `twinmoe explain` and the tests.
#pragma once

#include <string>

#include "layer/plan.h"

namespace twinmoe::layer {

// One object, with the fields of `Launch` in twinmoe/_explain.py.
std::string explain(const Launch& launch);
std::string explain(const gpu::ScatterGrid& launch);
std::string explain_gemm(const gpu::LaunchConfig& config, int variant,
                         const gemm::forward::Arguments& arguments, int stages);

// An array with an object for each row of the table of variants.
std::string explain_variants();

}  // namespace twinmoe::layer
