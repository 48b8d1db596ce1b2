// NDConv's offset convolution is 18 more channels of the deformable convolution's own product Z = x·W.
//
// What is left of it is to add nine shifted entries of Z. The same kernel applies tanh, makes the samples and sums
// NDloss. The backward fills the same columns of Z's gradient, so the input is read by no further product.
#include "common/reduce.cuh"
#include "deform_conv2d/sample.cuh"
#include "nd_conv2d/nd_conv2d.h"
#include "nd_loss/terms.cuh"

namespace crowdops {
namespace {

struct BlockOffsets {
  NdOffsets of[kNdBlockPixels];
};

// A thread makes the offset of one tap of one pixel.
template <class T>
__global__ void __launch_bounds__(kNdBlockPixels* kNdTaps) predict_kernel(const __grid_constant__ NdOffsetsPass p) {
  const Geometry& g = p.geometry;
  const int blocks = ceil_div(int(g.out_pixels), kNdBlockPixels), image = blockIdx.x / blocks;
  const int slot = threadIdx.x / kNdTaps, tap = threadIdx.x % kNdTaps;
  const int pixel = blockIdx.x % blocks * kNdBlockPixels + slot;
  Floats<2> d = {};
  if (pixel < g.out_pixels) {
    const Column<T> z(p.columns, int64_t(image) * g.in_pixels, 2 * tap);
    d = {get(p.bias, 2 * tap), get(p.bias, 2 * tap + 1)};
#pragma unroll
    for (int k = 0; k < kNdTaps; ++k) {
      const int y = g.y.position(pixel / g.x.out_size, k / 3), x = g.x.position(pixel % g.x.out_size, k % 3);
      if (unsigned(y) >= unsigned(g.y.size) || unsigned(x) >= unsigned(g.x.size)) continue;
      d.add(1.f, make_floats<2>([&](int axis) { return get(z.at(y * g.x.size + x, k), axis); }));
    }
    d = {tanhf(d[0]), tanhf(d[1])};
    const int64_t index = (int64_t(image) * g.out_pixels + pixel) * kNdTaps + tap;
    store(p.offsets + 2 * index, d);
    p.samples[index] = locate_tap(g, pixel, tap, d[0], d[1], 1.f).sample;
  }
  if (p.form == NdForm::None) return;
  auto& block = shared<BlockOffsets>();
  block.of[slot][2 * tap] = d[0], block.of[slot][2 * tap + 1] = d[1];
  __syncthreads();
  if (threadIdx.x >= kNdBlockPixels) return;
  NdOffsets unused = {};
  const float loss = warp_sum(nd_terms(p.form, block.of[threadIdx.x], unused));
  if (threadIdx.x == 0) p.partial[blockIdx.x] = loss;
}

// A thread takes one pixel: slopes and NDloss's gradient, back through tanh.
__global__ void __launch_bounds__(kThreads) logits_backward_kernel(const __grid_constant__ NdOffsetsPass p) {
  const int64_t pixel = thread_index();
  if (pixel >= p.images * p.geometry.out_pixels) return;
  const auto d = make_floats<kNdOffsets>([&](int c) { return get(p.offsets, pixel * kNdOffsets + c); });
  NdOffsets of_loss = {};
  if (p.grad_loss) nd_terms(p.form, d, of_loss);
  const float grad_loss = p.grad_loss ? get(p.grad_loss, 0) : 0.f;
#pragma unroll
  for (int tap = 0; tap < kNdTaps; ++tap) {
    const Slope slope = load_record(p.slopes + pixel * kNdTaps + tap);
    store(p.grad_logits + pixel * kNdOffsets + 2 * tap, make_floats<2>([&](int axis) {
            const int c = 2 * tap + axis;
            return ((axis ? slope.dx : slope.dy) + grad_loss * of_loss[c]) * (1.f - d[c] * d[c]);
          }));
  }
}

// The output whose tap `tap` reads `position`, or -1.
__device__ __forceinline__ int reader(const Axis& axis, int position, int tap) {
  const int distance = position - axis.position(0, tap), out = max(distance, 0) / axis.stride;
  return out * axis.stride == distance && out < axis.out_size ? out : -1;
}

template <class A>
__global__ void __launch_bounds__(kThreads) spread_kernel(const __grid_constant__ NdOffsetsPass p) {
  const Geometry& g = p.geometry;
  constexpr int vectors = kNdColumns / A::V;
  const int within = thread_index() % (kNdTaps * vectors);
  const int row = thread_index() / (kNdTaps * vectors), image = row / g.in_pixels, pixel = row % g.in_pixels;
  if (image >= p.images) return;
  const int tap = within / vectors, first = within % vectors * A::V;
  const int y = reader(g.y, pixel / g.x.size, tap / 3), x = reader(g.x, pixel % g.x.size, tap % 3);
  const int64_t source = (int64_t(image) * g.out_pixels + y * g.x.out_size + x) * kNdOffsets + first;
  store(Column<typename A::T>(p.columns, row, first).at(0, tap), make_floats<A::V>([&](int i) {
          return y >= 0 && x >= 0 && first + i < kNdOffsets ? get(p.grad_logits, source + i) : 0.f;
        }));
}

}  // namespace

void predict_offsets(const NdOffsetsPass& p, Stream stream) {
  with_dtype(p.dtype, [&](auto access) {
    const unsigned blocks = p.images * ceil_div(int(p.geometry.out_pixels), kNdBlockPixels);
    launch(predict_kernel<typename decltype(access)::T>, blocks, kNdBlockPixels * kNdTaps, stream, p);
  });
}

void predict_offsets_backward(const NdOffsetsPass& p, Stream stream) {
  launch(logits_backward_kernel, blocks_for(p.images * p.geometry.out_pixels), kThreads, stream, p);
  const bool wide = aligned(p.columns.data, p.dtype, vector_of(p.dtype), {p.columns.tap});
  with_access(p.dtype, wide, [&](auto access) {
    using A = decltype(access);
    const int64_t threads = int64_t(p.images) * p.geometry.in_pixels * kNdTaps * (kNdColumns / A::V);
    launch(spread_kernel<A>, blocks_for(threads), kThreads, stream, p);
  });
}

}  // namespace crowdops
