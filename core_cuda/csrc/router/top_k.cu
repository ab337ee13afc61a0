// Chooses each token's experts from its logits. A team scores them, and its first warp chooses. The
// team is a thread block where few tokens are bound by latency, and otherwise a warp. The result
// does not depend on its size.
#include <bit>

#include "common/fragments.cuh"
#include "common/launch.cuh"
#include "ptx/system.cuh"
#include "router/launches.h"
#include "router/scoring.h"

namespace twinmoe::gpu {
namespace {

template <bool ByWarp>
struct Team {
  static constexpr int kAtOnce = ByWarp ? 4 : 1;  // experts of a lane

  static __device__ int member() { return ByWarp ? threadIdx.x % kLanes : threadIdx.x; }
  static __device__ int size() { return ByWarp ? kLanes : blockDim.x; }
  static __device__ int in_block() { return ByWarp ? threadIdx.x / kLanes : 0; }
  static __device__ void sync() { ByWarp ? __syncwarp() : __syncthreads(); }

  static __device__ int token() {
    return ByWarp ? blockIdx.x * (blockDim.x / kLanes) + in_block() : blockIdx.x;
  }

  template <class Body>
  static __device__ void for_each(int count, Body body) {
#pragma unroll kAtOnce
    for (int i = member(); i < count; i += size()) body(i);
  }
};

// In shared memory. The biases are the thread block's, and the rest one token's.
struct Tables {
  float *bias, *selection_bias, *scores;
  Merit *experts, *groups;
  int* chosen;

  __device__ Tables(const RouteProblem& problem, int team)
      : bias(reinterpret_cast<float*>(ptx::pinned_shared_memory())),
        selection_bias(bias + problem.experts),
        scores(selection_bias + problem.experts + team * TopKLaunch::words_per_token(problem)),
        experts(reinterpret_cast<Merit*>(scores + problem.experts)),
        groups(experts + problem.experts),
        chosen(reinterpret_cast<int*>(groups + problem.groups)) {}
};

// A router's groups of `size` experts, each of which 2^`shift` lanes of a warp rate.
struct Groups {
  int size, shift;
};

template <class Body>
__device__ void for_each_in_warp(int count, Body body) {
#pragma unroll 1
  for (int i = threadIdx.x % kLanes; i < count; i += kLanes) body(i);
}

// Combines `value(i)` for all i below `count`. Every warp does so for itself.
template <class Value, class Combine>
__device__ float reduce(int count, float result, Value value, Combine combine) {
#pragma unroll 4
  for (int i = threadIdx.x % kLanes; i < count; i += kLanes) result = combine(result, value(i));
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    result = combine(result, __shfl_xor_sync(kWholeWarp, result, distance));
  }
  return result;
}

template <int Parts>
__device__ float add_parts(const float* first, int stride) {
  float parts[Parts], logit = 0;
#pragma unroll
  for (int i = 0; i < Parts; ++i) parts[i] = first[i * stride];
#pragma unroll
  for (const float part : parts) logit += part;
  return logit;
}

// Calls `body(expert, logit)`.
template <class Team, class Body>
__device__ void for_each_logit(const RouteProblem& problem, Body body) {
  const float* const logits = problem.logits_of(Team::token());
  const int count = problem.experts;
  const auto with = [&]<int Parts>() {
#pragma unroll 1
    for (int first = Team::member(); first < count; first += Team::kAtOnce * Team::size()) {
      float own[Team::kAtOnce];
#pragma unroll
      for (int i = 0; i < Team::kAtOnce; ++i)
        own[i] = add_parts<Parts>(logits + min(first + i * Team::size(), count - 1), count);
#pragma unroll
      for (int i = 0; i < Team::kAtOnce; ++i)
        if (first + i * Team::size() < count) body(first + i * Team::size(), own[i]);
    }
  };
  problem.parts() > 1 ? with.template operator()<RouteProblem::kMaxParts>()
                      : with.template operator()<1>();
}

template <class Team>
__device__ void compute_scores(const RouteProblem& problem, const Tables& tables) {
  const int count = problem.experts;
  float* const logits = reinterpret_cast<float*>(tables.experts);
  const auto record = [&](int i, float score) {
    tables.scores[i] = score;
    tables.experts[i] = merit(tables.selection_bias[i] + score);
  };
  for_each_logit<Team>(problem, [&](int i, float logit) { logits[i] = logit + tables.bias[i]; });
  if (problem.scoring == Scoring::kSoftmax) {
    Team::sync();
    const float largest = reduce(
        count, -INFINITY, [&](int i) { return logits[i]; },
        [](float a, float b) { return fmaxf(a, b); });
    Team::for_each(count, [&](int i) { tables.scores[i] = relative_exp(logits[i], largest); });
    Team::sync();
    const float total = reduce(
        count, 0, [&](int i) { return tables.scores[i]; }, [](float a, float b) { return a + b; });
    Team::sync();
    Team::for_each(count, [&](int i) { record(i, tables.scores[i] / total); });
  } else {
    Team::for_each(count, [&](int i) {
      const float own = logits[i];
      record(i, score_alone(problem, own));
      if (ranks_logits(problem)) tables.experts[i] = merit(own);
    });
  }
  Team::sync();
}

// Gives a warp the index of the highest merit at each `take`, and excludes it from then on. Ties go
// to the lower index.
//
// Lane l knows the best two of entries l, l + 32 and so on, and rescans once both are taken.
class Ranking {
 public:
  __device__ Ranking(Merit* merits, int count) : merits_(merits), count_(count) {}

