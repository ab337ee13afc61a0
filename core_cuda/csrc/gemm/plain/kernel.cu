// The GEMMs of problem.h, with cp.async and mma.sync on every GPU. One of their sides is as short
// as a rank, so memory bounds them.
#include "common/fragments.cuh"
#include "common/launch.cuh"
#include "gemm/plain/problem.h"
#include "ptx/transpose.cuh"

namespace twinmoe::gemm {
namespace {

constexpr int kThreads = PlainTile::kThreads, kStages = PlainTile::kStages;
constexpr int kPadding = PlainTile::kPadding;

template <class Spans>
struct Operand {
  Spans spans;  // from a row's number
  Dtype dtype;
  bool whole;  // as all its spans are
  bool remainder;
};

template <class Spans>
Operand(Spans, Dtype, bool, bool) -> Operand<Spans>;

// A k-tile of an operand with `Outer` rows of the result, or columns. If `Transposed`, it is stored
// with K along its rows.
template <int Outer, int K, bool Transposed>
struct Stage {
  static constexpr int kRows = Transposed ? K : Outer, kColumns = Transposed ? Outer : K;

  Bfloat16 values[kRows][kColumns + kPadding];

  template <class Spans>
  __device__ __forceinline__ void load(const Operand<Spans>& operand, int outer, int k) {
    constexpr int kEach = kColumns / kOctet, kStep = kThreads / kEach, kPasses = kRows / kStep;
    const int row = threadIdx.x / kEach, within = threadIdx.x % kEach * kOctet;
    const int first = (Transposed ? k : outer) + row, column = (Transposed ? outer : k) + within;
    const auto target = [&](int pass) -> HalfOctet& {
      return reinterpret_cast<HalfOctet&>(values[row + pass * kStep][within]);
    };
    const auto narrow = [&](const Octet& wide) {
      return narrow_octet<Bfloat16>(operand.remainder ? remainder_of(wide) : wide);
    };
    // Null outside the operand.
    const auto find = [&]<class T>(T, int pass) {
      const Span span = operand.spans(first + pass * kStep);
      return span.holds(column) ? span.row.as<T>() + (column - span.begin) : nullptr;
    };
    // The first two ways keep all their loads in flight at once.
    if (operand.whole && operand.dtype == Dtype::kBfloat16) {
      const Bfloat16* sources[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i) sources[i] = find(Bfloat16{}, i);
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        ptx::cp_async_zfill_if(true, &target(i), sources[i], sources[i]);
    } else if (kPasses <= 4 && operand.whole && operand.dtype == Dtype::kFloat32) {  // a factor
      Octet wide[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        const float* const source = find(float{}, i);
        wide[i] = source ? *reinterpret_cast<const Octet*>(source) : Octet{};
      }
#pragma unroll
      for (int i = 0; i < kPasses; ++i) target(i) = narrow(wide[i]);
    } else {
#pragma unroll 1
      for (int i = 0; i < kPasses; ++i)
        target(i) = narrow(operand.spans(first + i * kStep).load(column));
    }
  }

  // Four 8 x 8 matrices from (`outer`, `k`) on: as an A fragment, or as two B fragments.
  template <bool IsA>
  __device__ __forceinline__ void read(uint32_t (&words)[4], int outer, int k) const {
    const int lane = threadIdx.x % kLanes, odd = lane / 8 % 2 * 8, later = lane / 16 * 8;
    outer += IsA ? odd : later, k += IsA ? later : odd;
    if constexpr (Transposed) {
      ptx::ldmatrix_transposed(words, &values[k + lane % 8][outer]);
    } else {
      ptx::ldmatrix(words, &values[outer + lane % 8][k]);
    }
  }
};

// The product of a tile, in shared memory, from which threads then take whole octets.
template <PlainTile Tile>
struct Result {
  static constexpr int kEach = Tile.n / kOctet, kStep = kThreads / kEach, kPasses = Tile.m / kStep;

  float values[Tile.m][Tile.n + kPadding];

  static __device__ int row(int pass) { return threadIdx.x / kEach + pass * kStep; }
  static __device__ int column() { return threadIdx.x % kEach * kOctet; }

