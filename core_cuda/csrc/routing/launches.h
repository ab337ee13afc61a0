// The kernels around the GEMMs.
#pragma once

#include "api/launch.cuh"
#include "routing/grouping.h"

namespace twinmoe::gpu {

struct GroupArguments {
  Routing routing;
  int slots, block_capacity;
  Grouping grouping;
  int* counters;  // of later kernels, cleared here since scratch arrives dirty
  int counter_count;
};

void launch_group(const Launcher& launcher, const GroupArguments& arguments);

// `routed` holds each row's output, already weighted.
void launch_combine(const Launcher& launcher, const MoeProblem& problem, const int* slot_rows,
                    const void* routed);

void launch_logits(const Launcher& launcher, const RouteProblem& problem);

}  // namespace twinmoe::gpu
