// MFG ends in one channel, so its last convolution can be pulled through both attentions:
//
//   density = sigmoid(w_s·F + b_s) (w·F) + v·F + b,    v = w + gamma u,    u = wᵀ softmax(F Fᵀ)
//
// After F Fᵀ that is three dot products a pixel; no C-channel map is ever made. The backward is one pass that
// sums three vectors and writes the rank-3 part of grad_F, and one product with the symmetric gradient of F Fᵀ.
#include "common/sums.h"
#include "common/sweep.cuh"
#include "mfg_head/mfg_head.h"

namespace crowdops {
namespace {

__device__ __forceinline__ int64_t filter_at(const MfgHead& p, int image, int filter, int channel) {
  return (int64_t(image) * kMfgFilters + filter) * p.shape.channels + channel;
}

// The gradient of `filter` within one image.
__device__ __forceinline__ float filter_gradient(const MfgHead& p, int image, int filter, int channel) {
  return get(p.sums, (int64_t(filter) * p.shape.channels + channel) * p.shape.images + image);
}

__device__ __forceinline__ int64_t pixel_count(const MfgHead& p) { return p.shape.images * p.shape.pixels(); }

// A warp takes one row, in place.
__global__ void __launch_bounds__(kThreads) softmax_kernel(const __grid_constant__ MfgHead p) {
  const int channels = p.shape.channels, lane = threadIdx.x % kWarp;
  if (thread_index() / kWarp >= int64_t(p.shape.images) * channels) return;
  float* row = p.affinity + thread_index() / kWarp * channels;
  float largest = -INFINITY, sum = 0.f;
  for (int j = lane; j < channels; j += kWarp) largest = fmaxf(largest, row[j]);
  for (int bit = 1; bit < kWarp; bit *= 2) largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, bit));
  for (int j = lane; j < channels; j += kWarp) sum += expf(row[j] - largest);
  const float scale = 1.f / warp_sum(sum);
  for (int j = lane; j < channels; j += kWarp) row[j] = expf(row[j] - largest) * scale;
}

// A block takes eight columns of the affinity: one sector of each row.
constexpr int kColumns = 8;

struct ColumnSums {
  float of[kThreads / kWarp][kColumns];
};

__global__ void __launch_bounds__(kThreads) filters_kernel(const __grid_constant__ MfgHead p) {
  const int channels = p.shape.channels, blocks = ceil_div(channels, kColumns), image = blockIdx.x / blocks;
  const int column = threadIdx.x % kColumns, j = blockIdx.x % blocks * kColumns + column;
  float u = 0.f;
  pipeline<8, int>(
      threadIdx.x / kColumns, j < channels ? channels : 0, kThreads / kColumns,
      [&](int i) { return get(p.affinity, (int64_t(image) * channels + i) * channels + j); },
      [&](int i, float share) { u += get(p.parameters.weight, i) * share; });
  u = warp_sum(u, kColumns);
  auto& warps = shared<ColumnSums>();
  if (threadIdx.x % kWarp < kColumns) warps.of[threadIdx.x / kWarp][column] = u;
  __syncthreads();
  if (threadIdx.x >= kColumns || j >= channels) return;
  u = make_floats<kThreads / kWarp>([&](int warp) { return warps.of[warp][column]; }).sum();
  const float w = get(p.parameters.weight, j);
  p.filters[filter_at(p, image, kGateFilter, j)] = get(p.parameters.gate_weight, j);
  p.filters[filter_at(p, image, kPlainFilter, j)] = w;
  p.filters[filter_at(p, image, kMixedFilter, j)] = w + get(p.parameters.gamma, 0) * u;
  p.filters[filter_at(p, image, kAttended, j)] = u;
}

// A block takes 32 places, each a pixel or in NCHW a vector of them, with eight lanes over the channels of each.
constexpr int kPlaces = kWarp, kLanes = kThreads / kPlaces;

template <class A>
constexpr int kPlacePixels = A::Last ? 1 : A::V;

template <int Pixels>
struct LaneDots {
  Floats<3> of[kLanes][kPlaces * Pixels + 1];
};

