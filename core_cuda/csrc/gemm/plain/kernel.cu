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

// Where N of a block's rows lie. Those past its end repeat the last, which spares a branch for
// each.
template <int N>
__device__ __forceinline__ void find_places(unsigned (&places)[N], const RowView& rows,
                                            RowBlock block, int first, int step) {
#pragma unroll
  for (int i = 0; i < N; ++i) places[i] = block.first + min(first + i * step, block.count - 1);
  if (!rows.places) return;
#pragma unroll
  for (int i = 0; i < N; ++i) places[i] = rows.places[places[i]];
}

// A kernel that runs `beside` the previous one waits only at its end, and in one thread block, so
// that the others make room.
__device__ __forceinline__ void run_in_order(bool beside, auto body) {
  if (!beside) ptx::pdl_wait();
  ptx::pdl_trigger();
  body();
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1) ptx::pdl_wait();
}

// A k-tile of an operand with `Outer` rows of the result, or columns. If `Transposed`, it is stored
// with K along its rows.
template <int Outer, int K, bool Transposed>
struct Stage {
  static constexpr int kRows = Transposed ? K : Outer, kColumns = Transposed ? Outer : K;
  static constexpr int kEach = kColumns / kOctet, kStep = kThreads / kEach;
  static constexpr int kPasses = ceil_div(kRows, kStep);

  // Where a thread's first octet lies in the operand. Its others are `kStep` rows apart.
  struct Cursor {
    int row, column;

    __device__ explicit Cursor(int outer)
        : row(threadIdx.x / kEach + (Transposed ? 0 : outer)),
          column(threadIdx.x % kEach * kOctet + (Transposed ? outer : 0)) {}

    static constexpr bool changes_rows() { return Transposed; }
    __device__ void advance() { (Transposed ? row : column) += K; }
  };

  Bfloat16 values[kRows][kColumns + kPadding];

  static __device__ bool has_share() { return kStep <= kRows || threadIdx.x < kRows * kEach; }

