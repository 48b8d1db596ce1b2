#pragma once

#include "common/tiling.h"

namespace crowdops {

// How the pixels of an axis belong to a few bins (bins.cuh).
enum class Filter {
  Box,   // adaptive average pooling
  Tent,  // bilinear upsampling with aligned corners
};

// The sizes of such an axis, and the divisors that its filters need.
struct Binning {
  Divisor size, bins, size_gaps, bin_gaps;

  Binning() = default;
  Binning(int size, int bins)
      : size(size), bins(bins), size_gaps(std::max(size - 1, 1)), bin_gaps(std::max(bins - 1, 1)) {}
};

// bins[i, j] = Σ weight(i, y) · weight(j, x) · map[y, x], in channels_last: a pooling, or an upsampling's backward.
struct ShrinkJob {
  int64_t images;
  int channels;
  Binning down, across;
  Map map, bins;
  Map gate;           // of a Tent: the ReLU's output that `map` is the gradient of
  bool fold = false;  // the channels, one vector's worth, are pixels too: average them into one

  // Set by `shrink`: a team is `slots` threads across the channels times `lanes` across a bin's pixels.
  Divisor slots, team, tiles;
  int lanes;
};
using ShrinkJobs = Jobs<ShrinkJob, 4>;

// `wide` asks for vector accesses.
void shrink(ShrinkJobs jobs, Filter filter, DType dtype, bool wide, Stream stream);

struct StripPoolBackward {
  Tiling tiling;
  int height;
  Divisor width;
  Map grad_rows, grad_columns, grad_x;  // either of the first two may be null
};
void strip_pool_backward(const StripPoolBackward& params, Format format, Stream stream);

}  // namespace crowdops