  __device__ int take() {
    if (best_.index == kUnknown) scan();
    const Merit merit = __reduce_max_sync(kWholeWarp, best_.merit);
    const int index = __reduce_min_sync(kWholeWarp, best_.merit == merit ? best_.index : INT32_MAX);
    if (index == best_.index) merits_[index] = kExcluded, best_ = second_, second_.index = kUnknown;
    return index;
  }

 private:
  static constexpr int kUnknown = -1;

  struct Entry {
    Merit merit = kExcluded;
    int index = kUnknown;
  };

  __device__ void scan() {
    best_ = second_ = {kExcluded, INT32_MAX};
#pragma unroll 1
    for (int first = threadIdx.x % kLanes; first < count_; first += 4 * kLanes) {
#pragma unroll
      for (int i = first, n = 0; n < 4; i += kLanes, ++n) {
        const Merit merit = i < count_ ? merits_[i] : kExcluded;
        if (merit > second_.merit) second_ = {merit, i};
        if (merit > best_.merit) second_ = best_, best_ = {merit, i};
      }
    }
  }

  Merit* merits_;
  int count_;
  Entry best_, second_;
};

// Excludes the experts of every group that `top_groups` others outrank.
template <class Team>
__device__ void keep_best_groups(const RouteProblem& problem, const Tables& tables, Groups groups) {
  const int lanes = 1 << groups.shift, lane = Team::member() & (lanes - 1);
  const int own = Team::member() >> groups.shift, at_once = Team::size() >> groups.shift;
  // Each group starts elsewhere, or the lanes of a warp would meet in one bank.
  const int start = min(own * lanes % kLanes, groups.size - 1);
  const auto for_each_expert = [&](int group, auto body) {
#pragma unroll 1
    for (int i = start + lane; i < start + groups.size; i += lanes)
      body(group * groups.size + (i < groups.size ? i : i - groups.size));
  };
#pragma unroll 1
  for (int group = own; group - own < problem.groups; group += at_once) {
    BestTwo two;
    const auto add = [&](int i) { two.add(tables.selection_bias[i] + tables.scores[i]); };
    if (group < problem.groups) for_each_expert(group, add);
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      const float best = __shfl_xor_sync(kWholeWarp, two.best, distance);
      const float second = __shfl_xor_sync(kWholeWarp, two.second, distance);
      two.add(best), two.add(second);
    }
    if (lane == 0 && group < problem.groups) tables.groups[group] = two.rating(problem);
  }
  Team::sync();
#pragma unroll 1
  for (int group = own; group < problem.groups; group += at_once) {
    const Merit rating = tables.groups[group];
    int better = 0;
#pragma unroll 4
    for (int i = 0; i < problem.groups; ++i) better += tables.groups[i] >= rating + (i >= group);
    if (better >= problem.top_groups)
      for_each_expert(group, [&](int i) { tables.experts[i] = kExcluded; });
  }
  Team::sync();
}

