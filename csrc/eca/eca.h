#pragma once

#include "common/tiling.h"

namespace crowdops {

struct Eca {
  Tiling tiling;
  Map in, out;  // x and y, or their gradients the other way round
  Any weight, bias;
  int taps;
  float *means, *gates;  // (N, C): written by the forward, read by the backward
  float* partial;        // (C, parts)

  // The backward's own.
  Map x;
  float *grad_logits, *grad_means;  // (N, C)
  Any grad_weight, grad_bias;
};

void eca_forward(const Eca& params, Format format, Stream stream);
void eca_backward(const Eca& params, Format format, Stream stream);

}  // namespace crowdops
