// ECA: sum each channel, turn the sums into gates, scale.
//
// The backward has the same three steps: the sums are of grad·x, and the last pass writes
// grad·gate + grad_mean. That pass runs against the order of the first, which finds its data in L2, and a few
// extra blocks of it make the gradients of the weights.
#include "common/sums.h"
#include "common/sweep.cuh"
#include "eca/eca.h"

namespace crowdops {
namespace {

// The warp of the two middle kernels that works on one channel of one image.
struct ChannelWarp {
  const Eca& p;
  int64_t index;
  int image, channel, lane;

  __device__ explicit ChannelWarp(const Eca& params)
      : p(params),
        index(thread_index() / kWarp),
        image(index / p.tiling.channels),
        channel(index % p.tiling.channels),
        lane(threadIdx.x % kWarp) {}

  __device__ bool exists() const { return image < p.tiling.images; }

  // This lane's share of Σ_j weight[j] · term(neighbour j, its sum), with the neighbours counted in `direction`.
  template <class Term>
  __device__ float convolve(int direction, Term term) const {
    float total = 0.f;
    for (int j = 0; j < p.taps; ++j) {
      const int step = direction * (j - p.taps / 2), c = channel + step;
      if (c < 0 || c >= p.tiling.channels) continue;
      const float* parts = p.partial + int64_t(c) * p.tiling.parts() + image * p.tiling.splits;
      total += get(p.weight, j) * term(step, sum_rows<1>(parts, 0, p.tiling.splits, lane, kWarp)[0]);
    }
    return total;
  }
};

__global__ void __launch_bounds__(kThreads) gates_kernel(const __grid_constant__ Eca p) {
  const ChannelWarp warp(p);
  if (!warp.exists()) return;
  Floats<2> sums = {};  // the channel's own, and the convolution's
  sums[1] = warp.convolve(1, [&](int step, float sum) {
    if (step == 0) sums[0] = sum;
    return sum;
  });
  sums = warp_sum(sums);
  if (warp.lane > 0) return;
  p.means[warp.index] = sums[0] / p.tiling.pixels;
  p.gates[warp.index] = sigmoid(sums[1] / p.tiling.pixels + get(p.bias, 0));
}

__global__ void __launch_bounds__(kThreads) gates_backward_kernel(const __grid_constant__ Eca p) {
  const ChannelWarp warp(p);
  if (!warp.exists()) return;
  Floats<2> sums = {};
  sums[1] = warp.convolve(-1, [&](int step, float grad_gate) {
    const float gate = get(p.gates, warp.index + step), grad_logit = grad_gate * gate * (1.f - gate);
    if (step == 0) sums[0] = grad_logit;
    return grad_logit;
  });
  sums = warp_sum(sums);
  if (warp.lane > 0) return;
  p.grad_logits[warp.index] = sums[0];
  p.grad_means[warp.index] = sums[1] / p.tiling.pixels;
}

// The gradient of weight `tap`, or of the bias for the tap after the last.
__device__ void parameter_gradient(const Eca& p, int tap) {
  const int channels = p.tiling.channels, step = tap - p.taps / 2;
  Floats<1> sum = {};
  const auto fetch = [&](int64_t at) {
    const bool inside = tap < p.taps && unsigned(at % channels + step) < unsigned(channels);
    return Floats<2>{get(p.grad_logits, at), inside ? get(p.means, at + step) : float(tap == p.taps)};
  };
  pipeline<4, int64_t>(threadIdx.x, int64_t(p.tiling.images) * channels, kThreads, fetch,
                       [&](int64_t, const Floats<2>& pair) { sum[0] += pair[0] * pair[1]; });
  sum = block_sum(sum);
  if (threadIdx.x == 0) tap == p.taps ? put(p.grad_bias, 0, sum[0]) : put(p.grad_weight, tap, sum[0]);
}

template <class A>
__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ Eca p) {
  const int64_t extra = blockIdx.x - (p.out.data ? p.tiling.blocks() : 0);
  if (extra >= 0) return parameter_gradient(p, extra);
  const Sweep<A> sweep(p.tiling, true);
  const int64_t row = int64_t(sweep.image) * p.tiling.channels;
  const auto coefficients = sweep.template per_channel<2>(
      [&](int c) { return Floats<2>{get(p.gates, row + c), p.grad_means ? get(p.grad_means, row + c) : 0.f}; });
  const auto &gate = coefficients.of[0], &shift = coefficients.of[1];
  sweep.each([&](int pixel) { return sweep.load(p.in, pixel); },
             [&](int pixel, const auto& pack) {
               const auto in = pack.floats();
               sweep.store(p.out, pixel, make_floats<A::V>([&](int i) { return in[i] * gate[i] + shift[i]; }));
             });
}

void run(const Eca& p, void (*middle)(Eca), int extra_blocks, Format format, Stream stream) {
  channel_sums({p.tiling, p.in, p.x, p.partial}, format, stream);
  launch(middle, blocks_for(int64_t(p.tiling.images) * p.tiling.channels * kWarp), kThreads, stream, p);
  const unsigned blocks = (p.out.data ? blocks_for(p.tiling) : 0) + extra_blocks;
  with_format(format, [&](auto access) { launch(scale_kernel<decltype(access)>, blocks, kThreads, stream, p); });
}

}  // namespace

void eca_forward(const Eca& p, Format format, Stream stream) { run(p, gates_kernel, 0, format, stream); }

void eca_backward(const Eca& p, Format format, Stream stream) {
  run(p, gates_backward_kernel, p.grad_weight.data || p.grad_bias.data ? p.taps + 1 : 0, format, stream);
}

}  // namespace crowdops
