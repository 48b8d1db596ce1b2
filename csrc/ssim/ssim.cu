// SSIM from four blurs: of s = x + y, of d = x - y, and of their squares. With
//
//   a = 2 mean(d)² / (mean(s)² + mean(d)² + 2 C1)     b = 2 var(d) / (var(s) + var(d) + 2 C2)
//
// 1 - SSIM is a + b - ab, which is never negative and exact near 0. Each of the blur's two passes takes its moments
// about a value inside the window, and the second adds the first's variances, so a bright image loses no digits.
// The forward leaves each window's derivatives, which the backward only has to blur. d is also what the counting
// loss needs, so it rides along.
#include "common/reduce.cuh"
#include "ssim/ssim.h"

namespace crowdops {
namespace {

constexpr int kWidth = kWarp;  // of a block's tile

// A thread makes a run of outputs from one sliding window in registers. A run shares one pivot, which must weigh
// enough in each of its windows: true of the usual window only. Others take runs of one.
template <bool Usual>
struct Layout {
  static constexpr int kRun = Usual ? 4 : 1, kHeight = Usual ? 32 : 16, kTaps = Usual ? 11 : kLargestWindow;
  static constexpr int kRows = kHeight + kTaps - 1, kOwn = kHeight * kWidth / kThreads;

  static __device__ __forceinline__ int radius(const Window& window) { return Usual ? kTaps / 2 : window.radius; }
};

// Odd pitches keep lanes that go down a column in different banks.
template <class L, int N>
struct Tiles {
  Floats<2> in[L::kRows][kWidth + L::kTaps];
  Floats<N> across[L::kRows][kWidth + 1];
};

template <class L>
struct Tile {
  int image, channel, top, left;
  int64_t plane;

  // Channels vary fastest, so that channels_last planes share their cache lines.
  __device__ __forceinline__ explicit Tile(const Shape& s) {
    const unsigned columns = ceil_div(s.width, kWidth), rows = ceil_div(s.height, L::kHeight);
    const unsigned tile = blockIdx.x / s.channels;
    channel = blockIdx.x % s.channels, image = tile / columns / rows;
    left = tile % columns * kWidth, top = tile / columns % rows * L::kHeight;
    plane = int64_t(image) * s.channels + channel;
  }

  template <class T>
  __device__ __forceinline__ T* in(const Map& map, int pixel) const {
    return static_cast<T*>(map.data) + (image * map.image + channel * map.channel + int64_t(pixel) * map.pixel);
  }

