// What an expert does between its projections.
#pragma once

#include "formats/scalars.h"

namespace twinmoe {

struct Activation {
  enum class Kind {
    kNone,
    kSigmoid,  // gate * sigmoid(gate * (linear + cubic * gate^2)) * (up + offset)
    kGelu,     // gelu(gate) * up, with the error function
    kRelu2,    // max(up, 0)^2, without a gate
  };

  Kind kind = Kind::kNone;
  float linear = 1, cubic = 0, offset = 0;
  float limit = INFINITY;

  TWINMOE_SHARED bool gated() const { return kind == Kind::kSigmoid || kind == Kind::kGelu; }

  // These compare, because fminf would turn NaN into the limit.
  TWINMOE_SHARED void clamp(float& gate, float& up) const {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
  }

  static TWINMOE_SHARED float relu2(float up) { return up < 0 ? 0 : up * up; }

  TWINMOE_SHARED float sigmoid_gated(float gate, float up) const {
    constexpr float kLog2E = 1.44269504f;
    const float power = gate * fmaf(-kLog2E * cubic * gate, gate, -kLog2E * linear);
#ifdef __CUDA_ARCH__
    return gate * ptx::reciprocal(1 + ptx::exp2(power)) * (up + offset);
#else
    return gate / (1 + exp2f(power)) * (up + offset);
#endif
  }

  static TWINMOE_SHARED float gelu_gated(float gate, float up) {
    return 0.5f * gate * (1 + erff(gate * 0.70710678f)) * up;
  }

  TWINMOE_SHARED float apply_gate(float gate, float up) const {
    clamp(gate, up);
    return kind == Kind::kGelu ? gelu_gated(gate, up) : sigmoid_gated(gate, up);
  }
};

// For a gate that cannot share up's GEMM. Each call finishes 8 values, in place.
template <class T>
struct ApplyGate {
  Activation activation;
  const Vector<T, 8>* gate;
  Vector<T, 8>* up;

  TWINMOE_SHARED void operator()(int64_t index) const {
    const Vector<T, 8> gates = gate[index];
    Vector<T, 8> values = up[index];
    for (int i = 0; i < 8; ++i) {
      values[i] = narrow<T>(activation.apply_gate(widen(gates[i]), widen(values[i])));
    }
    up[index] = values;
  }
};

}  // namespace twinmoe
