#include "marlin/hopper/residency.h"

#include "marlin/tiles.h"

namespace twinmoe::marlin::hopper {

Residency place_narrow(const gpu::Device& device, int64_t tiles, bool may_split, bool opens_op) {
  constexpr int kMost = kNarrowTile.blocks_per_sm;
  static_assert(kMost == gpu::Device::kSlotsPerSm);
  const int64_t each = ceil_div(tiles, device.sms);
  if (may_split) {
    // One team cannot keep up with an SM's share of the memory, so few tiles get several each. The
    // fewest are shared by a cluster, which leaves about half of each SM to the next kernel.
    // Measured: clusters of four gain with 8 tiles, and lose with 64.
    if (2 * tiles <= device.sms) {
      const int bytes = opens_op ? device.shared_per_sm / 2 : device.slot(2);  // no SM takes two
      return {2, kMost / 2, bytes, 8 * tiles <= device.sms ? 4 : 2};
    }
    if (each == 1) return {1, kMost, device.slot(1)};
    // Over several rounds, too, fewer and faster workers leave less of the last one idle.
    if (each == 2 || each > kMost) return {2, kMost / 2, device.slot(2)};
  }
  // Three spread more evenly, if they take no more rounds. Fewer tiles leave room for the next
  // kernel's instead.
  const int blocks = each > 2 && ceil_div(each, 3) == ceil_div(each, kMost) ? 3 : kMost;
  return {blocks, 1, device.slot(blocks)};
}

}  // namespace twinmoe::marlin::hopper