  __device__ Octet octet(int pass) const {
    return reinterpret_cast<const Octet&>(values[row(pass)][column()]);
  }
};

// The tile at (`m`, `n`) of left x right. The warps divide its longer side.
template <PlainTile Tile, bool LeftTransposed, bool RightTransposed, class Left, class Right>
__device__ __forceinline__ const Result<Tile>& multiply_tile(const Left& left, const Right& right,
                                                             int m, int n, int depth) {
  struct Stages {
    Stage<Tile.m, Tile.k, LeftTransposed> left;
    Stage<Tile.n, Tile.k, RightTransposed> right;
  };
  static_assert(sizeof(Stages) <= Tile.stage_bytes());
  constexpr int kWarps = kThreads / kLanes;
  constexpr bool kAlongM = Tile.m > Tile.n;
  constexpr int kM = kAlongM ? Tile.m / kWarps : Tile.m, kN = kAlongM ? Tile.n : Tile.n / kWarps;
  const int warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int own_m = kAlongM ? warp * kM : 0, own_n = kAlongM ? 0 : warp * kN;
  const auto stages = reinterpret_cast<Stages*>(ptx::shared_memory());

  AccFragment acc[kM / kMmaM][kN / kMmaN] = {};
  const int k_tiles = ceil_div(depth, Tile.k);
#pragma unroll 1
  for (int next = 0; next < k_tiles + kStages - 1; ++next) {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();
    if (next < k_tiles) {
      stages[next % kStages].left.load(left, m, next * Tile.k);
      stages[next % kStages].right.load(right, n, next * Tile.k);
    }
    ptx::cp_async_commit();
    if (next < kStages - 1) continue;
    const Stages& stage = stages[(next + 1) % kStages];
#pragma unroll
    for (int k = 0; k < Tile.k; k += kMmaK) {
      uint32_t a[kM / kMmaM][4], b[4];
#pragma unroll
      for (int i = 0; i < kM / kMmaM; ++i)
        stage.left.template read<true>(a[i], own_m + i * kMmaM, k);
#pragma unroll
      for (int j = 0; j < kN / kMmaN; ++j) {
        if (j % 2 == 0) stage.right.template read<false>(b, own_n + j * kMmaN, k);
#pragma unroll
        for (int i = 0; i < kM / kMmaM; ++i)
          ptx::mma_bf16(acc[i][j].values, a[i], b[j % 2 * 2], b[j % 2 * 2 + 1]);
      }
    }
  }

  __syncthreads();
  auto& result = *reinterpret_cast<Result<Tile>*>(ptx::shared_memory());
#pragma unroll
  for (int i = 0; i < kM / 8; ++i) {
#pragma unroll
    for (int j = 0; j < kN / kMmaN; ++j) {
      float& pair = result.values[own_m + 8 * i + lane / 4][own_n + j * kMmaN + lane % 4 * 2];
      reinterpret_cast<Vector<float, 2>&>(pair) = {acc[i / 2][j].at(i % 2, 0),
                                                   acc[i / 2][j].at(i % 2, 1)};
    }
  }
  __syncthreads();
  return result;
}

__device__ __forceinline__ auto operand_of(const RowView& rows, RowBlock block, bool remainder) {
  return Operand{[&rows, block](int row) { return span_of(rows, block, row); }, rows.values.dtype,
                 /*whole=*/true, remainder};
}

// Along the grid's x come a block's tiles of columns, which share its rows in L2, and then the
// blocks. Those along y divide the rows.
template <bool ToRank, bool Transposed>
__global__ void __launch_bounds__(kThreads, 3)
    product_kernel(const __grid_constant__ FactorProduct product) {
  using enum FactorProduct::Remainder;
  constexpr PlainTile kTile = ToRank ? kToRank : kFromRank;
  using Sums = Result<kTile>;
  const Factor& factor = product.factor;
  const unsigned tiles = ceil_div(product.output.width, kTile.n);
  const int index = blockIdx.x / tiles, n = blockIdx.x % tiles * kTile.n;
  ptx::pdl_wait_and_trigger();
  if (index >= product.blocks.count()) return;
  const RowBlock block = product.blocks[index];
  const auto left = operand_of(product.input, block, product.remainder == kOfInput);
  const Operand right{[&](int row) { return factor.span(block.expert, row); }, factor.dtype,
                      factor.whole(), product.remainder == kOfFactor};

  const int column = n + Sums::column();
#pragma unroll 1
  for (int m = blockIdx.y * kTile.m; m < block.count; m += gridDim.y * kTile.m) {
    const auto inside = [&](int pass) {
      return m + Sums::row(pass) < block.count && column < product.output.width;
    };
    const auto row = [&](int pass) { return block.first + m + Sums::row(pass); };
    HalfOctet addends[Sums::kPasses];
#pragma unroll
    for (int i = 0; i < Sums::kPasses; ++i)
      addends[i] = product.addend && inside(i) ? product.addend[row(i)].words(column) : HalfOctet{};
    // A factor that the product transposes is stored with K along its columns.
    const Sums& sums =
        multiply_tile<kTile, false, !Transposed>(left, right, m, n, product.input.width);
#pragma unroll
    for (int i = 0; i < Sums::kPasses; ++i) {
      if (inside(i)) product.finish(row(i), column, sums.octet(i), addends[i]);
    }
  }
}

template <bool OfB>
__global__ void __launch_bounds__(kThreads, 4)
    gradient_kernel(const __grid_constant__ FactorGradient problem) {
  constexpr PlainTile kTile = OfB ? kGradientOfB : kGradientOfA;
  using Sums = Result<kTile>;
  const int n = blockIdx.x * kTile.n, m = blockIdx.y * kTile.m, expert = blockIdx.z;
  ptx::pdl_wait_and_trigger();
  const RowBlock rows = problem.rows[expert];
  const Sums& sums =
      multiply_tile<kTile, true, true>(operand_of(problem.left, rows, false),
                                       operand_of(problem.right, rows, false), m, n, rows.count);
#pragma unroll 1
  for (int i = 0; i < Sums::kPasses; ++i)
    problem.gradient.span(expert, m + Sums::row(i)).store(n + Sums::column(), sums.octet(i));
}

}  // namespace

void launch(const gpu::Launcher& launcher, const FactorProductLaunch& planned) {
  const auto with = [&]<bool ToRank>() {
    planned.product.transposed
        ? launcher.launch<product_kernel<ToRank, true>>(planned.config, planned.product)
        : launcher.launch<product_kernel<ToRank, false>>(planned.config, planned.product);
  };
  planned.to_rank ? with.template operator()<true>() : with.template operator()<false>();
}

void launch(const gpu::Launcher& launcher, const FactorGradientLaunch& planned) {
  planned.gradient.gradient.is_b
      ? launcher.launch<gradient_kernel<true>>(planned.config, planned.gradient)
      : launcher.launch<gradient_kernel<false>>(planned.config, planned.gradient);
}

}  // namespace twinmoe::gemm
