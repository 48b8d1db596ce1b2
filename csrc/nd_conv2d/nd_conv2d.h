#pragma once

#include "deform_conv2d/deform_conv2d.h"
#include "nd_loss/nd_loss.h"

namespace crowdops {

constexpr int kNdColumns = 24;  // of Z for each tap: the 18 offsets, padded to whole vectors

// The offsets of some images of an NDConv. Arrays are (images, out_pixels, ...).
struct NdOffsetsPass {
  Geometry geometry;
  DType dtype;
  int images;
  NdForm form;
  Rows columns;  // the offset convolution's columns of Z, or of Z's gradient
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
