#pragma once

#include "common/types.h"

namespace crowdops {

// Where each image's heads begin. It travels as a kernel parameter, so nothing is copied from the host.
struct Crowds {
  static constexpr int kMostImages = 256;
  const float* points;  // (x, y) of all heads
  int images;
  int first[kMostImages + 1];
};

struct AdaptiveSigma {
  Crowds crowds;
  float low, high;
  float* sigma;
};
void adaptive_sigma(const AdaptiveSigma& params, Stream stream);

struct DensityMap {
  Crowds crowds;
  const float* sigma;
  int height, width, stride;
  float* density;
};
void density_map(const DensityMap& params, Stream stream);

}  // namespace crowdops
