// NDloss: a thread holds all 18 offsets of V pixels in registers. The backward reads them again and saves nothing,
// so the two directions together make three passes over memory.
#include "common/sweep.cuh"
#include "nd_loss/terms.cuh"

namespace crowdops {
namespace {

// Where a thread's 18 vectors lie. In channels_last they are its V pixels, one after the other.
template <class A>
struct PixelGroup {
  int64_t first, step;

  __device__ PixelGroup(int pixel, int pixels)
      : first(A::Last ? int64_t(pixel) * kNdOffsets : int64_t(pixel / pixels) * kNdOffsets * pixels + pixel % pixels),
        step(A::Last ? A::V : pixels) {}

  static __device__ constexpr int pixel(int vector, int i) { return A::Last ? (vector * A::V + i) / kNdOffsets : i; }
  static __device__ constexpr int channel(int vector, int i) {
    return A::Last ? (vector * A::V + i) % kNdOffsets : vector;
  }
};

template <class A, bool Backward>
__global__ void __launch_bounds__(kThreads) nd_loss_kernel(const NdLoss p) {
  using T = typename A::T;
  constexpr int V = A::V;
  const int pixel = thread_index() * V;
  Floats<1> total = {};
  if (pixel < p.images * p.pixels) {
    const PixelGroup<A> group(pixel, p.pixels);
    NdOffsets d[V];
#pragma unroll
    for (int v = 0; v < kNdOffsets; ++v) {
      const auto values = load<V>(static_cast<const T*>(p.offset) + group.first + v * group.step).floats();
#pragma unroll
      for (int i = 0; i < V; ++i) d[group.pixel(v, i)][group.channel(v, i)] = values[i];
    }
    Floats<V> losses;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      NdOffsets gradient = {};
      losses[i] = nd_terms(p.form, d[i], gradient);
      if constexpr (Backward) {
        const float grad = p.grad_scale * get(p.grad, p.grad_per_pixel ? pixel + i : 0);
        d[i] = make_floats<kNdOffsets>([&](int c) { return grad * gradient[c]; });
      }
    }
    if constexpr (Backward) {
#pragma unroll
      for (int v = 0; v < kNdOffsets; ++v) {
        store(static_cast<T*>(p.grad_offset) + group.first + v * group.step,
              make_floats<V>([&](int i) { return d[group.pixel(v, i)][group.channel(v, i)]; }));
      }
    } else {
      if (p.map) store(p.map + pixel, losses);
      total[0] = losses.sum();
    }
  }
  if (Backward || !p.partial) return;
  total = block_sum(total);
  if (threadIdx.x == 0) p.partial[blockIdx.x] = total[0];
}

}  // namespace

int64_t nd_loss_blocks(const NdLoss& p, Format format) {
  return blocks_for(int64_t(p.images) * p.pixels / (format.wide ? kPixelVector : 1));
}

void nd_loss(const NdLoss& p, Format format, Stream stream) {
  with_format(format, [&](auto access) {
    using Given = decltype(access);
    using A = Access<typename Given::T, Given::V == 1 ? 1 : kPixelVector, Given::Last>;
    const auto kernel = p.grad_offset ? nd_loss_kernel<A, true> : nd_loss_kernel<A, false>;
    launch(kernel, nd_loss_blocks(p, format), kThreads, stream, p);
  });
}

}  // namespace crowdops
