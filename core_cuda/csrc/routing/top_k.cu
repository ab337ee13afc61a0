// Chooses each token's experts from its logits, a warp to a token.
#include "marlin/fragments.cuh"
#include "routing/launches.h"
#include "routing/scoring.h"

namespace twinmoe::gpu {
namespace {

template <class Combine>
__device__ float reduce_warp(float value, Combine combine) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

__device__ void compute_scores(const RouteProblem& problem, const float* logits, float* scores) {
  const auto for_each_expert = [&](auto body) {
    for (int expert = threadIdx.x; expert < problem.experts; expert += kLanes) body(expert);
  };
  for_each_expert(
      [&](int expert) { scores[expert] = biased_logit(problem, logits[expert], expert); });
  if (problem.softmax) {
    float largest = -INFINITY, total = 0;
    for_each_expert([&](int expert) { largest = fmaxf(largest, scores[expert]); });
    largest = reduce_warp(largest, [](float a, float b) { return fmaxf(a, b); });
    for_each_expert(
        [&](int expert) { total += scores[expert] = relative_exp(scores[expert], largest); });
    total = reduce_warp(total, [](float a, float b) { return a + b; });
    for_each_expert([&](int expert) { scores[expert] /= total; });
  } else {
    for_each_expert([&](int expert) { scores[expert] = sigmoid(scores[expert]); });
  }
  __syncwarp();
}

// Ties go to the lower index. Entry i is touched by lane i % 32 alone.
__device__ int take_best(Merit* merits, int count) {
  Merit best = kExcluded;
  int at = count;
  for (int i = threadIdx.x; i < count; i += kLanes) {
    if (merits[i] > best) best = merits[at = i];
  }
  const bool has_best = best == __reduce_max_sync(kWholeWarp, best);
  at = __reduce_min_sync(kWholeWarp, has_best ? at : count);
  if (at % kLanes == threadIdx.x) merits[at] = kExcluded;
  return at;
}

__global__ void __launch_bounds__(kLanes) top_k_kernel(const RouteProblem problem) {
  const int lane = threadIdx.x, token = blockIdx.x;
  float* const scores = reinterpret_cast<float*>(ptx::shared_memory());
  Merit* const experts = reinterpret_cast<Merit*>(scores + problem.experts);
  Merit* const groups = experts + problem.experts;
  ptx::follow_previous_kernel();
  compute_scores(problem, problem.logits + token * problem.experts, scores);

  // Taking a group excludes it from the groups, which is what admits its experts.
  const bool grouped = problem.top_groups < problem.groups;
  if (grouped) {
    for (int group = lane; group < problem.groups; group += kLanes) {
      groups[group] = group_merit(problem, scores, group);
    }
    for (int i = 0; i < problem.top_groups; ++i) take_best(groups, problem.groups);
    __syncwarp();
  }
  const int size = problem.experts / problem.groups;
  for (int expert = lane; expert < problem.experts; expert += kLanes) {
    const Merit own = merit(biased_score(problem, scores[expert], expert));
    experts[expert] = !grouped || groups[expert / size] == kExcluded ? own : kExcluded;
  }

  int32_t* const ids = problem.ids + token * problem.top_k;
  float total = 0;
  for (int i = 0; i < problem.top_k; ++i) {
    const int expert = take_best(experts, problem.experts);
    total += scores[expert];
    if (i % kLanes == lane) ids[i] = expert;
  }
  for (int i = lane; i < problem.top_k; i += kLanes) {
    problem.weights[token * problem.top_k + i] = final_weight(problem, scores[ids[i]], total);
  }
}

}  // namespace

void run(const RouteProblem& problem, Stream stream) {
  const Launcher launcher(stream);
  launch_logits(launcher, problem);
  const int shared_bytes = (2 * problem.experts + problem.groups) * 4;
  launcher.launch<top_k_kernel>(problem.tokens, kLanes, shared_bytes, problem);
}

}  // namespace twinmoe::gpu
