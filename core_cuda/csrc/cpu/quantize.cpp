// Quantizes weights on the CPU, a thread to a tile.
#include <atomic>
#include <vector>

#include "cpu/parallel.h"
#include "formats/quantize_tile.h"

namespace twinmoe::cpu {
namespace {

struct OneThread {
  static void for_each(int shift, int count, auto body) {
    for (int line = 0; line < 1 << shift; ++line)
      for (int i = 0; i < count; ++i) body(line, i);
  }

  static void sync() {}

  // Other tiles' threads raise a matrix's span too.
  static void raise(int& target, int value) {
    const std::atomic_ref shared(target);
    int seen = shared.load(std::memory_order_relaxed);
    while (seen < value && !shared.compare_exchange_weak(seen, value)) continue;
  }
};

}  // namespace

void run(const QuantizeProblem& problem) {
  const QuantizeProblem::Tile tile = problem.tile();
  const int64_t tiles = int64_t{problem.experts} * tile.in_all;
  with_codec(problem.result.format, Dtype::kInt32, [&]<class Codec>(Codec) {
    if constexpr (Codec::kScales != Scales::kNone) {
      parallel_for(tiles, 5 * tile.rows() * tile.columns, [&](int64_t begin, int64_t end) {
        std::vector<Vector<char, 16>> tables(tile.table_bytes() / 16);
        for (int64_t i = begin; i < end; ++i) {
          const TileQuantizer<Codec, OneThread> quantizer(problem, tile, i / tile.in_all,
                                                          i % tile.in_all, tables[0].at);
          quantizer.prepare();
          quantizer.run(quantizer.source());
        }
      });
    }
  });
}

}  // namespace twinmoe::cpu
