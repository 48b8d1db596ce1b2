// BatchNorm, with what follows it in the same pass. One launch serves several maps.
#pragma once

#include "common/tiling.h"

namespace crowdops {

// (x - mean) / sqrt(variance + eps) · weight + bias. A null array leaves its step out.
struct Norm {
  Any weight, bias, mean, variance;
  float eps;
};

// y = maxpool(relu(norm(x) + residual)), or some of that.
struct NormJob {
  Shape shape;  // of x
  Norm norm;
  bool relu;
  Map x, residual, y;

  // Where the batch's own statistics go, or null for a frozen norm: mean, variance and unbiased variance, in rows
  // `statistics_pitch` apart. `norm` then points at the first two.
  float* statistics;
  int statistics_pitch;

  // The backward's own.
  Map grad, grad_x;
  Map gate;  // the output of a ReLU that came after more than this norm, or null
  Any grad_weight, grad_bias;

  // Filled in by `Norms` (norms.h).
  Tiling tiling;
  Divisor pooled_width;
  float* partial;  // (2, channels, parts)
  float* totals;   // (2, channels)

  CROWDOPS_HOST_DEVICE bool needs_sums() const { return statistics || grad_weight.data || grad_bias.data; }
};

using NormJobs = Jobs<NormJob, 5>;

// With `pool`, a tiling is that of the pooled map.
void norm_statistics(const NormJobs& jobs, Format format, Stream stream);
void norm_apply(const NormJobs& jobs, Format format, bool pool, Stream stream);
void norm_backward(const NormJobs& jobs, Format format, bool pool, Stream stream);

struct RunningStatistics {
  Any mean, variance;
  int64_t* batches;
  const float* statistics;
  int channels;
};

struct RunningUpdate {
  Jobs<RunningStatistics, 10> norms;
  int statistics_pitch;
  float momentum;  // negative for a plain average of all batches
};
void update_running_statistics(const RunningUpdate& params, Stream stream);

}  // namespace crowdops
