// The two stages of a reproducible sum: blocks leave partial sums, and a second launch adds them.
#pragma once

#include "common/tiling.h"

namespace crowdops {

// partial[channel][part] = Σ a·b over the part's pixels, or Σ a where `b` is null.
struct ChannelSums {
  Tiling tiling;
  Map a, b;
  float* partial;
};
void channel_sums(const ChannelSums& params, Format format, Stream stream);

// out[i] = offset + scale · Σ partial[i][:]
struct SumParts {
  const float* partial;
  int64_t outputs, parts;
  Any out;
  float scale = 1.f, offset = 0.f;
};
void sum_parts(const SumParts& params, Stream stream);

}  // namespace crowdops
