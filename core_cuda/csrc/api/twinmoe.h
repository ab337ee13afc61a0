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
  const TwinmoeNames* parsed;  // null, or for a call that repeats, its text as api/names.h reads it
} TwinmoeCall;

// Both return null, or an error message that lasts until the thread's next call.
// The scratch size depends on the shapes and options alone, and suits every device.
TWINMOE_EXPORT const char* twinmoe_scratch_bytes(const TwinmoeCall* call, int64_t* bytes);
TWINMOE_EXPORT const char* twinmoe_run(const TwinmoeCall* call);

// Separated by spaces; empty in a CPU-only build.
TWINMOE_EXPORT const char* twinmoe_cuda_architectures(void);

// One XLA FFI handler per platform runs every op.
TWINMOE_EXPORT void* twinmoe_xla_handler(int cuda);
TWINMOE_EXPORT void twinmoe_xla_api_version(int* major, int* minor);

#ifdef __cplusplus
}
#endif