template <class A>
__global__ void __launch_bounds__(kThreads) density_kernel(const __grid_constant__ MfgHead p) {
  constexpr int kPixels = kPlacePixels<A>, kChannels = A::V / kPixels, kGroup = kChannels < 4 ? kChannels : 4;
  const int pixels = p.shape.pixels(), blocks = ceil_div(pixels, kPlaces * kPixels), image = blockIdx.x / blocks;
  const int first = blockIdx.x % blocks * kPlaces * kPixels;
  const int lane = A::Last ? threadIdx.x % kLanes : threadIdx.x / kPlaces;
  const int place = (A::Last ? threadIdx.x / kLanes : threadIdx.x % kPlaces) * kPixels;
  const auto* x = static_cast<const typename A::T*>(p.x.data) + image * p.x.image + int64_t(first + place) * p.x.pixel;
  Floats<3> dots[kPixels] = {};
  const auto fetch = [&](int c) { return load<A::V>(x + c * p.x.channel); };
  const int end = first + place < pixels ? p.shape.channels : 0;
  pipeline<4>(lane * kChannels, end, kLanes * kChannels, fetch, [&](int c, const auto& pack) {
    const auto values = pack.floats();
#pragma unroll
    for (int f = 0; f < 3; ++f) {
#pragma unroll
      for (int group = 0; group < kChannels; group += kGroup) {
        const auto filter = load<kGroup>(p.filters + filter_at(p, image, f, c + group)).floats();
#pragma unroll
        for (int i = 0; i < kGroup * kPixels; ++i) dots[i % kPixels][f] += filter[i / kPixels] * values[group + i];
      }
    }
  });
  auto& lanes = shared<LaneDots<kPixels>>();
#pragma unroll
  for (int i = 0; i < kPixels; ++i) lanes.of[lane][place + i] = dots[i];
  __syncthreads();
  const int pixel = first + threadIdx.x;
  if (threadIdx.x >= kPlaces * kPixels || pixel >= pixels) return;
  Floats<3> dot = {};
#pragma unroll
  for (int l = 0; l < kLanes; ++l) dot.add(1.f, lanes.of[l][threadIdx.x]);
  const float gate = sigmoid(dot[kGateFilter] + get(p.parameters.gate_bias, 0));
  const int index = image * pixels + pixel;
  p.pixels[index] = gate, p.pixels[pixel_count(p) + index] = dot[kPlainFilter];
  p.density[index] = gate * dot[kPlainFilter] + dot[kMixedFilter] + get(p.parameters.bias, 0);
}

template <class A>
struct BackwardInputs {
  Pack<typename A::T, A::V> x;
  Floats<A::V> grad, gate, plain;
};

template <class A>
__global__ void __launch_bounds__(kThreads) pixels_backward_kernel(const __grid_constant__ MfgHead p) {
  using Values = Floats<A::V>;
  const Sweep<A> sweep(p.tiling);
  const int first_pixel = sweep.image * p.shape.pixels();
  const auto filters = sweep.template per_channel<kMfgSums>([&](int c) {
    return make_floats<kMfgSums>([&](int f) { return get(p.filters, filter_at(p, sweep.image, f, c)); });
  });
  Values sums[kMfgSums] = {};
  Floats<kMfgScalars> scalars = {};  // of the two biases
  sweep.template each<2>(
      [&](int pixel) {
        const auto read = [&](const float* map) {
          return sweep.per_pixel(first_pixel + pixel, [&](int at) { return get(map, at); });
        };
        return BackwardInputs<A>{sweep.load(p.x, pixel), read(p.grad), read(p.pixels), read(p.pixels + pixel_count(p))};
      },
      [&](int pixel, const BackwardInputs<A>& in) {
        const Values x = in.x.floats();
        Values grad_x = {};
#pragma unroll
        for (int i = 0; i < A::V; ++i) {
          const float gated = in.grad[i] * in.gate[i];
          const float grad_dot[kMfgSums] = {gated * in.plain[i] * (1.f - in.gate[i]), gated, in.grad[i]};
#pragma unroll
          for (int f = 0; f < kMfgSums; ++f)
            sums[f][i] += grad_dot[f] * x[i], grad_x[i] += grad_dot[f] * filters.of[f][i];
          if (i < kPlacePixels<A>) scalars[0] += grad_dot[kGateFilter], scalars[1] += in.grad[i];
        }
        if (p.grad_x.data) sweep.store(p.grad_x, pixel, grad_x);
      });
#pragma unroll
  for (int f = 0; f < kMfgSums; ++f) sweep.reduce(sums[f], p.partial, f);
  if (sweep.tile_channel > 0) return;
  scalars = block_sum(sweep.channel == 0 ? scalars : Floats<kMfgScalars>{});
  if (threadIdx.x > 0) return;
  for (int s = 0; s < kMfgScalars; ++s) {
    p.partial[(int64_t(kMfgSums) * p.shape.channels + s) * p.tiling.parts() + sweep.part] = scalars[s];
  }
}

