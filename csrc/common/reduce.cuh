// Sums across threads, always in the same order, so that results repeat bit for bit.
#pragma once

#include "common/vector.cuh"

namespace crowdops {

constexpr unsigned kAllLanes = 0xffffffffu;

// Sums over the lanes that differ only in the bits from `first` to below `end`. The whole warp must call it.
__device__ __forceinline__ float warp_sum(float value, int first = 1, int end = kWarp) {
  for (int bit = first; bit < end; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

template <int N>
__device__ __forceinline__ Floats<N> warp_sum(Floats<N> values, int first = 1, int end = kWarp) {
  for (int bit = first; bit < end; bit *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(kAllLanes, values[i], bit);
  }
  return values;
}

template <int N>
struct WarpSums {
  Floats<N> of[kWarp];
};

// Every thread of the block must call it; thread 0 gets the sums.
template <int N>
__device__ __forceinline__ Floats<N> block_sum(Floats<N> values) {
  values = warp_sum(values);
  if (blockDim.x == kWarp) return values;
  auto& warps = shared<WarpSums<N>>();
  if (threadIdx.x % kWarp == 0) warps.of[threadIdx.x / kWarp] = values;
  __syncthreads();
  if (threadIdx.x < kWarp) values = warp_sum(threadIdx.x < blockDim.x / kWarp ? warps.of[threadIdx.x] : Floats<N>{});
  return values;
}

// One thread's share, of `threads`, in the sums of N rows of `count` values, which lie `pitch` apart.
template <int N>
__device__ __forceinline__ Floats<N> sum_rows(const float* rows, int64_t pitch, int64_t count, int thread,
                                              int threads) {
  Floats<N> sums = {};
  pipeline<4, int64_t>(
      thread, count, threads,
      [&](int64_t at) { return make_floats<N>([&](int row) { return get(rows, row * pitch + at); }); },
      [&](int64_t, const Floats<N>& values) { sums.add(1.f, values); });
  return sums;
}

template <int N>
__device__ __forceinline__ Floats<N> block_sum_rows(const float* rows, int64_t pitch, int64_t count) {
  return block_sum(sum_rows<N>(rows, pitch, count, threadIdx.x, blockDim.x));
}

// A block size that gives each thread of `block_sum_rows` a few values.
inline int threads_to_sum(int64_t count) { return kWarp * power_of_two(ceil_div(count, 4 * kWarp), kWarp); }

}  // namespace crowdops
