// Conversions of weights, as loops whose iterations are independent.
#pragma once

#include <variant>

#include "common/device.h"
#include "formats/fingerprint.h"
#include "formats/input_scales.h"
#include "formats/repack.h"

namespace twinmoe {

struct Clear {
  int* values;

  TWINMOE_SHARED void operator()(int64_t index) const { values[index] = 0; }
};

// Calls `element` with every index below `count`.
struct ElementwiseProblem {
  int64_t count;
  std::variant<PackCodes<4>, PackCodes<8>, PackCodes<16>, PackCodes<32>, PackScales<uint8_t>,
               PackScales<uint16_t>, PackScales<uint32_t>, InvertOrder, UnpackCodes<4>,
               UnpackCodes<8>, UnpackCodes<16>, UnpackCodes<32>, UnpackScales<uint8_t>,
               UnpackScales<uint16_t>, UnpackScales<uint32_t>, Dequantize<Int4>,
               Dequantize<Int4Asym>, Dequantize<Int8>, Dequantize<Int8Asym>, Dequantize<Fp8>,
               Dequantize<Nvfp4>, Dequantize<Mxfp4>, Dequantize<Unquantized<Bfloat16>>,
               Dequantize<Unquantized<Float16>>, Dequantize<Unquantized<float>>, Clear,
               DivideByInputScales, Identify>
      element;
};

namespace gpu {

struct ElementwiseLaunch {
  static constexpr char kName[] = "elementwise";
  static constexpr int kMaxThreads = 256;

  LaunchConfig config;
  ElementwiseProblem problem;
};

void launch(const Launcher& launcher, const ElementwiseLaunch& elementwise);

}  // namespace gpu

namespace cpu {
void run(const ElementwiseProblem& problem);
}

}  // namespace twinmoe
