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

// One column of a plane. The pitch is in bytes, so that an address is one multiply-add.
template <class T>
struct Strip {
  char* top;
  int pitch;

  __device__ __forceinline__ Strip(const void* data, int64_t first, int step)
      : top(static_cast<char*>(const_cast<void*>(data)) + first * int64_t(sizeof(T))), pitch(step * int(sizeof(T))) {}

  __device__ __forceinline__ float operator[](int y) const { return get(row(y), 0); }
  __device__ __forceinline__ void set(int y, float value) const { put(row(y), 0, value); }
  __device__ __forceinline__ T* row(int y) const { return reinterpret_cast<T*>(top + int64_t(y) * pitch); }
};

template <class L>
struct Tile {
  const Ssim& p;
  int image, channel, top, left;
  int64_t plane;

  // Channels vary fastest, so that channels_last planes share their cache lines.
  __device__ __forceinline__ explicit Tile(const Ssim& params) : p(params) {
    const int tile = blockIdx.x / p.channels, row = tile / p.tile_columns;
    channel = blockIdx.x % p.channels, image = row / p.tile_rows;
    left = tile % p.tile_columns * kWidth, top = row % p.tile_rows * L::kHeight;
    plane = int64_t(image) * p.channels + channel;
  }

  template <class T>
  __device__ __forceinline__ Strip<T> of_image(const Map& map, int x) const {
    return {map.data, image * map.image + channel * map.channel + x * map.pixel, p.shape.width * map.pixel};
  }

  __device__ __forceinline__ Strip<float> of_slopes(int which, int x) const {
    const int64_t planes = int64_t(p.shape.images) * p.shape.channels;
    return {p.slopes, (which * planes + plane) * p.shape.pixels() + x, p.shape.width};
  }

