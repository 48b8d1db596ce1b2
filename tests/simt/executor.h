// Runs a CUDA grid on the CPU, one block at a time, with a fibre for each thread.
//
// A thread runs until it meets a barrier or a shuffle, and the order of threads and of blocks changes from launch
// to launch, so a missing barrier gives a wrong or a NaN result. What hardware would refuse raises an exception.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {

void run_grid(dim3 grid, int threads, const std::function<void()>& kernel);

// The rest is for kernels.
[[noreturn]] void fault(const char* message);

// All threads of the block must reach the same barrier in the source.
void barrier(const char* file, int line);

// Waits for the whole warp, and returns the 32 values that its lanes gave.
const uint32_t* exchange(unsigned mask, uint32_t value);

// The block's memory for `key`, full of NaNs when the block starts.
void* shared_memory(const void* key, size_t bytes);

}  // namespace simt
