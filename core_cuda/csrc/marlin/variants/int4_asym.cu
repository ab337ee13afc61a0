#include "marlin/variants/instantiate.cuh"

TWINMOE_INSTANTIATE_GEMM(Int4Asym)
