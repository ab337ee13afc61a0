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

// An operand has two ways to a thread's octets. `span` serves any row. For whole octets, `find`
// gives the addresses of one column in N rows, or null outside the operand. It has no branch for
// each row, which would make the rows wait for each other.
struct RowsOperand {
  const RowView& rows;
  RowBlock block;
  bool remainder = false;

  __device__ Dtype dtype() const { return rows.values.dtype; }
  __device__ bool whole() const { return true; }
  __device__ Span span(int row) const { return span_of(rows, block, row); }

  template <int N>
  __device__ __forceinline__ void place(unsigned (&places)[N], int first, int step) const {
#pragma unroll
    for (int i = 0; i < N; ++i) places[i] = block.first + min(first + i * step, block.count - 1);
    if (!rows.places) return;
#pragma unroll
    for (int i = 0; i < N; ++i) places[i] = rows.places[places[i]];
  }

  template <class T, int N>
  __device__ __forceinline__ void find(const T* (&sources)[N], int first, int step,
                                       int column) const {
    unsigned places[N];
    place(places, first, step);
    const T* const start = rows.values.as<T>() + column;
    const int count = column < rows.width ? block.count : 0;
#pragma unroll
    for (int i = 0; i < N; ++i)
      sources[i] =
          first + i * step < count ? start + uint64_t{places[i]} * unsigned(rows.stride) : nullptr;
  }
};

struct FactorOperand {
  const Factor& factor;
  int expert;
  bool remainder;

  __device__ Dtype dtype() const { return factor.dtype; }
  __device__ bool whole() const { return factor.whole(); }
  __device__ Span span(int row) const { return factor.span(expert, row); }

  template <class T, int N>
  __device__ __forceinline__ void find(const T* (&sources)[N], int first, int step,
                                       int column) const {
    const int second = factor.first_rank(1), width = factor.channels.width;
    const uint64_t before = uint64_t{unsigned(expert)} * unsigned(width);
    const T* const starts[] = {static_cast<const T*>(factor.parts[0]) + before * factor.ranks[0],
                               static_cast<const T*>(factor.parts[1]) + before * factor.ranks[1]};
    if (factor.is_b) {
      const int part = column >= second, own = column - part * second;
      const int rank = part ? factor.ranks[1] : factor.ranks[0],
                rows = own < rank ? factor.length : 0;
      const T* const start = (part ? starts[1] : starts[0]) + own;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int row = first + i * step;
        const auto place = Channels{width, nullptr, factor.channels.paired}(0, row);
        sources[i] = row < rows && place.part == part ? start + place.channel * rank : nullptr;
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int row = first + i * step, part = row >= second, own = row - part * second;
        const bool inside = own < (part ? factor.ranks[1] : factor.ranks[0]) && column < width;
        sources[i] = inside ? (part ? starts[1] : starts[0]) + (own * width + column) : nullptr;
      }
    }
  }
};

// A k-tile of an operand with `Outer` rows of the result, or columns. If `Transposed`, it is stored
// with K along its rows.
template <int Outer, int K, bool Transposed>
struct Stage {
  static constexpr int kRows = Transposed ? K : Outer, kColumns = Transposed ? Outer : K;

  Bfloat16 values[kRows][kColumns + kPadding];

