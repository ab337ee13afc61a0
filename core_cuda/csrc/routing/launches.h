// The kernels around the GEMMs.
#pragma once

#include "api/launch.cuh"
#include "marlin/stages.h"
#include "routing/token_sum.cuh"

namespace twinmoe::gpu {

// Of later kernels. A layer's first kernel clears them, since scratch arrives dirty.
struct Counters {
  int* values;
  int count;
};

struct GroupArguments {
  Routing routing;
  int slots, block_capacity;
  Grouping grouping;
  Counters counters;
};

void launch_group(const Launcher& launcher, const GroupArguments& arguments);

// Takes the grouping's place where there is no routing.
void launch_clear(const Launcher& launcher, Counters counters);

void launch_reorder(const Launcher& launcher, const marlin::Projection& projection, int max_blocks,
                    int block_rows);

void launch_combine(const Launcher& launcher, const TokenSum& sum, Dtype dtype);

void launch_logits(const Launcher& launcher, const RouteProblem& problem);

}  // namespace twinmoe::gpu
