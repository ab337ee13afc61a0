// Quantizing on the GPU. A thread block copies its tile into shared memory, so that the weights are
// read once and all their loads are in flight together.
#include "common/launch.cuh"
#include "formats/quantize_tile.h"
#include "ptx/memory.cuh"

namespace twinmoe::gpu {
namespace {

struct ThreadBlock {
  // A thread keeps to its line, so that what depends only on that is worked out once.
  template <class Body>
  static __device__ __forceinline__ void for_each(int shift, int count, Body body) {
    const int step = max(int(blockDim.x) >> shift, 1);
#pragma unroll 1
    for (int line = threadIdx.x & ((1 << shift) - 1); line < 1 << shift; line += blockDim.x) {
#pragma unroll 1
      for (int i = threadIdx.x >> shift; i < count; i += step) body(line, i);
    }
  }

  static __device__ void sync() { __syncthreads(); }
  static __device__ void raise(int& target, int value) { atomicMax(&target, value); }
};

// Starts the copy. The even rows come first, so that neighbouring pairs lie in different banks.
__device__ __forceinline__ TileRows stage(TileRows source, int rows, int row_bytes, char* shared,
                                          int stride) {
  const TileRows copy{shared, shared + max(rows, 0) / 2 * stride, stride};
  const int shift = rows > 8 ? 3 : 6, lanes = 1 << shift;  // that share a row
#pragma unroll 1
  for (int row = threadIdx.x >> shift; row < rows; row += blockDim.x >> shift) {
    const char* const from = source.at(row);
    char* const to = const_cast<char*>(copy.at(row));
#pragma unroll 1
    for (int at = (threadIdx.x & (lanes - 1)) * 16; at < row_bytes; at += lanes * 16)
      ptx::cp_async(to + at, from + at);
  }
  ptx::cp_async_commit();
  return copy;
}

template <class Codec>
__global__ void __launch_bounds__(QuantizeLaunch::kMaxThreads, 4)
    quantize_kernel(const __grid_constant__ QuantizeProblem problem, QuantizeProblem::Tile tile,
                    bool staged) {
  char* const shared = ptx::shared_memory();
  const TileQuantizer<Codec, ThreadBlock> quantizer(problem, tile, blockIdx.y, blockIdx.x, shared);
  TileRows weights = quantizer.source();
  ptx::pdl_wait_and_trigger();
  if (staged) {
    weights =
        stage(weights, quantizer.rows(), quantizer.columns() * problem.weights[0].element_bytes(),
              shared + tile.table_bytes(), QuantizeLaunch::row_stride(problem, tile));
  }
  quantizer.prepare();
  ptx::cp_async_wait<0>();
  __syncthreads();
  quantizer.run(weights);
}

}  // namespace

void launch(const Launcher& launcher, const QuantizeLaunch& quantize) {
  const QuantizeProblem& problem = quantize.problem;
  with_codec(problem.result.format, Dtype::kInt32, [&]<class Codec>(Codec) {
    if constexpr (Codec::kScales != Scales::kNone)
      launcher.launch<quantize_kernel<Codec>>(quantize.config, problem, problem.tile(),
                                              quantize.staged);
  });
}

}  // namespace twinmoe::gpu
