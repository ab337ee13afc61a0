// The activation function with its derivatives.
#pragma once

#include "formats/activation.h"

namespace twinmoe {

struct Activated {
  float value, by_gate, by_up;
};

TWINMOE_SHARED float quick_sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return ptx::reciprocal(1 + ptx::exp2(x * -1.44269504f));
#else
  return 1 / (1 + expf(-x));
#endif
}

// Of a gated kind. Values past `cut_off` were clamped, and have no gradient.
template <Activation::Kind Kind>
TWINMOE_SHARED Activated differentiate(const Activation& activation, float gate, float up,
                                       float cut_off) {
  const bool gate_is_cut = gate > cut_off, up_is_cut = fabsf(up) > cut_off;
  activation.clamp(gate, up);
  // The value is f(gate) * g(up).
  float f, df, g = up + activation.offset, dg = 1;
  if constexpr (Kind == Activation::Kind::kSigmoid) {
    const float square = activation.cubic * gate * gate;
    const float sigmoid = quick_sigmoid(gate * (activation.linear + square));
    f = gate * sigmoid;
    df = fmaf(f * (1 - sigmoid), activation.linear + 3 * square, sigmoid);
  } else if constexpr (Kind == Activation::Kind::kGelu) {
    const float below = 0.5f * (1 + erff(gate * 0.70710678f));
    f = gate * below;
    df = below + gate * 0.39894228f * expf(-0.5f * gate * gate);
  } else {
    const float bent = tanhf(gate * 0.25f), bent_up = tanhf(up * 0.04f);
    const float sigmoid = quick_sigmoid(gate);
    f = 4 * bent * sigmoid;
    df = (1 - bent * bent) * sigmoid + f * (1 - sigmoid);
    g = 25 * bent_up, dg = 1 - bent_up * bent_up;
  }
  return {f * g, gate_is_cut ? 0 : df * g, up_is_cut ? 0 : f * dg};
}

}  // namespace twinmoe
