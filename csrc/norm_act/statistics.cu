// A batch's mean and variance in one pass, and their running averages.
//
// The sums are taken about a value typical of the channel, so a mean far from zero costs the variance no digits.
#include "norm_act/affine.cuh"

namespace crowdops {
namespace {

// The median of three pixels: one outlier, such as a padded corner, cannot be it.
template <class T>
__device__ __forceinline__ float typical_value(const NormJob& job, int channel) {
  const auto at = [&](float place) {
    const int pixels = job.shape.pixels(), index = place * (job.shape.images * pixels);
    const int64_t offset = index / pixels * job.x.image + int64_t(index % pixels) * job.x.pixel;
    return get(static_cast<const T*>(job.x.data), offset + channel * job.x.channel);
  };
  const float a = at(0.37f), b = at(0.53f), c = at(0.71f);
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

template <class A>
__global__ void __launch_bounds__(kThreads) moments_kernel(const __grid_constant__ NormJobs jobs) {
  const NormJob& job = jobs.job[blockIdx.y];
  if (blockIdx.x >= job.tiling.blocks()) return;
  const Sweep<A> sweep(job.tiling);
  const auto pivot =
      sweep.template per_channel<1>([&](int c) { return Floats<1>{typical_value<typename A::T>(job, c)}; }).of[0];
  Floats<A::V> first = {}, second = {};
  sweep.each([&](int pixel) { return sweep.load(job.x, pixel); },
             [&](int, const auto& pack) {
               const auto x = pack.floats();
#pragma unroll
               for (int i = 0; i < A::V; ++i) {
                 const float d = x[i] - pivot[i];
                 first[i] += d, second[i] += d * d;
               }
             });
  sweep.reduce(first, job.partial, 0);
  sweep.reduce(second, job.partial, 1);
}

template <class T>
__global__ void __launch_bounds__(kMostThreads) finish_moments_kernel(const __grid_constant__ NormJobs jobs) {
  const NormJob& job = jobs.job[blockIdx.y];
  const int channel = blockIdx.x;
  if (channel >= job.shape.channels) return;
  const auto sums = total_of_channel(job, channel);
  if (threadIdx.x > 0) return;
  const float count = job.shape.images * job.shape.pixels(), shift = sums[0] / count;
  const float variance = relu(sums[1] / count - shift * shift);
  job.statistics[channel] = typical_value<T>(job, channel) + shift;
  job.statistics[job.statistics_pitch + channel] = variance;
  job.statistics[2 * job.statistics_pitch + channel] = variance * (count / (count - 1.f));
}

__global__ void __launch_bounds__(kThreads) running_kernel(const __grid_constant__ RunningUpdate p) {
  const RunningStatistics& norm = p.norms.job[blockIdx.x];
  const int64_t batches = *norm.batches + 1;
  __syncthreads();
  if (threadIdx.x == 0) *norm.batches = batches;
  const float momentum = p.momentum < 0.f ? 1.f / batches : p.momentum;
  for (int c = threadIdx.x; c < norm.channels; c += kThreads) {
    const auto blend = [&](Any running, int row) {
      put(running, c, (1.f - momentum) * get(running, c) + momentum * norm.statistics[row * p.statistics_pitch + c]);
    };
    blend(norm.mean, 0);
    blend(norm.variance, 2);
  }
}

}  // namespace

void norm_statistics(const NormJobs& jobs, Format format, Stream stream) {
  with_format(format, [&](auto access) {
    using A = decltype(access);
    launch(moments_kernel<A>, sweep_grid(jobs), kThreads, stream, jobs);
    launch(finish_moments_kernel<typename A::T>, channel_grid(jobs), threads_to_finish(jobs), stream, jobs);
  });
}

void update_running_statistics(const RunningUpdate& p, Stream stream) {
  launch(running_kernel, p.norms.count, kThreads, stream, p);
}

}  // namespace crowdops
