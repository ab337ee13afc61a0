#include "marlin/variants/instantiate.cuh"

TWINMOE_INSTANTIATE_GEMM(Mxfp4)
