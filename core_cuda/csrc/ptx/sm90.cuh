// Mbarriers, which sm_80 has too, and Hopper's instructions: TMA, clusters, setmaxnreg and wgmma.
#pragma once

#include "ptx/memory.cuh"

namespace twinmoe::ptx {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// Separate from `kHasWgmma` because the tests' emulator runs both kinds of kernel from one build,
// and so sets both.
constexpr bool kMayLackWgmma = !kHasWgmma;
// The emulator runs a cluster's thread blocks one after the other, so there each works alone.
constexpr bool kClustersCooperate = true;

// Functions, as the emulator decides for each GPU. `Device::like_hopper` must agree on clusters.
#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 100;
#else
constexpr int kArchitecture = 0;
#endif
constexpr bool has_tma() { return kArchitecture >= 9; }
constexpr bool has_clusters() { return kArchitecture == 9 || kArchitecture == 10; }

// Orders ordinary accesses and cp.async (the generic proxy) with TMA and wgmma (the async proxy).
__device__ __forceinline__ void fence_proxy_async() {
  if constexpr (has_tma()) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// In shared memory. A phase ends when its count of arrivals is reached.
using Mbarrier = uint64_t;

__device__ __forceinline__ void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals)
               : "memory");
  fence_proxy_async();
}

// Read anew each time, so that nothing derived from it is kept in registers in between.
__device__ __forceinline__ int read_lane() {
  int lane;
  asm volatile("mov.u32 %0, %laneid;" : "=r"(lane));
  return lane;
}

// True in one lane of the warp.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.s32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// One arrival for each thread that calls it.
__device__ __forceinline__ void arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// One arrival on the same barrier of the cluster's thread block number `block`. Predicated, as a
// branch between wgmmas makes ptxas serialize them.
__device__ __forceinline__ void arrive_remotely_if(bool wanted, Mbarrier& barrier, unsigned block) {
  asm volatile(
      "{.reg .pred p; .reg .u32 remote; setp.ne.u32 p, %1, 0; mapa.shared::cluster.u32 remote, %0, "
      "%2;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(shared_address(&barrier)),
      "r"(int{wanted}), "r"(block)
      : "memory");
}

