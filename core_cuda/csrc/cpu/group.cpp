#include "cpu/group.h"

#include <vector>

#include "cpu/scatter.h"

namespace twinmoe::cpu {

void group(const Batches& batches, Values weights, int block_rows, const Grouping& grouping) {
  int blocks = 0;
  batches.for_each([&](RowBlock batch) {
    if (grouping.expert_rows) grouping.expert_rows[batch.expert] = batch;
    for (int done = 0; done < batch.count; done += block_rows) {
      grouping.blocks[blocks++] = {batch.expert, batch.first + done,
                                   std::min(block_rows, batch.count - done)};
    }
  });
  *grouping.block_count = blocks;
  for (int row = 0; weights.data && row < batches.rows(); ++row)
    grouping.row_weights[row] = weights.real(row);
}

void group(const Routing& routing, int slots, int block_rows, const Grouping& grouping) {
  std::vector<int> counts(routing.experts);
  for (int slot = 0; slot < slots; ++slot) grouping.slot_rows[slot] = routing.expert(slot);
  place({grouping.slot_rows, size_t(slots)}, {routing.experts, 0, counts.data()});
  for (int slot = 0; slot < slots; ++slot) {
    const int row = grouping.slot_rows[slot];
    if (row < 0) continue;
    grouping.row_tokens[row] = slot / routing.top_k;
    grouping.row_weights[row] = routing.weights.real(slot);
    if (grouping.row_slots) grouping.row_slots[row] = slot;
  }
  const Batches sorted{{counts.data(), Dtype::kInt32}, routing.experts, slots, /*ragged=*/true};
  group(sorted, {}, block_rows, grouping);
}

}  // namespace twinmoe::cpu
