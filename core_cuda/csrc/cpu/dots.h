// Float32 dot products. Each is summed in one fixed order, so a token's bits do not depend on the
// other tokens or on the number of threads.
#pragma once

// x86-64 guarantees only SSE2, so the hot loops are also built for AVX2 and picked at load time.
#if defined(__x86_64__) && !defined(__clang__)
#define TWINMOE_CPU_CLONES __attribute__((flatten, target_clones("arch=x86-64-v3", "default")))
#else
#define TWINMOE_CPU_CLONES
#endif

namespace twinmoe::cpu {

constexpr int kVectorWidth = 8;
constexpr int kDotRows = 4;

// sums[t][r] = inputs[t] . weights[r]. Rows are `length` long, a multiple of kVectorWidth.
void dot_rows(const float* weights, const float* inputs, int tokens, int length,
              float (*sums)[kDotRows]);

constexpr int kProductColumns = 2 * kVectorWidth;

// sums += left x right. `right` and `sums` have `columns`, a multiple of kProductColumns.
void add_products(const float* left, int left_stride, const float* right, int rows, int depth,
                  int columns, float* sums);

}  // namespace twinmoe::cpu