  template <class Operand>
  __device__ __forceinline__ void load(const Operand& operand, int outer, int k) {
    constexpr int kEach = kColumns / kOctet, kStep = kThreads / kEach, kPasses = kRows / kStep;
    const int row = threadIdx.x / kEach, within = threadIdx.x % kEach * kOctet;
    const int first = (Transposed ? k : outer) + row, column = (Transposed ? outer : k) + within;
    const auto target = [&](int pass) -> HalfOctet& {
      return reinterpret_cast<HalfOctet&>(values[row + pass * kStep][within]);
    };
    const auto narrow = [&](const Octet& wide) {
      return narrow_octet<Bfloat16>(operand.remainder ? remainder_of(wide) : wide);
    };
    if (operand.whole() && operand.dtype() == Dtype::kBfloat16) [[likely]] {
      const Bfloat16* sources[kPasses];
      operand.find(sources, first, kStep, column);
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        ptx::cp_async_zfill_if(true, &target(i), sources[i], sources[i]);
    } else if (std::is_same_v<Operand, FactorOperand> && operand.whole() &&
               operand.dtype() == Dtype::kFloat32) {
      const float* sources[kPasses];
      operand.find(sources, first, kStep, column);
      Octet wide[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        wide[i] = sources[i] ? *reinterpret_cast<const Octet*>(sources[i]) : Octet{};
#pragma unroll
      for (int i = 0; i < kPasses; ++i) target(i) = narrow(wide[i]);
    } else {
#pragma unroll 1
      for (int i = 0; i < kPasses; ++i)
        target(i) = narrow(operand.span(first + i * kStep).load(column));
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

// The tile at (`m`, `n`) of left x right.
template <PlainTile Tile, bool LeftTransposed, bool RightTransposed, class Left, class Right>
__device__ __forceinline__ const Result<Tile>& multiply_tile(const Left& left, const Right& right,
                                                             int m, int n, int depth) {
  struct Stages {
    Stage<Tile.m, Tile.k, LeftTransposed> left;
    Stage<Tile.n, Tile.k, RightTransposed> right;
  };
  static_assert(sizeof(Stages) <= Tile.stage_bytes());
  constexpr int kM = Tile.m / Tile.warps_m, kN = Tile.n * Tile.warps_m / (kThreads / kLanes);
  const unsigned warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int own_m = warp % Tile.warps_m * kM, own_n = warp / Tile.warps_m * kN;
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

// Along the grid's x come a block's tiles of columns, which share its rows in L2, and then the
// blocks. Those along y divide the rows.
template <bool ToRank, bool Transposed>
__global__ void __launch_bounds__(kThreads, 3)
    product_kernel(const __grid_constant__ FactorProduct product) {
  using enum FactorProduct::Remainder;
  constexpr PlainTile kTile = ToRank ? kToRank : kFromRank;
  using Sums = Result<kTile>;
  const RowView& output = product.output;
  const unsigned tiles = ceil_div(output.width, kTile.n);
  const int index = blockIdx.x / tiles, n = blockIdx.x % tiles * kTile.n;
  ptx::pdl_wait_and_trigger();
  const RowBlock block = product.blocks[index];  // beside the count, though it may be past that
  if (index >= product.blocks.count()) return;
  const RowsOperand left{product.input, block, product.remainder == kOfInput};
  const FactorOperand right{product.factor, block.expert, product.remainder == kOfFactor};

  const int column = n + Sums::column(), count = column < output.width ? block.count : 0;
#pragma unroll 1
  for (int m = blockIdx.y * kTile.m; m < block.count; m += gridDim.y * kTile.m) {
    unsigned places[Sums::kPasses];
    RowsOperand{output, block}.place(places, m + Sums::row(0), Sums::kStep);
    const auto offset = [&](int pass) {
      return uint64_t{places[pass]} * unsigned(output.stride) + column;
    };
    // Holding the addends instead would leave registers for fewer thread blocks.
#pragma unroll
    for (int i = 0; i < Sums::kPasses; ++i) {
      if (product.addend && count)
        ptx::prefetch(static_cast<const uint16_t*>(product.addend) + offset(i));
    }
    // A factor that the product transposes is stored with K along its columns.
    const Sums& sums =
        multiply_tile<kTile, false, !Transposed>(left, right, m, n, product.input.width);
    HalfOctet addends[Sums::kPasses];
#pragma unroll
    for (int i = 0; i < Sums::kPasses; ++i)
      addends[i] = count ? product.added(offset(i)) : HalfOctet{};
#pragma unroll
    for (int i = 0; i < Sums::kPasses; ++i) {
      const int row = m + Sums::row(i);
      if (row < count) product.finish(block.first + row, offset(i), sums.octet(i), addends[i]);
    }
  }
}

template <bool OfB>
__global__ void __launch_bounds__(kThreads, 3)
    gradient_kernel(const __grid_constant__ FactorGradient problem) {
  constexpr PlainTile kTile = OfB ? kGradientOfB : kGradientOfA;
  using Sums = Result<kTile>;
  const int n = blockIdx.x * kTile.n, m = blockIdx.y * kTile.m, expert = blockIdx.z;
  ptx::pdl_wait_and_trigger();
  const RowBlock rows = problem.rows[expert];
  const Sums& sums = multiply_tile<kTile, true, true>(
      RowsOperand{problem.left, rows}, RowsOperand{problem.right, rows}, m, n, rows.count);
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
