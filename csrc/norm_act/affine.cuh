// What the kernels of a norm share: its coefficients for one thread of a sweep, and the second stage of its sums.
#pragma once

#include "common/sweep.cuh"
#include "norm_act/norm_act.h"

namespace crowdops {

__device__ __forceinline__ float inverse_deviation(const Norm& norm, int channel) {
  return norm.variance.data ? rsqrtf(get(norm.variance, channel) + norm.eps) : 1.f;
}

template <class A>
struct Affine {
  Floats<A::V> mean, scale, bias;

  __device__ __forceinline__ Affine(const Sweep<A>& sweep, const Norm& norm)
      : mean(sweep.per_channel([&](int c) { return get(norm.mean, c, 0.f); })),
        scale(sweep.per_channel([&](int c) { return get(norm.weight, c, 1.f) * inverse_deviation(norm, c); })),
        bias(sweep.per_channel([&](int c) { return get(norm.bias, c, 0.f); })) {}

  // One rounding for certain, so that the backward finds the same signs and maxima as the forward.
  __device__ __forceinline__ float operator()(int i, float x) const { return fmaf(x - mean[i], scale[i], bias[i]); }
};

// The two sums that a sweep left for `channel`, in thread 0. Every thread of the block must call it.
__device__ __forceinline__ Floats<2> total_of_channel(const NormJob& job, int channel) {
  const int64_t parts = job.tiling.parts();
  return block_sum_rows<2>(job.partial + channel * parts, job.shape.channels * parts, parts);
}

// The launch of a kernel that finishes the sums: a block for each channel.
inline dim3 channel_grid(const NormJobs& jobs) {
  return grid_for(jobs, [](const NormJob& job) { return job.shape.channels; });
}
inline int threads_to_finish(const NormJobs& jobs) { return threads_to_sum(jobs.job[0].tiling.parts()); }

}  // namespace crowdops
