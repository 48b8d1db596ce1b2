// What the kernels of a norm share: its coefficients, and the second stage of its sums.
#pragma once

#include "common/sweep.cuh"
#include "norm_act/norm_act.h"

namespace crowdops {

__device__ __forceinline__ float inverse_deviation(const Norm& norm, Pending variance) {
  return norm.variance.data ? rsqrtf(variance.value() + norm.eps) : 1.f;
}

// A channel's norm is (x - mean) · scale + bias.
enum NormCoefficient { kNormMean, kNormScale, kNormBias, kNormCoefficients };

__device__ __forceinline__ Floats<kNormCoefficients> coefficients(const Norm& norm, int channel) {
  const Pending weight(norm.weight, channel), bias(norm.bias, channel), mean(norm.mean, channel),
      variance(norm.variance, channel);
  return {mean.value(), (norm.weight.data ? weight.value() : 1.f) * inverse_deviation(norm, variance), bias.value()};
}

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
