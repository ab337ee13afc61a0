// The C ABI of libtwinmoe.so. It serves the Python core, which validates every call first, and may
// change with any release.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TWINMOE_EXPORT __attribute__((visibility("default")))

enum { TWINMOE_MAX_RANK = 4, TWINMOE_CPU = -1 };

// Dense and row-major.
typedef struct {
  void* data;
  const char* dtype;  // NumPy's name for it
  int64_t rank;
  int64_t shape[TWINMOE_MAX_RANK];
} TwinmoeArray;

typedef struct TwinmoeNames TwinmoeNames;

typedef struct {
  const char* op;
  const char* names;           // of `arrays`, separated by spaces
  const TwinmoeArray* arrays;  // the operands that are given, the results, then "scratch"
  const char* options;         // "name=value", separated by spaces
  int64_t device;              // a CUDA ordinal, or TWINMOE_CPU
  void* stream;
  const TwinmoeNames* parsed;  // null, or the texts above as api/names.h has parsed them before
} TwinmoeCall;

// Both return null, or an error message that lasts until the thread's next call.
// The scratch size depends on the shapes and options alone, and suits every device.
TWINMOE_EXPORT const char* twinmoe_scratch_bytes(const TwinmoeCall* call, int64_t* bytes);
TWINMOE_EXPORT const char* twinmoe_run(const TwinmoeCall* call);

// See `gpu::Device` in common/device.h.
typedef struct {
  int32_t sms, major, shared_per_sm, shared_per_block, has_wgmma;
} TwinmoeGpu;

// The launches that `twinmoe_run` would make on such a GPU, as JSON that lasts until the thread's
// next call. It needs no GPU and reads no array, but their addresses must be distinct and aligned.
TWINMOE_EXPORT const char* twinmoe_explain(const TwinmoeCall* call, const TwinmoeGpu* gpu,
                                           const char** json);
// The table of GEMM variants, as JSON.
TWINMOE_EXPORT const char* twinmoe_variants(void);

// How many threads share the CPU calls that this thread makes from now on.
TWINMOE_EXPORT void twinmoe_set_cpu_threads(int count);

// Separated by spaces; empty in a CPU-only build.
TWINMOE_EXPORT const char* twinmoe_cuda_architectures(void);

// One rank of a buffer of the fused mode. Those that share an `id` differ in device or rank.
typedef struct {
  int32_t world, experts_each, hidden_size, top_k, max_tokens;
  int32_t id, rank, device;
  int32_t sms;     // that its kernels may take, or 0 for all
  double timeout;  // seconds
} TwinmoeMember;

enum { TWINMOE_HANDLE_BYTES = 64 };

// GPU memory that other processes can open by its handle, and that lasts as long as this one.
TWINMOE_EXPORT const char* twinmoe_allocate(int32_t device, int64_t bytes, void** address,
                                            char* handle);
TWINMOE_EXPORT const char* twinmoe_open(int32_t device, const char* handle, void** address);
TWINMOE_EXPORT const char* twinmoe_allow_access(int32_t device, int32_t owner);

// Every rank joins with the address of each one's region. Once all have, each verifies those.
TWINMOE_EXPORT int64_t twinmoe_region_bytes(const TwinmoeMember* member);
TWINMOE_EXPORT const char* twinmoe_join_buffer(const TwinmoeMember* member, void* const* regions);
TWINMOE_EXPORT const char* twinmoe_verify_buffer(int32_t id);
// Says that a rank raised where it could not tell the others, so that its next call does.
TWINMOE_EXPORT void twinmoe_note_error(int32_t id, int32_t rank);
// The failure that a finished call has met, if any.
TWINMOE_EXPORT const char* twinmoe_check_buffer(int32_t id);
// A rank on the CPU calls `check` while it waits, and gives up if that is not 0.
TWINMOE_EXPORT void twinmoe_set_interrupt_check(int (*check)(void));

// The same for the calls over collectives that were given this `monitor`. Clear it only after all
// of them have ended.
TWINMOE_EXPORT const char* twinmoe_check_monitor(int64_t id);
TWINMOE_EXPORT const char* twinmoe_clear_monitor(int64_t id);
// The failure of a call on this GPU that had no monitor, which is then forgotten. The first use on
// each GPU allocates, so it must come before any such call is recorded in a graph.
TWINMOE_EXPORT const char* twinmoe_take_failure(int32_t device);
// Why the statements do not fit that follow each rank's counts, in host memory. `device`
// is the one on which this rank wrote its own.
TWINMOE_EXPORT const char* twinmoe_judge_counts(void* counts, int32_t rank, int32_t world,
                                                int32_t device);

// An XLA FFI handler, which serves every op, or null for another `kind` than these:
//   cpu, cuda    run the call
//   recordable   as cuda, but XLA may record its launches in a graph, and replay them without it
//   reporting    as cuda, after twinmoe_take_failure
//   prepare      only twinmoe_take_failure, for the prepare stage
TWINMOE_EXPORT void* twinmoe_xla_handler(const char* kind);
TWINMOE_EXPORT void twinmoe_xla_api_version(int* major, int* minor);

#ifdef __cplusplus
}
#endif
