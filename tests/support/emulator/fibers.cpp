// Runs a grid one block at a time, in a shuffled order, with a fiber for each thread. A cluster's
// first block runs last, and finds what the others have written to its shared memory.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr size_t kStackBytes = 64 << 10, kGuardBytes = 4096;
constexpr char kPoison = -1;  // NaN in every float type

struct Warp {
  Barrier barrier{32, 0, 0};
  char messages[2][32][kMessageBytes];  // two sets, as a lane can be one exchange ahead
};

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  const Barrier* barrier;
  int generation;
  bool done;
  std::deque<std::vector<std::pair<void*, const void*>>> copies;  // the last group is open

  bool can_run() const { return !done && (!barrier || barrier->generation != generation); }
};

jmp_buf scheduler;
std::vector<Fiber> fibers(1024);
std::vector<Warp> warps;
std::array<Barrier, 16> named_barriers;
Barrier pauses;
int thread_count;
std::vector<char> shared, first_shared;
const std::function<void()>* current_kernel;
std::mt19937 shuffler;

// swapcontext would make a system call at every switch, for the signal mask.
[[gnu::noinline]] void switch_context(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void yield_until_past(const Barrier& barrier, int generation) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.barrier = &barrier;
  fiber.generation = generation;
  switch_context(fiber.context, scheduler);
  fiber.barrier = nullptr;
}

void arrive_and_wait(Barrier& barrier) {
  const int generation = barrier.generation;
  barrier.arrive();
  yield_until_past(barrier, generation);
}

// A fiber serves the same thread of one block after another.
void serve_blocks() {
  for (Fiber& fiber = fibers[threadIdx.x];; fiber.done = true) {
    switch_context(fiber.context, scheduler);
    (*current_kernel)();
  }
}

void create_fiber(Fiber& fiber) {
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&entry, serve_blocks, 0);
  if (!_setjmp(scheduler)) setcontext(&entry);
}

void start_fiber(Fiber& fiber) {
  threadIdx.x = &fiber - fibers.data();
  if (!fiber.stack) create_fiber(fiber);
  fiber.barrier = nullptr;
  fiber.done = false;
  fiber.copies.assign(1, {});
}

// Takes a warp as far as it can go alone, so that it races ahead of the others.
bool run_warp(int warp) {
  const int flip = shuffler() % 2 * 31;
  bool ran = false;
  for (bool running = true; std::exchange(running, false);) {
    for (int lane = 0; lane < 32; ++lane) {
      threadIdx.x = warp * 32 + (lane ^ flip);
      if (!fibers[threadIdx.x].can_run()) continue;
      switch_context(scheduler, fibers[threadIdx.x].context);
      ran = running = true;
    }
  }
  return ran;
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

void run_block(size_t shared_bytes) {
  warps.assign(thread_count / 32, {});
  named_barriers = {};
  std::for_each_n(fibers.begin(), thread_count, start_fiber);
  for (bool running = true; std::exchange(running, false);) {
    for (const int warp : shuffled(warps.size())) running |= run_warp(warp);
    if (std::exchange(pauses.arrived, 0)) {
      ++pauses.generation;
      running = true;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
  for (int thread = 0; thread < thread_count; ++thread) require(fibers[thread].done, "deadlock");
  require(std::count(shared.begin() + shared_bytes, shared.end(), kPoison) == kGuardBytes,
          "write past the end of shared memory");
}

}  // namespace

void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "emulator: %s (block %u, thread %u)\n", fault, blockIdx.x, threadIdx.x);
  abort();
}

void run_grid(dim3 grid, bool clustered, int threads, size_t shared_bytes,
              const std::function<void()>& kernel) {
  gridDim = grid;
  blockDim = threads;
  thread_count = threads;
  current_kernel = &kernel;
  const unsigned each = clustered ? grid.y : 1, clusters_in_y = grid.y / each;
  for (const int cluster : shuffled(grid.x * clusters_in_y * grid.z)) {
    first_shared.assign(shared_bytes + kGuardBytes, kPoison);
    for (unsigned rank = each; rank-- > 0;) {
      blockIdx = {cluster % grid.x, cluster / grid.x % clusters_in_y + rank,
                  cluster / grid.x / clusters_in_y};
      rank ? shared.assign(first_shared.size(), kPoison) : shared.swap(first_shared);
      run_block(shared_bytes);
    }
  }
}

void sync_threads(int barrier, int threads) {
  named_barriers.at(barrier).participants = threads;
  arrive_and_wait(named_barriers[barrier]);
}

void sync_block() { sync_threads(0, thread_count); }

void wait_for_next_generation(const Barrier& barrier) {
  yield_until_past(barrier, barrier.generation);
}

void pause() {
  pauses.arrived = 1;
  wait_for_next_generation(pauses);
}

char* shared_memory() { return shared.data(); }
char* first_shared_memory() { return (blockIdx.y ? first_shared : shared).data(); }

void start_copy(void* target, const void* source) {
  require((uintptr_t(target) | uintptr_t(source)) % 16 == 0, "misaligned copy");
  memset(target, kPoison, 16);
  fibers[threadIdx.x].copies.back().emplace_back(target, source);
}

void cp_async_commit() { fibers[threadIdx.x].copies.emplace_back(); }

void finish_copies(size_t pending_groups) {
  for (auto& groups = fibers[threadIdx.x].copies; groups.size() > pending_groups + 1;
       groups.pop_front()) {
    for (const auto& [target, source] : groups.front()) memcpy(target, source, 16);
  }
}

const char* exchange(const void* value, size_t bytes, void (*finish)(const char*)) {
  Warp& warp = warps[threadIdx.x / 32];
  auto& messages = warp.messages[warp.barrier.generation % 2];
  memcpy(messages[lane()], value, bytes);
  if (finish && warp.barrier.arrived == 31) finish(messages[0]);
  arrive_and_wait(warp.barrier);
  return messages[0];
}

}  // namespace emulator

extern "C" void emulator_configure(int sm_count, int shared_per_sm, int major) {
  emulator::major = major;
  emulator::sm_count = sm_count;
  emulator::shared_per_sm = shared_per_sm;
}
