#pragma once

#include "common/tiling.h"

namespace crowdops {

// The rows of `MfgHead::filters`: the three vectors that a pixel is multiplied with, and u = wᵀ·affinity.
enum MfgFilter { kGateFilter, kPlainFilter, kMixedFilter, kAttended, kMfgFilters };

// The sums that the backward takes for each image: of the three filters' gradients by channel, and of two scalars.
constexpr int kMfgSums = 3, kMfgScalars = 2;

struct MfgParameters {
  Any gate_weight, gate_bias, gamma, weight, bias;
};

struct MfgHead {
  Shape shape;
  Map x;
  MfgParameters parameters;
  float* affinity;  // (N, C, C): F Fᵀ when the forward starts, and its softmax from then on
  float* filters;   // (N, kMfgFilters, C)
  float* pixels;    // (2, N, H, W): the gate, and w·F
  float* density;

  // The backward's own.
  Tiling tiling;
  const float* grad;
  Map grad_x;
  float* partial;   // (kMfgSums · C + kMfgScalars, parts)
  float* sums;      // the same by image
  float* expected;  // (N, C): affinity · grad_v
  Any grad_gram;    // (N, C, C), symmetric: its product with F is what grad_x still lacks
  MfgParameters gradients;
};

void mfg_head_forward(const MfgHead& params, Format format, Stream stream);
void mfg_head_backward(const MfgHead& params, Format format, Stream stream);

}  // namespace crowdops
