#include "marlin/variants/instantiate.cuh"

TWINMOE_INSTANTIATE_GEMM(OnFp8Cores<Mxfp4>)
