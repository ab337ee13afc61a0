#include "marlin/hopper/residency.h"

#include "marlin/tiles.h"

namespace twinmoe::marlin::hopper {

Residency place_narrow(const gpu::Device& device, int64_t tiles, bool may_split) {
  // One team cannot keep up with an SM's share of the memory, so few tiles get several each.
  constexpr int kMost = kNarrowTile.blocks_per_sm;
  static_assert(kMost == gpu::Device::kSlotsPerSm);
  // Fewer still are shared by a cluster, which leaves half of each SM to the next kernel. Measured:
  // clusters of four gain with 8 tiles, and lose with 64.
  if (2 * tiles <= device.sms && may_split)
    return {2, kMost / 2, device.slot(2), 8 * tiles <= device.sms ? 4 : 2};
  if (tiles <= device.sms && may_split) return {1, kMost, device.slot(1)};
  if (tiles <= 2 * device.sms && may_split) return {2, kMost / 2, device.slot(2)};
  // Only three fit, and so spread evenly. Fewer tiles leave room for the next kernel's instead.
  const int blocks = ceil_div(tiles, device.sms) == 3 ? 3 : kMost;
  return {blocks, 1, device.slot(blocks)};
}

}  // namespace twinmoe::marlin::hopper