  // Of a map that holds only the windows that count.
  __device__ __forceinline__ Strip<float> of_windows(const float* map, int x) const {
    const int height = p.shape.height - 2 * p.margin, width = p.shape.width - 2 * p.margin;
    return {map, (plane * height - p.margin) * width + x - p.margin, width};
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

// Fills the tile and its halo with reader(x)(y), or with zero less than `margin` from an edge and beyond.
template <class L, int N, class Reader>
__device__ __forceinline__ void fill(const Ssim& p, const Tile<L>& tile, int margin, Reader reader) {
  constexpr int kColumns = kWidth + L::kTaps - 1, kStep = kThreads / kColumns, kLoads = ceil_div(L::kRows, kStep);
  const int radius = L::radius(p.window), column = threadIdx.x % kColumns, first = threadIdx.x / kColumns;
  if (first >= kStep) return;
  // A thread keeps to one column. It clamps where it might branch, which keeps all its loads in flight at once.
  const auto clamped = [&](int at, int size) { return min(max(at, margin), size - margin - 1); };
  const int x = tile.left - radius + column, top = tile.top - radius + first;
  const auto read = reader(clamped(x, p.shape.width));
  Floats<2> fetched[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) fetched[i] = read(clamped(top + i * kStep, p.shape.height));
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int y = top + i * kStep, row = first + i * kStep;
    const bool inside = (x == clamped(x, p.shape.width)) & (y == clamped(y, p.shape.height));
    if (L::kRows % kStep == 0 || row < L::kRows)
      shared<Tiles<L, N>>().in[row][column] = inside ? fetched[i] : Floats<2>{};
  }
}

// Runs pass(read, out) across the filled tile, and then down.
template <class L, int N, class Pass>
__device__ __forceinline__ void filter(const Ssim& p, const Tile<L>& tile, Pass pass, Floats<N>* out) {
  auto& tiles = shared<Tiles<L, N>>();
  const int rows = L::kHeight + 2 * L::radius(p.window);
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

template <class T, class L>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Ssim p) {
  const Tile<L> tile(p);
  fill<L, 4>(p, tile, 0, [&](int column) {
    const auto xs = tile.template of_image<T>(p.x, column), ys = tile.template of_image<T>(p.y, column);
    return [=](int row) {
      const float x = xs[row], y = ys[row];
      return Floats<2>{x + y, x - y};
    };
  });
  Floats<4> moments[L::kOwn];
  filter(p, tile, [&](auto read, Floats<4>* out) { blur_moments<L>(p.window, read, out); }, moments);

  const int x = tile.left + tile.column(), radius = L::radius(p.window);
  const unsigned counted_rows = x >= p.margin && x < p.shape.width - p.margin ? p.shape.height - 2 * p.margin : 0;
  const Strip<float> map = tile.of_windows(p.map, x);
  const Strip<float> slopes[] = {tile.of_slopes(0, x), tile.of_slopes(1, x), tile.of_slopes(2, x),
                                 tile.of_slopes(3, x)};
  Floats<kSsimSums> sums = {};
#pragma unroll
  for (int i = 0; i < L::kOwn; ++i) {
    const float d = shared<Tiles<L, 4>>().in[tile.row(i) + radius][tile.column() + radius][1];  // 0 off the image
    sums[kSquaredSum] += d * d, sums[kDifferenceSum] += d;
    const int y = tile.top + tile.row(i);
    if (unsigned(y - p.margin) >= counted_rows) continue;
    const float mean_s = moments[i][0], mean_d = moments[i][1], var_s = relu(moments[i][2]),
                var_d = relu(moments[i][3]);
    const float per_mean = reciprocal(mean_s * mean_s + mean_d * mean_d + 2.f * p.c1);
    const float per_var = reciprocal(var_s + var_d + 2.f * p.c2);
    const float a = 2.f * mean_d * mean_d * per_mean, b = 2.f * var_d * per_var, gap = a + b - a * b;
    sums[kGapSum] += gap;
    if (p.map) map.set(y, p.loss ? gap : 1.f - gap);
    if (!p.prepared) continue;
    // A pixel s of the window moves the gap by weight · (by_s + s · by_var_s), and likewise d.
    const float by_var_s = -2.f * (1.f - a) * b * per_var, by_var_d = 2.f * (1.f - a) * (2.f - b) * per_var;
    const float by_s = mean_s * (-2.f * (1.f - b) * a * per_mean - by_var_s);
    const float by_d = mean_d * (2.f * (1.f - b) * (2.f - a) * per_mean - by_var_d);
    slopes[0].set(y, by_var_s), slopes[1].set(y, by_var_d);
    slopes[2].set(y, p.prepared & 1 ? by_s + by_d : by_s - by_d);
    if (p.prepared == 3) slopes[3].set(y, by_s - by_d);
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
  const Tile<L> tile(p);
  const int column = min(tile.left + tile.column(), p.shape.width - 1);
  Floats<2> pixels[L::kOwn];  // x and y, asked for now and needed last
#pragma unroll
  for (int i = 0; i < L::kOwn; ++i) {
    const int row = min(tile.top + tile.row(i), p.shape.height - 1);
    pixels[i] = {tile.template of_image<T>(p.x, column)[row], tile.template of_image<T>(p.y, column)[row]};
  }

  Floats<2> blurred[2][L::kOwn];  // the slopes by the variances, and by the means
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const auto fill_slopes = [&](auto weighted) {
      fill<L, 2>(p, tile, p.margin, [&](int x) {
        const Strip<float> first = tile.of_slopes(2 * pair, x), grads = tile.of_windows(p.grad, x);
        const Strip<float> second = tile.of_slopes(2 * pair + (pair == 0 || p.prepared == 3), x);
        return [=](int y) {
          const float grad = decltype(weighted)::value ? grads[y] : 1.f;
          return Floats<2>{grad * first[y], grad * second[y]};
        };
      });
    };
    // The second fill needs no barrier before it: the first filter was done with `in` at its own last one.
    p.grad_per_pixel ? fill_slopes(std::true_type{}) : fill_slopes(std::false_type{});
    filter(p, tile, [&](auto read, Floats<2>* out) { blur<L, 2>(p.window, read, out); }, blurred[pair]);
  }

  if (tile.left + tile.column() >= p.shape.width) return;
  const float grad = p.grad_per_pixel ? 1.f : get(p.grad, p.grad_per_image ? tile.image : 0);
  const float by_error = 2.f * reciprocal(p.shape.images),
              by_count = p.counting ? get(p.count_slopes, tile.image) : 0.f;
  const auto grad_x = tile.template of_image<T>(p.grad_x, column), grad_y = tile.template of_image<T>(p.grad_y, column);
#pragma unroll
  for (int i = 0; i < L::kOwn; ++i) {
    const int row = tile.top + tile.row(i);
    if (row >= p.shape.height) break;
    const float s = pixels[i][0] + pixels[i][1], d = pixels[i][0] - pixels[i][1];
    const float by_s = s * blurred[0][i][0], by_d = d * blurred[0][i][1];
    const float error = p.counting ? by_error * d + by_count : 0.f;
    if (p.grad_x.data) grad_x.set(row, grad * (p.gap_factor * (blurred[1][i][0] + by_s + by_d) + error));
    if (p.grad_y.data) grad_y.set(row, grad * (p.gap_factor * (blurred[1][i][1] + by_s - by_d) - error));
  }
}

// One block; a warp takes an image at a time.
__global__ void __launch_bounds__(kMostThreads) counting_total_kernel(const CountingTotal p) {
  Floats<1> loss = {};
  for (int image = threadIdx.x / kWarp; image < p.images; image += blockDim.x / kWarp) {
    const float* rows = p.partial + image * p.parts;
    const auto sums = warp_sum(sum_rows<kSsimSums>(rows, p.images * p.parts, p.parts, threadIdx.x % kWarp, kWarp));
    if (threadIdx.x % kWarp > 0) continue;
    const float miscount = sums[kDifferenceSum];
    loss[0] += (sums[kSquaredSum] + p.beta * fabsf(miscount)) / p.images + p.gap_factor * sums[kGapSum];
    p.count_slopes[image] = p.beta * ((miscount > 0.f) - (miscount < 0.f)) / p.images;
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) *p.loss = loss[0];
}

void run(Ssim p, bool backward, Stream stream) {
  with_dtype(p.dtype, [&](auto access) {
    with_flag(p.window.usual, [&](auto usual) {
      using T = typename decltype(access)::T;
      using L = Layout<decltype(usual)::value>;
      p.channels = p.shape.channels;
      p.tile_rows = ceil_div(p.shape.height, L::kHeight), p.tile_columns = ceil_div(p.shape.width, kWidth);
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
