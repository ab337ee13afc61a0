// Chooses each token's experts from its logits. A team scores them, and its first warp chooses. The
// team is a thread block where few tokens are bound by latency, and otherwise a warp. The result
// does not depend on its size.
#include <bit>
#include <functional>

#include "common/fragments.cuh"
#include "common/launch.cuh"
#include "formats/quantize_activations.h"
#include "ptx/system.cuh"
#include "router/launches.h"
#include "router/scoring.h"

namespace twinmoe::gpu {
namespace {

// See `TopKLaunch::per_lane`.
template <int PerLane>
struct Team {
  static __device__ int member() { return PerLane ? threadIdx.x % kLanes : threadIdx.x; }
  static __device__ int size() { return PerLane ? kLanes : blockDim.x; }
  static __device__ int in_block() { return PerLane ? threadIdx.x / kLanes : 0; }
  static __device__ void sync() { PerLane ? __syncwarp() : __syncthreads(); }

  static __device__ int token() {
    return PerLane ? blockIdx.x * (blockDim.x / kLanes) + in_block() : blockIdx.x;
  }
};

// In shared memory. The biases are the thread block's, and the rest one token's.
struct Tables {
  float *bias, *selection_bias, *scores;
  Merit *experts, *groups;
  int* chosen;

  __device__ Tables(const RouteProblem& problem, int per_lane, int team) {
    const int length = TopKLaunch::table_length(problem, per_lane);
    bias = reinterpret_cast<float*>(ptx::pinned_shared_memory());
    selection_bias = bias + length;
    scores = selection_bias + length + team * TopKLaunch::words_per_token(problem, per_lane);
    experts = reinterpret_cast<Merit*>(scores + length);
    groups = experts + length;
    chosen = reinterpret_cast<int*>(groups + problem.groups);
  }
};

// A router's groups of `size` experts, each of which 2^`shift` lanes of a warp rate.
struct Groups {
  int size, shift;
};

template <class Body>
__device__ void for_each(int count, Body body) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
}

template <class Body>
__device__ void for_each_in_warp(int count, Body body) {
#pragma unroll 1
  for (int i = threadIdx.x % kLanes; i < count; i += kLanes) body(i);
}

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

using Sum = std::plus<float>;

template <class Combine>
__device__ float reduce_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

// Combines `value(i)` for all i below `count`. Every warp does so for itself.
template <class Value, class Combine>
__device__ float reduce(int count, float result, Value value, Combine combine) {
#pragma unroll 4
  for (int i = threadIdx.x % kLanes; i < count; i += kLanes) result = combine(result, value(i));
  return reduce_lanes(result, combine);
}

__device__ float add_parts(const RouteProblem& problem, int token, int expert) {
  float parts[RouteProblem::kMaxParts], logit = 0;
#pragma unroll
  for (int i = 0; i < RouteProblem::kMaxParts; ++i)
    parts[i] = i < problem.parts() ? problem.logits_of(token, i)[expert] : 0;
#pragma unroll
  for (const float part : parts) logit += part;
  return logit;
}

// These two fill `scores` and `experts`.
__device__ void compute_scores(Team<0>, const RouteProblem& problem, const Tables& tables) {
  const int count = problem.experts;
  const auto logit = [&](int i) { return add_parts(problem, blockIdx.x, i) + tables.bias[i]; };
  const auto record = [&](int i, float score) {
    tables.scores[i] = score;
    tables.experts[i] = merit(tables.selection_bias[i] + score);
  };
  if (problem.scoring == Scoring::kSoftmax) {
    float* const logits = reinterpret_cast<float*>(tables.experts);
    for_each(count, [&](int i) { logits[i] = logit(i); });
    __syncthreads();
    const float largest = reduce(count, -INFINITY, [&](int i) { return logits[i]; }, Larger());
    for_each(count, [&](int i) { tables.scores[i] = relative_exp(logits[i], largest); });
    __syncthreads();
    const float total = reduce(count, 0, [&](int i) { return tables.scores[i]; }, Sum());
    __syncthreads();
    for_each(count, [&](int i) { record(i, tables.scores[i] / total); });
  } else {
    for_each(count, [&](int i) {
      const float own = logit(i);
      record(i, score_alone(problem, own));
      if (ranks_logits(problem)) tables.experts[i] = merit(own);
    });
  }
}

// A lane holds experts l, l + 32 and so on, which `reduce` gives it too.
template <int N>
__device__ void compute_scores(Team<N> team, const RouteProblem& problem, const Tables& tables) {
  const int lane = team.member(), count = problem.experts;
  float values[N] = {};
  const auto each = [&](auto body) {
#pragma unroll
    for (int i = 0; i < N; ++i) body(values[i], i * kLanes + lane, i * kLanes < count - lane);
  };
  const auto add_part = [&](int part) {
    const float* const logits = problem.logits_of(team.token(), part);
    each([&](float& value, int expert, bool present) { value += present ? logits[expert] : 0; });
  };
  if (problem.parts() == 1) {
    add_part(0);
  } else {
#pragma unroll(kLanes / N)
    for (int part = 0; part < RouteProblem::kMaxParts; ++part) add_part(part);
  }
  each([&](float& value, int expert, bool present) {
    value = present ? value + tables.bias[expert] : -INFINITY;
  });

  const bool by_logits = ranks_logits(problem);
  if (by_logits) {
    each([&](float value, int expert, bool present) {
      tables.experts[expert] = present ? merit(value) : kExcluded;
    });
  }
  if (problem.scoring == Scoring::kSoftmax) {
    float largest = -INFINITY, total = 0, least = 1;
    each([&](float value, int, bool) { largest = fmaxf(largest, value); });
    largest = reduce_lanes(largest, Larger());
    each([&](float& value, int, bool present) {
      value = present ? relative_exp(value, largest) : 1;
      total += present ? value : 0, least = fminf(least, value);
    });
    const Divisor divisor{reduce_lanes(total, Sum())};
    if (least > 0x1p-90f) {  // so that nothing in `divide` underflows
      each([&](float& value, int, bool) { value = divisor.divide(value); });
    } else {
      each([&](float& value, int, bool) { value /= divisor.value; });
    }
  } else if (problem.scoring == Scoring::kSigmoid) {
    each([&](float& value, int, bool present) { value = sigmoid(present ? value : 0); });
  } else {
    each([&](float& value, int, bool present) { value = sqrt_softplus(present ? value : 0); });
  }
  each([&](float score, int expert, bool) { tables.scores[expert] = score; });
  if (by_logits) return;
  each([&](float score, int expert, bool present) {
    tables.experts[expert] = present ? merit(tables.selection_bias[expert] + score) : kExcluded;
  });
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

// The same in fewer instructions, but with more latency. Lane l knows the best of the N entries
// from l * N on, and the warp finds the next one together.
template <int N>
class SpanRanking {
 public:
  __device__ SpanRanking(Merit* merits, int) : merits_(merits) {
    const auto own = *reinterpret_cast<const Vector<Merit, N>*>(merits + lane_ * N);
#pragma unroll
    for (const Merit merit : own.at) best_ = max(best_, merit);
    __syncwarp();
  }

  __device__ int take() {
    const Merit top = __reduce_max_sync(kWholeWarp, best_);
    const int owner = __ffs(__ballot_sync(kWholeWarp, best_ == top)) - 1;
    Merit merit = lane_ < N ? merits_[owner * N + lane_] : kExcluded;
    const int place = __ffs(__ballot_sync(kWholeWarp, merit == top)) - 1;
    if (lane_ == place) merits_[owner * N + lane_] = merit = kExcluded;
    const Merit next = __reduce_max_sync(kWholeWarp, merit);
    if (lane_ == owner) best_ = next;
    return owner * N + place;
  }

 private:
  Merit* const merits_;
  const int lane_ = threadIdx.x % kLanes;
  Merit best_ = kExcluded;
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
template <int PerLane>
__device__ float take_best(const RouteProblem& problem, const Tables& tables) {
  std::conditional_t<PerLane == 0, Ranking, SpanRanking<std::max(PerLane, 1)>> ranking(
      tables.experts, problem.experts);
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

// Each further row of the grid chooses the same experts again, and takes a share of their panels.
__device__ void prefetch_heads(const RouteProblem& problem, const int* chosen) {
  const PanelHeads& heads = problem.heads;
  const unsigned sharers = gridDim.y - 1;
#pragma unroll 1
  for (unsigned i = blockIdx.y - 1 + threadIdx.x * sharers; i < problem.top_k * heads.panels;
       i += kLanes * sharers) {
    const int64_t expert = chosen[i / heads.panels],
                  panel = expert * heads.panels + i % heads.panels;
    if (expert >= 0) ptx::tma_prefetch(heads.codes + panel * heads.panel_bytes, heads.head_bytes);
  }
}

template <int PerLane>
__device__ void choose(const RouteProblem& problem, const Tables& tables, int token) {
  const int first = token * problem.top_k;
  const float total = problem.vocabulary ? take_listed(problem, tables, token)
                                         : take_best<PerLane>(problem, tables);
  if (PerLane == 0 && blockIdx.y > 0) return prefetch_heads(problem, tables.chosen);
  for_each_in_warp(problem.top_k, [&](int i) {
    problem.ids[first + i] = tables.chosen[i];
    problem.weights[first + i] = final_weight(problem, tables.scores, tables.chosen[i], total);
  });
  __syncwarp();  // one lane releases for all
  if (problem.routed_tokens && threadIdx.x % kLanes == 0)
    ptx::release_add(*problem.routed_tokens, 1);
}

// Left to itself, ptxas gives the widest too few registers.
template <int PerLane>
__global__ void __launch_bounds__(TopKLaunch::kMaxThreads, PerLane == TopKLaunch::kMaxPerLane)
    top_k_kernel(const RouteProblem problem, Groups groups) {
  const Team<PerLane> team{};
  const Tables tables(problem, PerLane, team.in_block());
  const int token = team.token();
  ptx::pdl_trigger();  // a shared expert can run beside the router
  // The logits kernel waited before it triggered, so the biases can be read before this wait.
  for_each(problem.experts, [&](int expert) {
    tables.bias[expert] = problem.bias.real_or_zero(expert);
    tables.selection_bias[expert] = problem.selection_bias.real_or_zero(expert);
  });
  __syncthreads();
  ptx::pdl_wait();
  if (token >= problem.tokens) return;
  if (problem.gate.data && blockIdx.y == 0 && team.member() == team.size() - 1)
    problem.gate_weights[token] = sigmoid(add_parts(problem.of_gate(), token, 0));
  compute_scores(team, problem, tables);
  team.sync();
  if (problem.top_groups < problem.groups) keep_best_groups<Team<PerLane>>(problem, tables, groups);
  if (team.member() < kLanes) choose<PerLane>(problem, tables, token);
}

}  // namespace

void launch(const Launcher& launcher, const TopKLaunch& top_k) {
  const RouteProblem& problem = top_k.problem;
  const int team = top_k.per_lane ? kLanes : top_k.config.threads;
  const unsigned lanes = std::clamp(team / problem.groups, 1, kLanes);
  const Groups groups{problem.experts / problem.groups, int(std::bit_width(lanes)) - 1};
  const auto with = [&]<int PerLane>(Team<PerLane>) {
    if (top_k.per_lane != PerLane) return;
    launcher.launch<top_k_kernel<PerLane>>(top_k.config, problem, groups);
  };
  with(Team<0>{}), with(Team<4>{}), with(Team<8>{}), with(Team<16>{}), with(Team<32>{});
}

}  // namespace twinmoe::gpu