  // This thread's outputs are L::kOwn pixels down one column.
  __device__ __forceinline__ int row(int i) const { return threadIdx.x / kWidth * L::kOwn + i; }
  __device__ __forceinline__ int column() const { return threadIdx.x % kWidth; }
};

// out[r] = Σ_k weight[k] · read(r + k)
template <class L, int N, class Read>
__device__ __forceinline__ void blur(const Window& window, Read read, Floats<N>* out) {
#pragma unroll
  for (int r = 0; r < L::kRun; ++r) out[r] = {};
  if constexpr (L::kRun == 1) {
    for (int k = 0; k <= 2 * window.radius; ++k) out[0].add(window.weight[k], read(k));
  } else {
#pragma unroll
    for (int j = 0; j < L::kTaps + L::kRun - 1; ++j) {
      const Floats<N> value = read(j);
#pragma unroll
      for (int r = 0; r < L::kRun; ++r) {
        if (j - r >= 0 && j - r < L::kTaps) out[r].add(window.weight[j - r], value);
      }
    }
  }
}

// The same for (mean of s, mean of d, variance of s, variance of d); pixels come without variances.
template <class L, class Read>
__device__ __forceinline__ void blur_moments(const Window& window, Read read, Floats<4>* out) {
  const auto pivot = read(L::radius(window) + L::kRun / 2);
  const auto about_pivot = [&](int j) {
    const auto in = read(j);
    const float s = in[0] - pivot[0], d = in[1] - pivot[1];
    if constexpr (sizeof in == sizeof(Floats<2>)) {
      return Floats<4>{s, d, s * s, d * d};
    } else {
      return Floats<4>{s, d, s * s + in[2], d * d + in[3]};
    }
  };
  blur<L, 4>(window, about_pivot, out);
#pragma unroll
  for (int r = 0; r < L::kRun; ++r) {
    const Floats<4> m = out[r];
    out[r] = {pivot[0] + m[0], pivot[1] + m[1], m[2] - m[0] * m[0], m[3] - m[1] * m[1]};
  }
}

// Fills the tile and its halo with fetch(y, x), zero off the image, and runs pass(read, out) across and then down.
template <class L, int N, class Fetch, class Pass>
__device__ __forceinline__ void filter(const Ssim& p, const Tile<L>& tile, Fetch fetch, Pass pass, Floats<N>* out) {
  auto& tiles = shared<Tiles<L, N>>();
  const int radius = L::radius(p.window), rows = L::kHeight + 2 * radius, columns = kWidth + 2 * radius;
  constexpr int kBatch = 7;  // the usual tile in one go
  for (int first = threadIdx.x; first < rows * columns; first += kBatch * kThreads) {
    Floats<2> fetched[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * kThreads, y = tile.top - radius + at / columns, x = tile.left - radius + at % columns;
      const bool inside = unsigned(y) < unsigned(p.shape.height) && unsigned(x) < unsigned(p.shape.width);
      const Floats<2> value = fetch(inside ? y : 0, inside ? x : 0);  // no branch, so all loads are in flight at once
      fetched[i] = inside ? value : Floats<2>{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * kThreads;
      if (at < rows * columns) tiles.in[at / columns][at % columns] = fetched[i];
    }
  }
  __syncthreads();
  for (int item = threadIdx.x; item < rows * (kWidth / L::kRun); item += kThreads) {
    const int row = item % rows, first = item / rows * L::kRun;
    Floats<N> run[L::kRun];
    pass([&](int j) { return tiles.in[row][first + j]; }, run);
#pragma unroll
    for (int r = 0; r < L::kRun; ++r) tiles.across[row][first + r] = run[r];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < L::kOwn; i += L::kRun) {
    pass([&](int j) { return tiles.across[tile.row(i) + j][tile.column()]; }, out + i);
  }
}

__device__ __forceinline__ bool counts(const Ssim& p, int y, int x) {
  return y >= p.margin && y < p.shape.height - p.margin && x >= p.margin && x < p.shape.width - p.margin;
}

__device__ __forceinline__ int64_t map_index(const Ssim& p, int64_t plane, int y, int x) {
  return (plane * (p.shape.height - 2 * p.margin) + y - p.margin) * (p.shape.width - 2 * p.margin) + x - p.margin;
}

__device__ __forceinline__ int64_t slope_pitch(const Ssim& p) {
  return int64_t(p.shape.images * p.shape.pixels()) * p.shape.channels;
}

template <class T, class L>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Ssim p) {
  const Tile<L> tile(p.shape);
  const auto fetch = [&](int row, int column) {
    const int pixel = row * p.shape.width + column;
    const float x = get(tile.template in<T>(p.x, pixel), 0), y = get(tile.template in<T>(p.y, pixel), 0);
    return Floats<2>{x + y, x - y};
  };
  Floats<4> moments[L::kOwn];
  filter(p, tile, fetch, [&](auto read, Floats<4>* out) { blur_moments<L>(p.window, read, out); }, moments);

  Floats<kSsimSums> sums = {};
#pragma unroll
  for (int i = 0; i < L::kOwn; ++i) {
    const int y = tile.top + tile.row(i), x = tile.left + tile.column(), radius = L::radius(p.window);
    if (y >= p.shape.height || x >= p.shape.width) continue;
    const float d = shared<Tiles<L, 4>>().in[tile.row(i) + radius][tile.column() + radius][1];
    sums[kSquaredSum] += d * d, sums[kDifferenceSum] += d;
    if (!counts(p, y, x)) continue;
    const float mean_s = moments[i][0], mean_d = moments[i][1], var_s = relu(moments[i][2]), var_d = relu(moments[i][3]);
    const float per_mean = 1.f / (mean_s * mean_s + mean_d * mean_d + 2.f * p.c1);
    const float per_var = 1.f / (var_s + var_d + 2.f * p.c2);
    const float a = 2.f * mean_d * mean_d * per_mean, b = 2.f * var_d * per_var, gap = a + b - a * b;
    sums[kGapSum] += gap;
    if (p.map) p.map[map_index(p, tile.plane, y, x)] = p.loss ? gap : 1.f - gap;
    if (!p.slopes) continue;
    // A pixel s of the window moves the gap by weight · (by_s + s · by_var_s), and likewise d.
    const float by_var_s = -2.f * (1.f - a) * b * per_var, by_var_d = 2.f * (1.f - a) * (2.f - b) * per_var;
    const float by_s = mean_s * (-2.f * (1.f - b) * a * per_mean - by_var_s);
    const float by_d = mean_d * (2.f * (1.f - b) * (2.f - a) * per_mean - by_var_d);
    float* slope = p.slopes + tile.plane * p.shape.pixels() + y * p.shape.width + x;
    slope[0] = by_var_s, slope[slope_pitch(p)] = by_var_d;
    slope[2 * slope_pitch(p)] = p.prepared & 1 ? by_s + by_d : by_s - by_d;
    if (p.prepared == 3) slope[3 * slope_pitch(p)] = by_s - by_d;
  }
  if (!p.partial) return;
  sums = block_sum(sums);
  if (threadIdx.x > 0) return;
#pragma unroll
  for (int s = 0; s < kSsimSums; ++s) {
    if (s == kGapSum || p.counting) p.partial[int64_t(s) * gridDim.x + blockIdx.x] = sums[s];
  }
}

template <class T, class L>
__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ Ssim p) {
  const Tile<L> tile(p.shape);
  Floats<2> blurred[2][L::kOwn];  // the slopes by the variances, and by the means
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const float* slopes = p.slopes + 2 * pair * slope_pitch(p) + tile.plane * p.shape.pixels();
    const int64_t second = pair == 0 || p.prepared == 3 ? slope_pitch(p) : 0;
    const auto fetch = [&](int y, int x) {
      const bool counted = counts(p, y, x);
      const int pixel = counted ? y * p.shape.width + x : p.margin * (p.shape.width + 1);
      const float grad = p.grad_per_pixel && counted ? get(p.grad, map_index(p, tile.plane, y, x)) : 1.f;
      const Floats<2> value = {grad * get(slopes, pixel), grad * get(slopes, second + pixel)};
      return counted ? value : Floats<2>{};
    };
    // No barrier between the two: the second fills `in`, and then waits before it writes `across`.
    filter(p, tile, fetch, [&](auto read, Floats<2>* out) { blur<L, 2>(p.window, read, out); }, blurred[pair]);
  }

