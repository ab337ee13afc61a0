#include "marlin/variants/fused/instantiate.cuh"

TWINMOE_INSTANTIATE_FUSED(Nvfp4)
