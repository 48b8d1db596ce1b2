#pragma once

#include "common/tiling.h"

namespace crowdops {

// In the order of FORMS in crowdops/reference/nd_loss.py.
enum class NdForm : int { None = -1, Printed, Parallelogram, Collinear };

constexpr int kNdTaps = 9, kNdOffsets = 2 * kNdTaps;

struct NdLoss {
  const void* offset;  // (images, 18, pixels) or channels_last
  int images, pixels;
  NdForm form;
  float* map;      // the loss of each pixel, or null
  float* partial;  // the loss of each block, or null

  // The backward's own.
  const float* grad;  // one value, or one a pixel
  bool grad_per_pixel;
  float grad_scale;
  void* grad_offset;
};

// Vector accesses take kPixelVector pixels at once.
int64_t nd_loss_blocks(const NdLoss& params, Format format);

// The forward, or the backward if `grad_offset` is set.
void nd_loss(const NdLoss& params, Format format, Stream stream);

}  // namespace crowdops