  __device__ HalfOctet& share(int pass) {
    return reinterpret_cast<HalfOctet*>(
        values[threadIdx.x / kEach + pass * kStep])[threadIdx.x % kEach];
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

// The loaders fill one stage after another, with zeros outside their operand. A small batch leaves
// an SM few warps, whose every instruction then counts, so little is worked out for each k-tile.
template <class Stage>
class RowsLoader {
 public:
  __device__ __forceinline__ RowsLoader(const RowView& rows, RowBlock block, int outer,
                                        bool remainder = false)
      : rows_(rows), block_(block), at_(outer), remainder_(remainder) {
    if (block.count) look_up();
  }

  __device__ __forceinline__ void load(Stage& stage) {
    const int count = at_.column < rows_.width ? block_.count - at_.row : 0;
    const auto offset = [&](int i) { return uint64_t{places_[i]} * unsigned(rows_.stride); };
    const Bfloat16* const start = rows_.values.as<Bfloat16>() + at_.column;
    if (rows_.values.dtype == Dtype::kBfloat16) [[likely]] {
#pragma unroll
      for (int i = 0; i < Stage::kPasses; ++i) {
        ptx::cp_async_zfill_if(stage.has_share(), &stage.share(i), start + offset(i),
                               i * Stage::kStep < count);
      }
    } else if (stage.has_share()) {
      HalfOctet words[Stage::kPasses];
#pragma unroll
      for (int i = 0; i < Stage::kPasses; ++i) {
        const auto source = reinterpret_cast<const HalfOctet*>(start + offset(i));
        words[i] = i * Stage::kStep < count ? *source : HalfOctet{};
      }
#pragma unroll
      for (int i = 0; i < Stage::kPasses; ++i) {
        const Octet wide = widen(words[i], Dtype::kFloat16);
        stage.share(i) = narrow_octet<Bfloat16>(remainder_ ? remainder_of(wide) : wide);
      }
    }
    at_.advance();
    if (Stage::Cursor::changes_rows()) look_up();  // a k-tile before it is needed
  }

 private:
  __device__ __forceinline__ void look_up() {
    find_places(places_, rows_, block_, at_.row, Stage::kStep);
  }

  const RowView& rows_;
  RowBlock block_;
  typename Stage::Cursor at_;
  bool remainder_;
  unsigned places_[Stage::kPasses];
};

template <class Stage, bool IsB>
class FactorLoader {
 public:
  __device__ __forceinline__ FactorLoader(const Factor& factor, int expert, int outer)
      : factor_(factor), expert_(expert), at_(outer) {
    look_up();
  }

  __device__ __forceinline__ void load(Stage& stage) {
#pragma unroll
    for (int i = 0; i < Stage::kPasses; ++i) {
      const int channel = IsB ? at_.row + i * Stage::kStep : at_.column;
      ptx::cp_async_zfill_if(stage.has_share(), &stage.share(i), sources_[i] + passed_,
                             sources_[i] && channel < factor_.length);
    }
    at_.advance();
    // K-tiles are evenly spaced, unless K runs through both parts.
    if (IsB ? factor_.length == factor_.channels.width : !at_.changes_rows()) {
      passed_ += 2 * (IsB ? Stage::kRows * factor_.ranks[0] : Stage::kColumns);
    } else {
      look_up();
    }
  }

 private:
  __device__ __forceinline__ void look_up() {
#pragma unroll
    for (int i = 0; i < Stage::kPasses; ++i)
      sources_[i] = factor_.find<IsB>(expert_, at_.row + i * Stage::kStep, at_.column);
  }

  const Factor& factor_;
  int expert_;
  typename Stage::Cursor at_;
  const char* sources_[Stage::kPasses];
  unsigned passed_ = 0;  // bytes from those
};

// The product of a tile, in shared memory, from which threads then take whole octets.
template <PlainTile Tile>
struct Result {
  static constexpr int kEach = Tile.n / kOctet, kStep = kThreads / kEach, kPasses = Tile.m / kStep;

  float values[Tile.warps_k][Tile.m][Tile.n + kPadding];

  static __device__ int row(int pass) { return threadIdx.x / kEach + pass * kStep; }
  static __device__ int column() { return threadIdx.x % kEach * kOctet; }

  __device__ Octet octet(int pass) const {
    Octet sums = reinterpret_cast<const Octet&>(values[0][row(pass)][column()]);
#pragma unroll
    for (int part = 1; part < Tile.warps_k; ++part)
      sums += reinterpret_cast<const Octet&>(values[part][row(pass)][column()]);
    return sums;
  }
};

// One tile of left x right.
template <PlainTile Tile, class Left, class Right>
__device__ __forceinline__ const Result<Tile>& multiply_tile(auto left, auto right, int depth) {
  struct Stages {
    Left left;
    Right right;
  };
  static_assert(sizeof(Stages) <= Tile.stage_bytes());
  constexpr int kWarpsN = kThreads / kLanes / Tile.warps_m / Tile.warps_k;
  constexpr int kM = Tile.m / Tile.warps_m, kN = Tile.n / kWarpsN, kK = Tile.k / Tile.warps_k;
  const unsigned warp = threadIdx.x / kLanes, lane = threadIdx.x % kLanes;
  const int own_m = warp % Tile.warps_m * kM, own_n = warp / Tile.warps_m % kWarpsN * kN;
  const int part = warp / Tile.warps_m / kWarpsN % Tile.warps_k;
  const auto stages = reinterpret_cast<Stages*>(ptx::pinned_shared_memory());

  AccFragment acc[kM / kMmaM][kN / kMmaN] = {};
  const int k_tiles = ceil_div(depth, Tile.k);
#pragma unroll 1
  for (int next = 0, slot = 0; next < k_tiles + kStages - 1; ++next) {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();
    if (next < k_tiles) left.load(stages[slot].left), right.load(stages[slot].right);
    ptx::cp_async_commit();
    if (++slot == kStages) slot = 0;
    if (next < kStages - 1) continue;
    const Stages& stage = stages[slot];
#pragma unroll
    for (int step = 0; step < kK; step += kMmaK) {
      const int k = part * kK + step;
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
  auto& result = *reinterpret_cast<Result<Tile>*>(stages);
#pragma unroll
  for (int i = 0; i < kM / 8; ++i) {
#pragma unroll
    for (int j = 0; j < kN / kMmaN; ++j) {
      float& pair = result.values[part][own_m + 8 * i + lane / 4][own_n + j * kMmaN + lane % 4 * 2];
      reinterpret_cast<Vector<float, 2>&>(pair) = {acc[i / 2][j].at(i % 2, 0),
                                                   acc[i / 2][j].at(i % 2, 1)};
    }
  }
  __syncthreads();
  return result;
}

// Along the grid's x come the blocks. The thread blocks along y divide an expert's octets.
__global__ void __launch_bounds__(FactorCopyLaunch::kThreads, 4)
    copy_kernel(const __grid_constant__ FactorCopy copy, bool beside) {
  run_in_order(beside, [&] {
    if (int(blockIdx.x) >= copy.blocks.count() || !copy.falls_to(blockIdx.x)) return;
    const int expert = copy.blocks[blockIdx.x].expert;
#pragma unroll 1
    for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < copy.octets();
         i += gridDim.y * blockDim.x)
      copy(expert, i);
  });
}

// Along the grid's x come a block's tiles of columns, which share its rows in L2, and then the
// blocks. Those along y divide the rows.
template <bool ToRank, bool IsB, bool Transposed>
__global__ void __launch_bounds__(kThreads, 2)
    product_kernel(const __grid_constant__ FactorProduct product) {
  constexpr PlainTile kTile = ToRank ? kToRank : kWide;
  using Left = Stage<kTile.m, kTile.k, false>;
  using Right = Stage<kTile.n, kTile.k, !Transposed>;  // a transposed A has K along its columns
  using Sums = Result<kTile>;
  const RowView& output = product.output;
  const unsigned tiles = ceil_div(output.width, kTile.n);
  const int index = blockIdx.x / tiles, n = blockIdx.x % tiles * kTile.n;
  ptx::pdl_wait_and_trigger();
  const RowBlock block = product.blocks[index];  // beside the count, though it may be past that
  if (index >= product.blocks.count()) return;

  const int column = n + Sums::column(), count = column < output.width ? block.count : 0;
#pragma unroll 1
  for (int m = blockIdx.y * kTile.m; m < block.count; m += gridDim.y * kTile.m) {
    unsigned places[Sums::kPasses];
    find_places(places, output, block, m + Sums::row(0), Sums::kStep);
    const auto offset = [&](int pass) {
      return uint64_t{places[pass]} * unsigned(output.stride) + column;
    };
    // Holding the addends instead would leave registers for fewer thread blocks.
#pragma unroll
    for (int i = 0; i < Sums::kPasses; ++i) {
      if (product.addend && count)
        ptx::prefetch(static_cast<const uint16_t*>(product.addend) + offset(i));
    }
    const Sums& sums = multiply_tile<kTile, Left, Right>(
        RowsLoader<Left>(product.input, block, m, product.remainder),
        FactorLoader<Right, IsB>(product.factor, block.expert, n), product.input.width);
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
__device__ __forceinline__ void differentiate(const FactorGradient& problem, unsigned expert,
                                              unsigned tile) {
  constexpr PlainTile kTile = OfB ? kGradientOfB : kGradientOfA;
  using Left = Stage<kTile.m, kTile.k, true>;
  using Right = Stage<kTile.n, kTile.k, true>;
  using Sums = Result<kTile>;
  const Factor& gradient = problem.gradient;
  const unsigned rank_tiles = ceil_div(gradient.rank(), OfB ? kTile.n : kTile.m);
  const int m = (OfB ? tile / rank_tiles : tile % rank_tiles) * kTile.m;
  const int n = (OfB ? tile % rank_tiles : tile / rank_tiles) * kTile.n;
  const RowBlock rows = problem.rows[expert];
  const Sums& sums =
      multiply_tile<kTile, Left, Right>(RowsLoader<Left>(problem.left, rows, m),
                                        RowsLoader<Right>(problem.right, rows, n), rows.count);
  if (gradient.whole()) [[likely]] {
    const unsigned bytes = gradient.dtype == Dtype::kFloat32 ? 4 : 2;
#pragma unroll
    for (int i = 0; i < Sums::kPasses; ++i) {
      const char* const target =
          gradient.find<OfB>(expert, m + Sums::row(i), n + Sums::column(), bytes);
      if (target) Row{{target, gradient.dtype}}.store(0, sums.octet(i));
    }
  } else {
#pragma unroll 1
    for (int i = 0; i < Sums::kPasses; ++i)
      gradient.span(expert, m + Sums::row(i)).store(n + Sums::column(), sums.octet(i));
  }
}

template <bool OfB>
__global__ void __launch_bounds__(kThreads, 3)
    gradient_kernel(const __grid_constant__ FactorGradient problem, bool beside,
                    bool experts_first) {
  const unsigned x = blockIdx.x, y = blockIdx.y;
  run_in_order(beside,
               [&] { differentiate<OfB>(problem, experts_first ? x : y, experts_first ? y : x); });
}

}  // namespace

void launch(const gpu::Launcher& launcher, const FactorCopyLaunch& planned) {
  launcher.launch<copy_kernel>(planned.config, planned.copy, planned.beside);
}

void launch(const gpu::Launcher& launcher, const FactorProductLaunch& planned) {
  const auto& [config, product, to_rank] = planned;
  const auto with = [&]<bool IsB, bool Transposed>() {
    planned.to_rank
        ? launcher.launch<product_kernel<true, IsB, Transposed>>(planned.config, planned.product)
        : launcher.launch<product_kernel<false, IsB, Transposed>>(planned.config, planned.product);
  };
  if (product.factor.is_b) return with.template operator()<true, false>();
  if (product.transposed) return with.template operator()<false, true>();
  launcher.launch<product_kernel<false, false, false>>(config, product);
}

void launch(const gpu::Launcher& launcher, const FactorGradientLaunch& planned) {
  const auto& [config, problem, beside, experts_first] = planned;
  problem.gradient.is_b
      ? launcher.launch<gradient_kernel<true>>(config, problem, beside, experts_first)
      : launcher.launch<gradient_kernel<false>>(config, problem, beside, experts_first);
}

}  // namespace twinmoe::gemm