// One arrival, which also holds the phase open until TMA loads have brought `bytes`.
__device__ __forceinline__ void arrive_expect_tx(Mbarrier& barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// A 1D bulk copy, which needs no tensor map. It counts its bytes towards `barrier`'s expected ones.
__device__ __forceinline__ void tma_load(void* shared, const void* global, unsigned bytes,
                                         Mbarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Loads the box of a tensor map that starts at `at`; see common/tensor_map.cuh. A multicast goes to
// both thread blocks of a cluster of two, and counts its bytes on the `barrier` of each.
__device__ __forceinline__ void tma_load_box(void* shared, const void* map, const int (&at)[4],
                                             Mbarrier& barrier, uint64_t policy, bool multicast) {
#define TWINMOE_LOAD_BOX(qualifier, mask)                                                      \
  asm volatile(                                                                                \
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" qualifier  \
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6]" mask                                \
      ", %7;" ::"r"(shared_address(shared)),                                                   \
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(shared_address(&barrier)), \
      "l"(policy), "h"(uint16_t{0b11})                                                         \
      : "memory")
  if (multicast) {
    TWINMOE_LOAD_BOX(".multicast::cluster", ", %8");
  } else {
    TWINMOE_LOAD_BOX("", "");
  }
#undef TWINMOE_LOAD_BOX
}

// One arrival, once this thread's cp.async copies so far have landed.
__device__ __forceinline__ void cp_async_arrive(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Waits for the phase of this parity to end. Only this op's own running kernels can hold it up,
// and each try sleeps, so running out of tries means a bug. Trap, and do not hang the GPU.
__device__ __forceinline__ void wait(Mbarrier& barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define TWINMOE_TRY "mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra done;"
#else
#define TWINMOE_TRY \
  "mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @p bra done; nanosleep.u32 20;"
#endif
  asm volatile("{.reg .pred p; .reg .u32 tries; mov.u32 tries, 0; again: " TWINMOE_TRY
               "add.u32 tries, tries, 1; setp.lt.u32 p, tries, %2; @p bra again; trap;\n"
               "done: }" ::"r"(shared_address(&barrier)),
               "r"(parity), "n"(has_tma() ? 1 << 26 : 1 << 30)
               : "memory");
#undef TWINMOE_TRY
}

// `__syncthreads` for only some warps, with `threads` in all. `Id` 0 is `__syncthreads`'s own.
template <int Id>
__device__ __forceinline__ void named_barrier(int threads) {
  asm volatile("bar.sync %0, %1;" ::"n"(Id), "r"(threads) : "memory");
}

// Every warp of a cluster calls this once, after its thread block has initialized its mbarriers and
// before any write to distributed shared memory. The wait is not put off until such a write,
// because compute-sanitizer's racecheck ends it only when all warps are waiting.
__device__ __forceinline__ void cluster_sync() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

// Stores to the same address in the cluster's first thread block, and counts the bytes on that
// one's `barrier`. A plain store would need a fence, which takes microseconds while the memory is
// busy.
__device__ __forceinline__ void send_to_first_block(void* shared, const float (&values)[4],
                                                    Mbarrier& barrier) {
  asm volatile(
      "{.reg .u32 place, barrier;\n"
      "mapa.shared::cluster.u32 place, %0, 0; mapa.shared::cluster.u32 barrier, %1, 0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [place], {%2, %3, %4, %5}, [barrier];}" ::"r"(shared_address(shared)),
      "r"(shared_address(&barrier)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

__device__ __forceinline__ void send_to_first_block(void* shared, uint32_t word,
                                                    Mbarrier& barrier) {
  asm volatile(
      "{.reg .u32 place, barrier;\n"
      "mapa.shared::cluster.u32 place, %0, 0; mapa.shared::cluster.u32 barrier, %1, 0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %2, [barrier];}" ::
          "r"(shared_address(shared)),
      "r"(shared_address(&barrier)), "r"(word)
      : "memory");
}

// The other end of `send_to_first_block`: each thread expects `bytes`, and waits until all have
// come.
__device__ __forceinline__ void receive(Mbarrier& barrier, unsigned bytes, int parity = 0) {
  arrive_expect_tx(barrier, bytes);
  wait(barrier, parity);
  // `wait` acquires only from this thread block.
  asm volatile(
      "{.reg .pred p; mbarrier.test_wait.parity.acquire.cluster.shared.b64 p, [%0], %1;}" ::"r"(
          shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

template <int Registers>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// The low word of an operand's matrix descriptor: its address, in units of 16 bytes.
__device__ __forceinline__ uint32_t wgmma_descriptor(const void* rows) {
  return shared_address(rows) / 16 % (1 << 14);
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all committed groups but the newest `Pending`.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Inline PTX cannot loop over its operands, so these spell out the accumulators for each N.
// clang-format off
#define TWINMOE_FOUR(i) "+f"(d(i)), "+f"(d(i + 1)), "+f"(d(i + 2)), "+f"(d(i + 3))
#define TWINMOE_EIGHT(i) TWINMOE_FOUR(i), TWINMOE_FOUR(i + 4)
#define TWINMOE_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TWINMOE_NAMES_32 TWINMOE_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TWINMOE_NAMES_48 TWINMOE_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TWINMOE_NAMES_64 TWINMOE_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TWINMOE_NAMES_80 TWINMOE_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TWINMOE_NAMES_96 TWINMOE_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TWINMOE_NAMES_112 TWINMOE_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TWINMOE_NAMES_128 TWINMOE_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TWINMOE_NAMES_144 TWINMOE_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TWINMOE_NAMES_160 TWINMOE_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TWINMOE_NAMES_176 TWINMOE_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TWINMOE_NAMES_24 TWINMOE_NAMES_16 ", %8, %9, %10, %11"
#define TWINMOE_NAMES_40 TWINMOE_NAMES_32 ", %16, %17, %18, %19"
#define TWINMOE_NAMES_56 TWINMOE_NAMES_48 ", %24, %25, %26, %27"
#define TWINMOE_NAMES_72 TWINMOE_NAMES_64 ", %32, %33, %34, %35"
#define TWINMOE_NAMES_88 TWINMOE_NAMES_80 ", %40, %41, %42, %43"
#define TWINMOE_ACC_16 TWINMOE_EIGHT(0)
#define TWINMOE_ACC_32 TWINMOE_ACC_16, TWINMOE_EIGHT(8)
#define TWINMOE_ACC_48 TWINMOE_ACC_32, TWINMOE_EIGHT(16)
#define TWINMOE_ACC_64 TWINMOE_ACC_48, TWINMOE_EIGHT(24)
#define TWINMOE_ACC_80 TWINMOE_ACC_64, TWINMOE_EIGHT(32)
#define TWINMOE_ACC_96 TWINMOE_ACC_80, TWINMOE_EIGHT(40)
#define TWINMOE_ACC_112 TWINMOE_ACC_96, TWINMOE_EIGHT(48)
#define TWINMOE_ACC_128 TWINMOE_ACC_112, TWINMOE_EIGHT(56)
#define TWINMOE_ACC_144 TWINMOE_ACC_128, TWINMOE_EIGHT(64)
#define TWINMOE_ACC_160 TWINMOE_ACC_144, TWINMOE_EIGHT(72)
#define TWINMOE_ACC_176 TWINMOE_ACC_160, TWINMOE_EIGHT(80)
#define TWINMOE_ACC_24 TWINMOE_ACC_16, TWINMOE_FOUR(8)
#define TWINMOE_ACC_40 TWINMOE_ACC_32, TWINMOE_FOUR(16)
#define TWINMOE_ACC_56 TWINMOE_ACC_48, TWINMOE_FOUR(24)
#define TWINMOE_ACC_72 TWINMOE_ACC_64, TWINMOE_FOUR(32)
#define TWINMOE_ACC_88 TWINMOE_ACC_80, TWINMOE_FOUR(40)
#define TWINMOE_WGMMA(n, kind, flags, weights, descriptor, add)                       \
  asm volatile("{.reg .pred p; .reg .b64 b; setp.ne.u32 p, " add ", 0;\n"             \
               "mov.b64 b, " descriptor ";\n"                                         \
               "wgmma.mma_async.sync.aligned.m64n" #n kind                            \
               " {" TWINMOE_NAMES_##n "}, " weights ", b, p, " flags ";}"             \
               : TWINMOE_ACC_##n                                                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(kLayout), "r"(int{keep}))
#define TWINMOE_WIDTH(n, ...)                                                         \
  if constexpr (Tokens == n) {                                                        \
    using enum Operands;                                                              \
    if constexpr (Kind == kBf16) TWINMOE_WGMMA(n, "k16.f32.bf16.bf16", "1, 1, 0", __VA_ARGS__); \
    if constexpr (Kind == kF16) TWINMOE_WGMMA(n, "k16.f32.f16.f16", "1, 1, 0", __VA_ARGS__);    \
    if constexpr (Kind == kE4M3) TWINMOE_WGMMA(n, "k32.f32.e4m3.e4m3", "1, 1", __VA_ARGS__);    \
  }

// An instruction's K is 32 bytes.
enum class Operands { kBf16, kF16, kE4M3 };

constexpr int kSwizzled = -1;

// Starts d = a x b, plus d if `keep`, with M = 64 and N = `Tokens`. `d(i)` is the lane's
// accumulator i. `b` is a `wgmma_descriptor` of K-major rows of 128 bytes under the 128-byte
// swizzle, with `Stride` bytes from one n8 fragment to the next. Given a `CoreStride`, it is of
// unswizzled core matrices instead, which lie so many bytes apart along K.
template <int Tokens, Operands Kind, int Stride, int CoreStride = kSwizzled, class Acc>
__device__ __forceinline__ void wgmma(Acc d, const uint32_t (&a)[4], uint32_t b, bool keep) {
  // The descriptor's high word
  constexpr uint32_t kLayout = (CoreStride == kSwizzled) << 30 | Stride / 16;
  if constexpr (CoreStride != kSwizzled) b += CoreStride / 16 << 16;
  static_assert(Tokens % (Tokens < 96 ? 8 : 16) == 0 && Tokens >= 16 && Tokens <= 176);
  TWINMOE_WIDTH(16, "{%8, %9, %10, %11}", "{%12, %13}", "%14")
  TWINMOE_WIDTH(24, "{%12, %13, %14, %15}", "{%16, %17}", "%18")
  TWINMOE_WIDTH(32, "{%16, %17, %18, %19}", "{%20, %21}", "%22")
  TWINMOE_WIDTH(40, "{%20, %21, %22, %23}", "{%24, %25}", "%26")
  TWINMOE_WIDTH(48, "{%24, %25, %26, %27}", "{%28, %29}", "%30")
  TWINMOE_WIDTH(56, "{%28, %29, %30, %31}", "{%32, %33}", "%34")
  TWINMOE_WIDTH(64, "{%32, %33, %34, %35}", "{%36, %37}", "%38")
  TWINMOE_WIDTH(72, "{%36, %37, %38, %39}", "{%40, %41}", "%42")
  TWINMOE_WIDTH(80, "{%40, %41, %42, %43}", "{%44, %45}", "%46")
  TWINMOE_WIDTH(88, "{%44, %45, %46, %47}", "{%48, %49}", "%50")
  TWINMOE_WIDTH(96, "{%48, %49, %50, %51}", "{%52, %53}", "%54")
  TWINMOE_WIDTH(112, "{%56, %57, %58, %59}", "{%60, %61}", "%62")
  TWINMOE_WIDTH(128, "{%64, %65, %66, %67}", "{%68, %69}", "%70")
  TWINMOE_WIDTH(144, "{%72, %73, %74, %75}", "{%76, %77}", "%78")
  TWINMOE_WIDTH(160, "{%80, %81, %82, %83}", "{%84, %85}", "%86")
  TWINMOE_WIDTH(176, "{%88, %89, %90, %91}", "{%92, %93}", "%94")
}

// The same in E4M3 with N = 128, where A too is a descriptor of such rows. B is made of unswizzled
// core matrices, which lie `CoreStride` bytes apart along K.
template <int Stride, int CoreStride, class Acc>
__device__ __forceinline__ void wgmma_from_shared(Acc d, uint32_t a, uint32_t b, bool keep) {
  asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.u32 p, %68, 0;\n"
               "mov.b64 a, {%64, %65}; mov.b64 b, {%66, %67};\n"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
               " {" TWINMOE_NAMES_128 "}, a, b, p, 1, 1;}"
               : TWINMOE_ACC_128
               : "r"(a), "n"(1 << 30 | 1024 / 16), "r"(b + (CoreStride / 16 << 16)), "n"(Stride / 16),
                 "r"(int{keep}));
}
// clang-format on

}  // namespace twinmoe::ptx