// A warp takes one row of the affinity.
__global__ void __launch_bounds__(kThreads) expected_kernel(const __grid_constant__ MfgHead p) {
  const int channels = p.shape.channels;
  const int64_t row = thread_index() / kWarp;
  if (row >= int64_t(p.shape.images) * channels) return;
  float sum = 0.f;
  const int image = row / channels;
  pipeline<8, int>(
      threadIdx.x % kWarp, channels, kWarp,
      [&](int j) { return Floats<2>{get(p.affinity, row * channels + j), filter_gradient(p, image, kMixedFilter, j)}; },
      [&](int, const Floats<2>& pair) { sum += pair[0] * pair[1]; });
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) p.expected[row] = sum;
}

__device__ void parameter_gradients(const MfgHead& p) {
  Floats<1 + kMfgScalars> scalars = {};
  for (int c = threadIdx.x; c < p.shape.channels; c += kThreads) {
    float gate_weight = 0.f, weight = 0.f;
    for (int n = 0; n < p.shape.images; ++n) {
      const float mixed = filter_gradient(p, n, kMixedFilter, c);
      gate_weight += filter_gradient(p, n, kGateFilter, c);
      weight += filter_gradient(p, n, kPlainFilter, c) + mixed +
                get(p.parameters.gamma, 0) * get(p.expected, int64_t(n) * p.shape.channels + c);
      scalars[kMfgScalars] += mixed * get(p.filters, filter_at(p, n, kAttended, c));
    }
    put(p.gradients.gate_weight, c, gate_weight);
    put(p.gradients.weight, c, weight);
  }
  for (int n = threadIdx.x; n < p.shape.images; n += kThreads) {
    for (int s = 0; s < kMfgScalars; ++s) scalars[s] += filter_gradient(p, n, kMfgSums, s);
  }
  scalars = block_sum(scalars);
  if (threadIdx.x > 0) return;
  put(p.gradients.gate_bias, 0, scalars[0]);
  put(p.gradients.bias, 0, scalars[1]);
  put(p.gradients.gamma, 0, scalars[kMfgScalars]);
}

// The first block finishes the parameters' gradients; the others take the softmax's backward, and symmetrise it.
__global__ void __launch_bounds__(kThreads) gram_backward_kernel(const __grid_constant__ MfgHead p) {
  if (blockIdx.x == 0) return parameter_gradients(p);
  const int channels = p.shape.channels;
  const int64_t index = thread_index() - kThreads, image = index / channels / channels;
  if (image >= p.shape.images) return;
  const auto grad_logit = [&](int i, int j) {
    const int64_t row = image * channels + i;
    return get(p.affinity, row * channels + j) * get(p.parameters.weight, i) *
           (filter_gradient(p, image, kMixedFilter, j) - get(p.expected, row));
  };
  const int i = index / channels % channels, j = index % channels;
  put(p.grad_gram, index, get(p.parameters.gamma, 0) * (grad_logit(i, j) + grad_logit(j, i)));
}

}  // namespace

void mfg_head_forward(const MfgHead& p, Format format, Stream stream) {
  const int64_t images = p.shape.images;
  launch(softmax_kernel, blocks_for(images * p.shape.channels * kWarp), kThreads, stream, p);
  launch(filters_kernel, blocks_for(images * ceil_div(p.shape.channels, kColumns) * kThreads), kThreads, stream, p);
  with_format(format, [&](auto access) {
    using A = decltype(access);
    launch(density_kernel<A>, images * ceil_div(p.shape.pixels(), kPlaces * kPlacePixels<A>), kThreads, stream, p);
  });
}

void mfg_head_backward(const MfgHead& p, Format format, Stream stream) {
  const int64_t images = p.shape.images, channels = p.shape.channels;
  with_format(format, [&](auto access) {
    launch(pixels_backward_kernel<decltype(access)>, blocks_for(p.tiling), kThreads, stream, p);
  });
  sum_parts({p.partial, (kMfgSums * channels + kMfgScalars) * images, p.tiling.splits, {p.sums}}, stream);
  launch(expected_kernel, blocks_for(images * channels * kWarp), kThreads, stream, p);
  launch(gram_backward_kernel, 1 + (p.grad_x.data ? blocks_for(images * channels * channels) : 0), kThreads, stream, p);
}

}  // namespace crowdops
