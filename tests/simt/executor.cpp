#include "executor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "fibre.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
namespace {

constexpr int kWarp = 32, kMostThreads = 1024;
constexpr size_t kMostSharedBytes = 48 << 10;

enum class State { Ready, Exchanging, AtBarrier, Done };

struct Thread {
  Fibre fibre;
  State state;
  uint32_t offered;
  const char* file;
  int line;
};

struct SharedArray {
  const void* key;
  size_t bytes;
  std::unique_ptr<void, decltype(&std::free)> memory;
};

std::mutex one_grid_at_a_time;
std::minstd_rand random_order;
Fibre scheduler;
Thread threads[kMostThreads];
uint32_t exchanged[kWarp];
std::vector<SharedArray> shared_arrays;
const std::function<void()>* running_kernel;
const char* fault_message;

[[noreturn]] void fail(const std::string& message) { throw std::runtime_error("simt: " + message); }

void pause(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  thread.fibre.switch_to(scheduler);
}

void thread_main() {
  Fibre::arrive();
  (*running_kernel)();
  pause(State::Done);
}

// Runs a warp until its threads have finished or wait at a barrier.
void run_warp(int first, int flip) {
  for (;;) {
    int exchanging = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + (lane ^ flip);
      Thread& thread = threads[threadIdx.x];
      if (thread.state == State::Ready) scheduler.switch_to(thread.fibre);
      if (fault_message) fail(fault_message);
      exchanging += thread.state == State::Exchanging;
    }
    if (exchanging == 0) return;
    if (exchanging < kWarp) fail("a shuffle that part of its warp does not reach");
    for (int lane = 0; lane < kWarp; ++lane) {
      exchanged[lane] = threads[first + lane].offered;
      threads[first + lane].state = State::Ready;
    }
  }
}

void run_block(int count) {
  for (SharedArray& array : shared_arrays) std::memset(array.memory.get(), 0xff, array.bytes);
  for (int i = 0; i < count; ++i) {
    threads[i].fibre.reset(thread_main, i);
    threads[i].state = State::Ready;
  }
  int warps[kMostThreads / kWarp];
  std::iota(warps, warps + count / kWarp, 0);
  for (;;) {
    std::shuffle(warps, warps + count / kWarp, random_order);
    for (int i = 0; i < count / kWarp; ++i) run_warp(warps[i] * kWarp, random_order() % kWarp);
    const Thread& first = threads[0];
    const bool together = std::all_of(threads, threads + count, [&](const Thread& thread) {
      if (thread.state != first.state) return false;
      return thread.state == State::Done || (thread.line == first.line && !std::strcmp(thread.file, first.file));
    });
    if (!together) fail("a barrier that part of its block does not reach");
    if (first.state == State::Done) return;
    for (int i = 0; i < count; ++i) threads[i].state = State::Ready;
  }
}

}  // namespace

void run_grid(dim3 grid, int count, const std::function<void()>& kernel) {
  if (count < kWarp || count > kMostThreads || count % kWarp) fail("a block of " + std::to_string(count) + " threads");
  if (!grid.x || grid.x > INT32_MAX || !grid.y || grid.y > 65535 || grid.z != 1) fail("a grid outside CUDA's limits");
  const std::lock_guard<std::mutex> lock(one_grid_at_a_time);
  running_kernel = &kernel, fault_message = nullptr;
  shared_arrays.clear();
  gridDim = grid, blockDim = dim3(count), threadIdx = dim3(0, 0, 0);
  const uint64_t blocks = uint64_t(grid.x) * grid.y, start = random_order() % blocks;
  const bool reversed = random_order() & 64;
  for (uint64_t i = 0; i < blocks; ++i) {
    const uint64_t block = (start + (reversed ? blocks - i : i)) % blocks;
    blockIdx = dim3(block % grid.x, block / grid.x, 0);
    run_block(count);
  }
}

void fault(const char* message) {
  fault_message = message;
  pause(State::Done);
  std::abort();  // a finished thread is never resumed
}

void barrier(const char* file, int line) {
  threads[threadIdx.x].file = file, threads[threadIdx.x].line = line;
  pause(State::AtBarrier);
}

const uint32_t* exchange(unsigned mask, uint32_t value) {
  if (mask != 0xffffffffu) fault("only whole warps can shuffle here");
  threads[threadIdx.x].offered = value;
  pause(State::Exchanging);
  return exchanged;
}

void* shared_memory(const void* key, size_t bytes) {
  size_t total = bytes;
  for (const SharedArray& array : shared_arrays) {
    if (array.key == key) return array.memory.get();
    total += array.bytes;
  }
  if (total > kMostSharedBytes) fault("more than 48 KB of shared memory");
  // An allocation of its own, so that AddressSanitizer sees an overrun.
  shared_arrays.push_back({key, bytes, {std::malloc(bytes), std::free}});
  return std::memset(shared_arrays.back().memory.get(), 0xff, bytes);
}

}  // namespace simt
