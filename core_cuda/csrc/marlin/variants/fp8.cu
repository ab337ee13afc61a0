#include "marlin/variants/instantiate.cuh"

TWINMOE_INSTANTIATE_GEMM(Fp8)