  const float grad = p.grad_per_pixel ? 1.f : get(p.grad, p.grad_per_image ? tile.image : 0);
#pragma unroll
  for (int i = 0; i < L::kOwn; ++i) {
    const int row = tile.top + tile.row(i), column = tile.left + tile.column(), pixel = row * p.shape.width + column;
    if (row >= p.shape.height || column >= p.shape.width) continue;
    const float x = get(tile.template in<T>(p.x, pixel), 0), y = get(tile.template in<T>(p.y, pixel), 0);
    const float by_s = (x + y) * blurred[0][i][0], by_d = (x - y) * blurred[0][i][1];
    const float error = p.counting ? 2.f * (x - y) / p.shape.images + get(p.count_slopes, tile.image) : 0.f;
    if (p.grad_x.data) {
      put(tile.template in<T>(p.grad_x, pixel), 0, grad * (p.gap_factor * (blurred[1][i][0] + by_s + by_d) + error));
    }
    if (p.grad_y.data) {
      put(tile.template in<T>(p.grad_y, pixel), 0, grad * (p.gap_factor * (blurred[1][i][1] + by_s - by_d) - error));
    }
  }
}

// One block; a warp takes an image at a time.
__global__ void counting_total_kernel(const CountingTotal p) {
  Floats<1> loss = {};
  for (int image = threadIdx.x / kWarp; image < p.images; image += blockDim.x / kWarp) {
    Floats<kSsimSums> sums = {};
#pragma unroll 4
    for (int64_t part = threadIdx.x % kWarp; part < p.parts; part += kWarp) {
      sums.add(1.f, make_floats<kSsimSums>([&](int s) { return get(p.partial, (s * p.images + image) * p.parts + part); }));
    }
    sums = warp_sum(sums);
    if (threadIdx.x % kWarp > 0) continue;
    const float miscount = sums[kDifferenceSum];
    loss[0] += (sums[kSquaredSum] + p.beta * fabsf(miscount)) / p.images + p.gap_factor * sums[kGapSum];
    p.count_slopes[image] = p.beta * ((miscount > 0.f) - (miscount < 0.f)) / p.images;
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) *p.loss = loss[0];
}

void run(const Ssim& p, bool backward, Stream stream) {
  with_dtype(p.dtype, [&](auto access) {
    with_flag(p.window.usual, [&](auto usual) {
      using T = typename decltype(access)::T;
      using L = Layout<decltype(usual)::value>;
      const unsigned blocks = blocks_for(p.shape.images * ssim_blocks_per_image(p) * kThreads);
      launch(backward ? backward_kernel<T, L> : forward_kernel<T, L>, blocks, kThreads, stream, p);
    });
  });
}

}  // namespace

int64_t ssim_blocks_per_image(const Ssim& p) {
  const int height = p.window.usual ? Layout<true>::kHeight : Layout<false>::kHeight;
  return int64_t(p.shape.channels) * ceil_div(p.shape.height, height) * ceil_div(p.shape.width, kWidth);
}

void ssim_forward(const Ssim& p, Stream stream) { run(p, false, stream); }
void ssim_backward(const Ssim& p, Stream stream) { run(p, true, stream); }

void counting_total(const CountingTotal& p, Stream stream) {
  launch(counting_total_kernel, 1, kWarp * power_of_two(p.images, kWarp), stream, p);
}

}  // namespace crowdops
