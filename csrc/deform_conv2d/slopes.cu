// The gradients that are dot products of the output's gradient with a sample's corners.
//
// Summed over channels, the four products give the gradients of the offset and the mask; a few lanes share one
// sample. Summed over pixels, they give the gradient of depthwise weights.
#include "common/sweep.cuh"
#include "deform_conv2d/sample.cuh"

namespace crowdops {
namespace {

template <class A>
struct Product {
  Pack<typename A::T, A::V> grad;
  Corners<A> corners;
};

template <class A, bool Depthwise>
__global__ void __launch_bounds__(kThreads) slopes_kernel(const __grid_constant__ Slopes params) {
  const Pass& p = params.pass;
  const Geometry& g = p.geometry;
  const int team = p.lanes, lane = threadIdx.x % p.lanes;
  const int64_t index = thread_index() / p.lanes;
  const int row = index / g.samples, s = index % g.samples, n = row / g.out_pixels, tap = s % g.taps;
  const bool exists = n < p.images;
  const Sample sample = exists ? load_record(p.tables.samples + index) : Sample{};

  Floats<4> dot = {};
  const int group_first = s / g.taps * p.offset_group_channels - p.first_channel;
  const int end = exists ? min(group_first + p.offset_group_channels, p.channels) : 0;
  const auto fetch = [&](int c) {
    const Column<typename A::T> in(p.in, p.width, int64_t(n) * g.in_pixels, c), out(p.out, p.width, row, c);
    return Product<A>{load<A::V>(out.at(0, tap)), Corners<A>(in, g.x.size, sample, tap)};
  };
  pipeline<2>(max(group_first, 0) + lane * A::V, end, team * A::V, fetch, [&](int c, const Product<A>& product) {
    auto grad = product.grad.floats();
    if constexpr (Depthwise) {
      const auto scale = scale_of<A>(p, tap, c);
      grad = make_floats<A::V>([&](int i) { return grad[i] * scale[i]; });
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto corner = product.corners.of[j].floats();
#pragma unroll
      for (int i = 0; i < A::V; ++i) dot[j] += grad[i] * corner[i];
    }
  });
  const float fy = sample.fy, fx = sample.fx;
  const float top = (1.f - fx) * dot[0] + fx * dot[1], bottom = (1.f - fx) * dot[2] + fx * dot[3];
  const float across = (1.f - fy) * (dot[1] - dot[0]) + fy * (dot[3] - dot[2]);
  const Floats<3> sums =
      warp_sum(Floats<3>{sample.mask * (bottom - top), sample.mask * across, (1.f - fy) * top + fy * bottom}, 1, team);
  if (!exists || lane > 0) return;

  Slope slope = params.before ? params.before[index] : Slope{};
  slope.dy += sums[0], slope.dx += sums[1], slope.mask += sums[2];
  if (params.after) {
    params.after[index] = slope;
    return;
  }
  const int pixel = row % g.out_pixels;
  put(params.grad_offset.array, params.grad_offset.at(n, 2 * s, pixel), slope.dy);
  put(params.grad_offset.array, params.grad_offset.at(n, 2 * s + 1, pixel), slope.dx);
  put(params.grad_mask.array, params.grad_mask.at(n, s, pixel), slope.mask);
}

template <class A>
__global__ void __launch_bounds__(kThreads, 2) depthwise_sums_kernel(const __grid_constant__ DepthwiseSums params) {
  const Pass& p = params.pass;
  const Geometry& g = p.geometry;
  const Sweep<A> sweep(params.tiling);
  const int tap = blockIdx.y;
  const int64_t first_pixel = int64_t(sweep.image) * g.out_pixels;
  const Column<typename A::T> in(p.in, p.width, int64_t(sweep.image) * g.in_pixels, sweep.channel);
  const Column<typename A::T> out(p.out, p.width, first_pixel, sweep.channel);
  const Sample* samples = p.tables.samples + sweep.channel / p.offset_group_channels * g.taps + tap;
  Floats<A::V> sums = {};
  sweep.each([&](int pixel) { return load_record(samples + (first_pixel + pixel) * g.samples); },
             [&](int pixel, const Sample& sample) {
               const Product<A> product = {load<A::V>(out.at(pixel, 0)), Corners<A>(in, g.x.size, sample, 0)};
               Floats<A::V> value = {};
               product.corners.add_to(value, sample);
               const auto grad = product.grad.floats();
               sums = make_floats<A::V>([&](int i) { return sums[i] + grad[i] * value[i]; });
             });
  sweep.reduce(sums, params.partial, tap);
}

}  // namespace

void slopes(Slopes params, Stream stream) {
  Pass& p = params.pass;
  with_access(p.dtype, p.wide(), [&](auto access) {
    using A = decltype(access);
    // The lanes of a sample cover at least a sector, and beyond that take four vectors each.
    const int vectors = std::min<int>(p.channels, p.offset_group_channels) / A::V,
              sector = 32 / (A::V * size_of(p.dtype));
    p.lanes = std::max(power_of_two(vectors, sector), power_of_two(vectors / 4, kWarp));
    const int64_t threads = int64_t(p.images) * p.geometry.out_pixels * p.geometry.samples * p.lanes;
    launch(p.scale ? slopes_kernel<A, true> : slopes_kernel<A, false>, blocks_for(threads), kThreads, stream, params);
  });
}

void depthwise_sums(const DepthwiseSums& params, Stream stream) {
  with_access(params.pass.dtype, params.pass.wide(), [&](auto access) {
    const dim3 grid(blocks_for(params.tiling), params.pass.geometry.taps);
    launch(depthwise_sums_kernel<decltype(access)>, grid, kThreads, stream, params);
  });
}

}  // namespace crowdops