// This and the next fill `chosen`, and give the sum of those experts' scores.
__device__ float take_best(const RouteProblem& problem, const Tables& tables) {
  Ranking ranking(tables.experts, problem.experts);
  float total = 0, score = 0;  // a score is added one iteration late, to hide its load
#pragma unroll 1
  for (int i = 0; i < problem.top_k; ++i) {
    const int expert = ranking.take();
    total += score, score = tables.scores[expert];
    if (threadIdx.x % kLanes == 0) tables.chosen[i] = expert;
  }
  __syncwarp();
  return total + score;
}

__device__ float take_listed(const RouteProblem& problem, const Tables& tables, int token) {
  for_each_in_warp(problem.top_k, [&](int i) { tables.chosen[i] = look_up(problem, token, i); });
  __syncwarp();
  float total = 0;
#pragma unroll 1
  for (int i = 0; i < problem.top_k; ++i) total += score_of(tables.scores, tables.chosen[i]);
  return total;
}

__device__ void choose(const RouteProblem& problem, const Tables& tables, int token) {
  const int first = token * problem.top_k;
  const float total =
      problem.vocabulary ? take_listed(problem, tables, token) : take_best(problem, tables);
  for_each_in_warp(problem.top_k, [&](int i) {
    problem.ids[first + i] = tables.chosen[i];
    problem.weights[first + i] = final_weight(problem, tables.scores, tables.chosen[i], total);
  });
  __syncwarp();  // one lane releases for all
  if (problem.routed_tokens && threadIdx.x % kLanes == 0)
    ptx::release_add(*problem.routed_tokens, 1);
}

__device__ void weigh_shared_expert(const RouteProblem& gate, int token) {
  const float* const logits = gate.logits_of(token);
  gate.gate_weights[token] = sigmoid(
      gate.parts() > 1 ? add_parts<RouteProblem::kMaxParts>(logits, 1) : add_parts<1>(logits, 1));
}

template <class Team>
__global__ void __launch_bounds__(TopKLaunch::kMaxThreads)
    top_k_kernel(const RouteProblem problem, Groups groups) {
  const Tables tables(problem, Team::in_block());
  const int token = Team::token();
  ptx::pdl_trigger();  // a shared expert can run beside the router
  // The logits kernel waited before it triggered, so the biases can be read before this wait.
#pragma unroll 1
  for (int expert = threadIdx.x; expert < problem.experts; expert += blockDim.x) {
    tables.bias[expert] = problem.bias.real_or_zero(expert);
    tables.selection_bias[expert] = problem.selection_bias.real_or_zero(expert);
  }
  __syncthreads();
  ptx::pdl_wait();
  if (token >= problem.tokens) return;
  if (problem.gate.data && Team::member() == Team::size() - 1)
    weigh_shared_expert(problem.of_gate(), token);
  compute_scores<Team>(problem, tables);
  if (problem.top_groups < problem.groups) keep_best_groups<Team>(problem, tables, groups);
  if (Team::member() < kLanes) choose(problem, tables, token);
}

}  // namespace

void launch(const Launcher& launcher, const TopKLaunch& top_k) {
  const RouteProblem& problem = top_k.problem;
  const int team = top_k.by_warp ? kLanes : top_k.config.threads;
  const unsigned lanes = std::clamp(team / problem.groups, 1, kLanes);
  const Groups groups{problem.experts / problem.groups, int(std::bit_width(lanes)) - 1};
  top_k.by_warp ? launcher.launch<top_k_kernel<Team<true>>>(top_k.config, problem, groups)
                : launcher.launch<top_k_kernel<Team<false>>>(top_k.config, problem, groups);
}

}  // namespace twinmoe::gpu
