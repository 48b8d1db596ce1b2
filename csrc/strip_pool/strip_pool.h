#pragma once

#include "common/tiling.h"

namespace crowdops {

// How the pixels of an axis belong to a few bins (bins.cuh).
enum class Filter {
  Box,   // adaptive average pooling
  Tent,  // bilinear upsampling with aligned corners
};

// bins[i, j] = Σ weight(i, y) · weight(j, x) · map[y, x], in channels_last: a pooling, or an upsampling's backward.
struct ShrinkJob {
  int64_t images;
  int channels, height, width, bin_rows, bin_columns;
  Map map, bins;
  Map gate;           // of a Tent: the ReLU's output that `map` is the gradient of
  bool fold = false;  // the channels, one vector's worth, are pixels too: average them into one

  int slots, lanes;  // set by `shrink`: threads across the channels, and across a bin's pixels
};
using ShrinkJobs = Jobs<ShrinkJob, 4>;

// `wide` asks for vector accesses.
void shrink(ShrinkJobs jobs, Filter filter, DType dtype, bool wide, Stream stream);

struct StripPoolBackward {
  Tiling tiling;
  int height, width;
  Map grad_rows, grad_columns, grad_x;  // either of the first two may be null
};
void strip_pool_backward(const StripPoolBackward& params, Format format, Stream stream);

}  // namespace crowdops
