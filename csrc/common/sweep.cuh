// A pass over a batch of maps in which each thread keeps to its channels and strides over pixels.
//
// What belongs to a channel, a coefficient or a running sum, then stays in registers. A vector is V channels of
// one pixel in channels_last and V pixels of one channel otherwise; a kernel written on Sweep serves both.
#pragma once

#include "common/reduce.cuh"
#include "common/tiling.h"

namespace crowdops {

constexpr int kTileChannels = 64;  // at most 8 slots of 8 channels, or 32 of one

struct SweepSums {
  float of[kThreads / kWarp][kTileChannels];
};

template <int N>
struct alignas(16) SweepCoefficients {
  float of[N][kTileChannels];
};

template <int V, int N>
struct Coefficients {
  Floats<V> of[N];
};

template <class A>
struct Sweep {
  using T = typename A::T;
  static constexpr int V = A::V;
  using Values = Floats<V>;

  const Tiling& tiling;
  int image, part, tile_channel, channel;
  int first, end, step;  // this thread's pixels
  bool active;

  // A second pass runs `reversed`, to start on what the first left in the L2 cache.
  __device__ __forceinline__ explicit Sweep(const Tiling& t, bool reversed = false) : tiling(t) {
    const unsigned block = reversed ? unsigned(t.blocks()) - 1 - blockIdx.x : blockIdx.x;
    const int slot = A::Last ? threadIdx.x % t.slots : threadIdx.x / kWarp;
    const int lane = A::Last ? threadIdx.x / t.slots : threadIdx.x % kWarp * V;
    part = block / t.tiles;
    image = part / t.splits;
    tile_channel = block % t.tiles * t.slots * (A::Last ? V : 1);
    channel = tile_channel + slot * (A::Last ? V : 1);
    active = channel < t.channels;
    if (!active) channel = 0;
    const int start = part % t.splits * t.span;
    first = start + lane;
    end = active ? min(start + t.span, t.pixels) : 0;
    step = A::Last ? kThreads / t.slots : kWarp * V;
  }

  // The N coefficients f(channel), for each element of this thread's vectors. One thread works out those of a
  // channel for the whole block, so every thread must call it, and a kernel only once.
  template <int N, class F>
  __device__ __forceinline__ Coefficients<V, N> per_channel(F f) const {
    Coefficients<V, N> result;
    if constexpr (A::Last) {
      auto& tile = shared<SweepCoefficients<N>>();
      if (threadIdx.x < tiling.slots * V) {
        const Floats<N> own = f(min(tile_channel + int(threadIdx.x), tiling.channels - 1));
#pragma unroll
        for (int k = 0; k < N; ++k) tile.of[k][threadIdx.x] = own[k];
      }
      __syncthreads();
      const int first = threadIdx.x % tiling.slots * V;
#pragma unroll
      for (int k = 0; k < N; ++k) result.of[k] = make_floats<V>([&](int i) { return tile.of[k][first + i]; });
    } else {
      const Floats<N> own = f(channel);
#pragma unroll
      for (int k = 0; k < N; ++k) result.of[k] = make_floats<V>([&](int) { return own[k]; });
    }
    return result;
  }

  // f(pixel) for each element of the vector at `pixel`.
  template <class F>
  __device__ __forceinline__ Values per_pixel(int pixel, F f) const {
    if constexpr (!A::Last) return make_floats<V>([&](int i) { return f(pixel + i); });
    const float value = f(pixel);
    return make_floats<V>([&](int) { return value; });
  }

  __device__ __forceinline__ T* address(const Map& map, int pixel) const {
    const int64_t within = A::Last ? int64_t(pixel) * map.pixel + channel : channel * map.channel + pixel;
    return static_cast<T*>(map.data) + image * map.image + within;
  }

  __device__ __forceinline__ Pack<T, V> load(const Map& map, int pixel) const {
    return crowdops::load<V>(address(map, pixel));
  }

  // Zeros for a null map.
  __device__ __forceinline__ Pack<T, V> load_optional(const Map& map, int pixel) const {
    return map.data ? load(map, pixel) : Pack<T, V>{};
  }

  __device__ __forceinline__ void store(const Map& map, int pixel, const Values& values) const {
    crowdops::store(address(map, pixel), values);
  }

  // A `pipeline` over this thread's pixels.
  template <int Batch = 4, class Fetch, class Use>
  __device__ __forceinline__ void each(Fetch fetch, Use use) const {
    pipeline<Batch>(first, end, step, fetch, use);
  }

  // Writes the block's sums to partial[row][channel][part]. Every thread of the block must call it.
  __device__ __forceinline__ void reduce(Values sums, float* partial, int row = 0) const {
    const auto write = [&](int c, float sum) {
      partial[(int64_t(row) * tiling.channels + c) * tiling.parts() + part] = sum;
    };
    const int lane = threadIdx.x % kWarp;
    if constexpr (A::Last) {
      auto& warps = shared<SweepSums>();
      sums = warp_sum(sums, tiling.slots);
      if (lane < tiling.slots) {
#pragma unroll
        for (int i = 0; i < V; ++i) warps.of[threadIdx.x / kWarp][lane * V + i] = sums[i];
      }
      __syncthreads();
      const int c = threadIdx.x;
      if (c < tiling.slots * V && tile_channel + c < tiling.channels) {
        write(tile_channel + c, make_floats<kThreads / kWarp>([&](int warp) { return warps.of[warp][c]; }).sum());
      }
      __syncthreads();  // the next row uses the same memory
    } else {
      const float sum = warp_sum(sums.sum());
      if (lane == 0 && active) write(channel, sum);
    }
  }
};

template <class F>
void with_format(Format format, F f) {
  with_access(format.dtype, format.wide, [&](auto access) {
    using A = decltype(access);
    format.last ? f(access) : f(Access<typename A::T, A::V == 1 ? 1 : kPixelVector, false>{});
  });
}

inline unsigned blocks_for(const Tiling& tiling) { return blocks_for(tiling.blocks() * kThreads); }

// A grid with a row for each job, long enough for the largest.
template <class Job, int Capacity, class Blocks>
dim3 grid_for(const Jobs<Job, Capacity>& jobs, Blocks blocks) {
  unsigned most = 1;
  for (const Job& job : jobs) most = std::max<unsigned>(most, blocks(job));
  return dim3(most, jobs.count);
}

template <class Job, int Capacity>
dim3 sweep_grid(const Jobs<Job, Capacity>& jobs) {
  return grid_for(jobs, [](const Job& job) { return blocks_for(job.tiling); });
}

}  // namespace crowdops
