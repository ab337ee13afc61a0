// Fills a `Grouping` on the CPU, with blocks of at most `block_rows`.
#pragma once

#include "tokens/batches.h"
#include "tokens/routing.h"

namespace twinmoe::cpu {

void group(const Routing& routing, int slots, int block_rows, const Grouping& grouping);

// For rows that arrive sorted. `weights` may have no data.
void group(const Batches& batches, Values weights, int block_rows, const Grouping& grouping);

}  // namespace twinmoe::cpu
