#include "cpu/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <vector>

namespace twinmoe::cpu {
namespace {

constexpr int64_t kWorthAThread = 100'000;  // nanoseconds
constexpr int kRangesPerThread = 8;         // evens out threads of unequal speed

int max_threads() {
  const char* limit = std::getenv("OMP_NUM_THREADS");
  if (limit && std::atoi(limit) > 0) return std::atoi(limit);
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

}  // namespace

void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t threads = std::min({int64_t{max_threads()}, count, count * cost / kWorthAThread});
  if (threads <= 1) return body(0, count);

  const int64_t range = std::max<int64_t>(count / (threads * kRangesPerThread), 1);
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t begin; (begin = next.fetch_add(range)) < count;) {
      body(begin, std::min(begin + range, count));
    }
  };
  std::vector<std::future<void>> helpers;
  for (int i = 1; i < threads; ++i) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace twinmoe::cpu
