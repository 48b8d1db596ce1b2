// The host twin of csrc/platform/device.cuh, and of the parts of CUDA C++ that the kernels use.
#pragma once

#include <math.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "common/types.h"
#include "executor.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __syncthreads() simt::barrier(__FILE__, __LINE__)

struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using std::max;
using std::min;

inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

// Threads take turns, so these need no lock.
inline int atomicExch(int* address, int value) { return std::exchange(*address, value); }

inline float __shfl_xor_sync(unsigned mask, float value, int bit) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  const uint32_t* lanes = simt::exchange(mask, bits);
  std::memcpy(&value, lanes + (threadIdx.x % 32 ^ bit), 4);
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint32_t* lanes = simt::exchange(mask, vote);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane] << lane;
  return votes;
}

namespace crowdops {

using Half = torch::headeronly::Half;
using BFloat16 = torch::headeronly::BFloat16;

template <class T>
float2 unpack_pair(uint32_t bits) {
  return {float(T(uint16_t(bits), T::from_bits())), float(T(uint16_t(bits >> 16), T::from_bits()))};
}

template <class T>
uint32_t pack_pair(float low, float high) {
  return T(low).x | uint32_t(T(high).x) << 16;
}

inline float reciprocal(float x) { return nextafterf(1.f / x, 0.f); }  // as inexact as the GPU's may be

template <class Word>
Word read_global(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Word)) simt::fault("a misaligned load");
  return *static_cast<const Word*>(address);
}

template <class Word>
void write_global(void* address, Word word) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Word)) simt::fault("a misaligned store");
  *static_cast<Word*>(address) = word;
}

template <class Storage>
Storage& shared() {
  static char key;
  return *static_cast<Storage*>(simt::shared_memory(&key, sizeof(Storage)));
}

template <class Params>
void launch(void (*kernel)(Params), dim3 grid, int threads, Stream, const Params& params) {
  static_assert(sizeof(Params) <= 4096, "CUDA's limit for the parameters of a kernel");
  simt::run_grid(grid, threads, [&] { kernel(params); });
}

inline void fill_bytes(void* data, int value, size_t bytes, Stream) { std::memset(data, value, bytes); }

}  // namespace crowdops
