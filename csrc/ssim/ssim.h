#pragma once

#include "common/divisor.h"

namespace crowdops {

constexpr int kLargestWindow = 31;

struct Window {
  int radius;
  bool usual;  // eleven taps that are not too steep: see `Layout` in ssim.cu
  float weight[kLargestWindow];
};

// The rows of `Ssim::partial`. The gap is 1 - SSIM, and d = x - y.
enum SsimSum { kGapSum, kSquaredSum, kDifferenceSum, kSsimSums };

struct Ssim {
  Shape shape;
  DType dtype;
  Map x, y;
  Window window;
  float c1, c2;
  int margin;  // the windows that count are this far from the edges
  bool counting;

  // The derivatives of each window's gap, as planes (N, C, H, W): by the two variances, then by the mean of x and of
  // y for those that `prepared` has a bit for. Null if it is 0.
  float* slopes;
  int prepared;

  float* partial;  // (kSsimSums if `counting` or else 1, N, blocks an image), or null
  float* map;      // or null
  bool loss;       // whether the map holds the gap rather than SSIM

  // The backward's own: the gradient of a window's gap is gap_factor · grad[its image or pixel, or 0].
  const float* grad;
  bool grad_per_image, grad_per_pixel;
  float gap_factor;
  const float* count_slopes;  // (N,): of the counting loss by the sum of an image
  Map grad_x, grad_y;

  Divisor channels, tile_rows, tile_columns;  // set by the launchers
};

int64_t ssim_blocks_per_image(const Ssim& params);
void ssim_forward(const Ssim& params, Stream stream);
void ssim_backward(const Ssim& params, Stream stream);

// The counting loss from the sums of `ssim_forward`.
struct CountingTotal {
  const float* partial;
  int images;
  int64_t parts;
  float gap_factor, beta;
  float *loss, *count_slopes;
};
void counting_total(const CountingTotal& params, Stream stream);

}  // namespace crowdops
