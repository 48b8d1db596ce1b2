#pragma once

#include "deform_conv2d/deform_conv2d.h"
#include "nd_loss/nd_loss.h"

namespace crowdops {

// The offsets of some images of an NDConv. Arrays are (images, out_pixels, ...).
struct NdOffsetsPass {
  Geometry geometry;
  DType dtype;
  int images;
  NdForm form;
  Rows columns;  // the offset convolution's columns of Z, or of Z's gradient
  int width;     // how many of them each tap has; those beyond the 18 are padding
  float* offsets;

  // The forward's own.
  Any bias;
  Sample* samples;
  float* partial;  // the loss of each block

  // The backward's own.
  const Slope* slopes;
  const float* grad_loss;  // or null
  float* grad_logits;      // of the offsets before tanh
};

constexpr int kNdBlockPixels = kWarp;  // of `predict_offsets`; a block stays inside one image

void predict_offsets(const NdOffsetsPass& pass, Stream stream);
void predict_offsets_backward(const NdOffsetsPass& pass, Stream stream);

}  // namespace crowdops
