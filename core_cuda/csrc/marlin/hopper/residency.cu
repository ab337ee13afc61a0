#include "marlin/hopper/residency.h"

#include "marlin/tiles.h"

namespace twinmoe::marlin::hopper {

Residency place_narrow(const gpu::Device& device, const NarrowGemm& gemm) {
  constexpr int kMost = kNarrowTile.blocks_per_sm;
  static_assert(kMost == gpu::Device::kSlotsPerSm);
  const int64_t each = ceil_div(gemm.tiles, device.sms);
  if (gemm.may_split) {
    // One team cannot keep up with an SM's share of the memory, so few tiles get several each.
    const int alone = device.shared_per_sm / 2;  // no SM takes two, but the next kernel finds room
    // The fewest are shared by a cluster. Measured: four gain with 8 tiles, and lose with 64.
    if (2 * gemm.tiles <= device.sms) {
      return {2, kMost / 2, gemm.opens_op ? alone : device.slot(2),
              8 * gemm.tiles <= device.sms ? 4 : 2};
    }
    if (each == 1)
      return gemm.opens_op ? Residency{1, kMost / 2, alone} : Residency{1, kMost, device.slot(1)};
    // Over several rounds, too, fewer and faster workers leave less of the last one idle.
    if (each == 2 || each > kMost) return {2, kMost / 2, device.slot(2)};
  }
  // Three spread these evenly. Elsewhere they lose more by leaving no room for the next GEMM.
  const int blocks = each == 3 || (each == 6 && gemm.shallow_down) ? 3 : kMost;
  return {blocks, 1, device.slot(blocks)};
}

}  // namespace twinmoe::marlin::hopper
