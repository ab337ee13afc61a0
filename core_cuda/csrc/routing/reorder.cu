// Act-order: copies each row's inputs into the order in which its expert's columns were packed.
#include "marlin/fragments.cuh"
#include "routing/launches.h"

namespace twinmoe::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsAtOnce = 8;  // that share a read of the order

using Eight = Vector<uint16_t, 8>;

// Rows pass through shared memory, so that global memory sees only whole vectors.
__global__ void __launch_bounds__(kThreads)
    reorder_kernel(const marlin::Projection projection, int rows_at_once) {
  ptx::follow_previous_kernel();
  if (blockIdx.x >= projection.blocks.count()) return;
  const RowBlock block = projection.blocks[blockIdx.x];
  const int first = block.first + blockIdx.y * rows_at_once;
  const int rows = min(block.first + block.count - first, rows_at_once);
  if (rows <= 0) return;

  const int vectors = projection.matrix.columns / 8;
  Eight* const staged = reinterpret_cast<Eight*>(ptx::shared_memory());
  const int lane = threadIdx.x % kLanes, own_row = first + min(lane, rows - 1);
  const int own_source = projection.input_rows ? projection.input_rows[own_row] : own_row;
  for (int row = 0; row < rows; ++row) {
    const int64_t source = __shfl_sync(kWholeWarp, own_source, row);
    for (int i = threadIdx.x; i < vectors; i += kThreads) {
      ptx::copy_async(staged + row * vectors + i,
                      static_cast<const Eight*>(projection.input) + source * vectors + i);
    }
  }
  ptx::commit_copies();

  int inputs[8];
  const auto read_order = [&](int vector) {
#pragma unroll
    for (int j = 0; j < 8; ++j)
      inputs[j] = projection.matrix.input_of(block.expert, 8 * min(vector, vectors - 1) + j);
  };
  read_order(threadIdx.x);
  ptx::wait_for_copies<0>();
  __syncthreads();

  for (int i = threadIdx.x; i < vectors; read_order(i += kThreads)) {
    for (int row = 0; row < rows; ++row) {
      Eight values;
#pragma unroll
      for (int j = 0; j < 8; ++j)
        values[j] = reinterpret_cast<const uint16_t*>(staged + row * vectors)[inputs[j]];
      static_cast<Vector<uint32_t, 4>*>(projection.output)[int64_t{first + row} * vectors + i] =
          bit_cast<Vector<uint32_t, 4>>(values);
    }
  }
}

}  // namespace

void launch_reorder(const Launcher& launcher, const marlin::Projection& projection, int max_blocks,
                    int block_rows) {
  const int row_bytes = 2 * projection.matrix.columns;
  if (row_bytes > launcher.device().shared_per_block) {
    throw std::invalid_argument("act-order rows this wide do not fit this GPU's shared memory");
  }
  const int rows_at_once = std::clamp((32 << 10) / row_bytes, 1, kRowsAtOnce);
  const dim3 grid(max_blocks, ceil_div(std::min(block_rows, projection.blocks.rows), rows_at_once));
  launcher.launch<reorder_kernel>(grid, kThreads, rows_at_once * row_bytes, projection,
                                  rows_at_once);
}

}  // namespace twinmoe::gpu
